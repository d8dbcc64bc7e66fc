"""`@compile`: from a call to the `jax.jit` whose plan fits it, and what is kept between calls."""
