"""Forms of log and exp that overflow needlessly."""
