"""Updates of a table by the gradient of its lookups, done on the used rows alone."""
