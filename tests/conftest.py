"""Most of a test's time goes to LLVM, so its optimisations are off unless they are asked for.

JAX_DISABLE_MOST_OPTIMIZATIONS=0 turns them on, and so does EFFORT.
"""

import os
from collections import Counter

pytest_plugins = ["tests.eight_devices"]

if "EFFORT" not in os.environ:
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def pytest_terminal_summary(terminalreporter):
    """In how many of the random programs each rule fired."""
    reports = terminalreporter.stats.get("passed", ())
    counts = (dict(each.user_properties).get("firings", {}) for each in reports)
    if firings := sum(map(Counter, counts), Counter()):
        terminalreporter.section("random programs in which each rule fired")
        terminalreporter.line(", ".join(f"{name} {n}" for name, n in sorted(firings.items())))
