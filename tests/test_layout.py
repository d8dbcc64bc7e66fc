"""The shape of the source: which modules may import which."""

import ast
import graphlib

from tests.support import ROOT

PACKAGES = ("tracer", "lowering", "sharding")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imported_by(module):
    """Imports inside functions, and those for type checkers, count too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(each if each in FILES else node.module for each in members)
    return found & FILES.keys()


def test_no_import_cycle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in FILES})
    assert len(list(order.static_order())) == len(FILES)


def test_lower_layers_know_nothing_of_higher_ones():
    may_import = {
        "lowering": ("lowering",),
        "sharding": ("sharding",),
        "tracer.ir": ("tracer.ir", "lowering", "sharding"),
        "tracer.rewrites": ("tracer.rewrites", "tracer.ir", "sharding"),
        "tracer.rules": ("tracer.rules", "tracer.rewrites", "tracer.ir", "lowering", "sharding"),
    }
    for layer, allowed in may_import.items():
        for module in (each for each in FILES if each.startswith(layer)):
            assert all(each.startswith(allowed) for each in imported_by(module)), module
