"""Reductions and random bits, run a block of rows at a time with the work around them."""
