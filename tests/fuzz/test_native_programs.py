"""Random programs, forced native, give jax.jit's very bits. `make fuzz` runs 2,000 of them."""

import os

import jax
import pytest

import tracer
from tests.fuzz.programs import Program
from tests.fuzz.programs.native import loops_and_branches
from tests.native.support import assert_close, between_guards
from tests.support import EFFORT, fire_wherever_legal, fired
from tracer.rules import RULES

COUNT = int(os.environ.get("PROGRAMS", 240 * EFFORT)) // 10
BATCH = 12


def check(seed, patch):
    """Whether it ran natively, as a user's program, as well as by itself between guard pages."""
    # A low limit leaves some operations to XLA, so that regions have to be cut around them.
    limits = {"most_native_elements": 40, "most_native_excess": 1} if seed % 4 == 3 else {}
    fire_wherever_legal(patch, native=True, **limits)
    program = Program(loops_and_branches, seed)
    expected = jax.jit(program)(*program.args)
    compiled = tracer.compile(program, disable_rewrites=[rule.name for rule in RULES])
    assert_close(compiled(*program.args), expected)
    narrow = between_guards(program, *program.args, vector_bytes=(16, 32, 64)[seed % 3])
    assert_close(narrow, expected)
    return "native_kernel" in fired(compiled, *program.args)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_random_loops_and_branches(first, monkeypatch, record_property):
    firings = 0
    for seed in range(first, first + BATCH):
        try:
            firings += check(seed, monkeypatch)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    record_property("firings", {"(programs)": BATCH, "native_kernel": firings})
    assert firings >= BATCH / 2
