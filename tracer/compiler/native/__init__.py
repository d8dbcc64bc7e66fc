"""Finds the stretches of small operations in a graph, and makes each a native kernel."""
