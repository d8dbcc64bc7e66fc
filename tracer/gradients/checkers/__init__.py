"""Tools that test a gradient: `check_gradients` and `find_nan`."""
