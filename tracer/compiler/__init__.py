"""The stages that turn a captured graph into a plan."""
