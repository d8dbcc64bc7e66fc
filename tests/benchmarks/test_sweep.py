"""The sweep over thresholds: that it covers the rules, and finds where they fire."""

from benchmarks.sweep.edges import sizes_to_time
from benchmarks.sweep.programs import PROGRAMS
from tests.support import with_constants
from tracer.compiler.options import BUILT_IN
from tracer.rewrites.rule import GPUS
from tracer.rules import PREPARATIONS


def test_every_rule_has_a_program():
    timed = [rule for rule in BUILT_IN if rule not in PREPARATIONS and rule.platforms != GPUS]
    assert PROGRAMS.keys() == {rule.name for rule in timed}


def test_it_follows_the_machines_thresholds(monkeypatch):
    usual = dict(sizes_to_time("pick_class", 0))
    with_constants(monkeypatch, least_class_elements=2**18)
    raised = dict(sizes_to_time("pick_class", 0))
    assert usual["ten times"] == 10 * usual["threshold"]
    assert 3.3 < raised["threshold"] / usual["threshold"] < 4.8
