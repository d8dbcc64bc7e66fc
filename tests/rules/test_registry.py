"""The list of built-in rules."""

import importlib
import pkgutil

from tracer import rules
from tracer.rewrites.rule import Rule


def test_every_rule_that_is_defined_is_listed_once():
    names = (each.name for each in pkgutil.walk_packages(rules.__path__, "tracer.rules."))
    members = (each for name in names for each in vars(importlib.import_module(name)).values())
    defined = {each for each in members if isinstance(each, Rule)}
    assert defined <= set(rules.RULES)
    assert len({rule.name for rule in rules.RULES}) == len(rules.RULES)
