"""A module for each program, whose `build()` returns a `Case`.

They use their libraries as those libraries' users do, at the sizes of the libraries' examples, on
synthetic data. They measure what tracer does for code that was not written for it, so none is ever
changed to suit a rule.
"""
