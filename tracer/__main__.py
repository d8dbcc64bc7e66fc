"""`python -m tracer` is the `tracer` command."""

from tracer.command import main

main()
