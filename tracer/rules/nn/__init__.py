"""Patterns of neural networks: one-hot labels, normalisations and large heads."""
