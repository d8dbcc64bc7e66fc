"""The rewrite engine: patterns, rules, the rewriter, the driver, and what it knows of costs."""
