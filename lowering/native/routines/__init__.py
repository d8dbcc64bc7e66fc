"""Kernels that are written by hand for one large operation, and shared among XLA's threads."""
