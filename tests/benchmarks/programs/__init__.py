"""Small programs in the form of the corpus's. Only `pooling` should get a figure."""
