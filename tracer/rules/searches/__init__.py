"""Faster forms of `jnp.searchsorted`, which histograms and interpolation call too."""
