"""Matrix products: their order, and the parts of them that are never needed."""
