"""Compiles StableHLO to one native function, which XLA calls through its FFI."""
