"""Whole programs on other people's libraries. Run them with `make corpus`."""
