"""Arrays that are split into many branches and joined again."""
