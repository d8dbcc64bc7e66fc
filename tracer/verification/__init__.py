"""`verify`: compares a compiled function with `jax.jit`, and finds the rule at fault."""
