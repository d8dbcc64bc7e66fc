"""Which argument made a function compile again."""

import gc
import warnings
import weakref
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer


class Layer(eqx.Module):
    name: str = eqx.field(static=True)


@dataclass(eq=False)
class Settings:
    rate: float = 0.1


def new_step():
    return tracer.compile(lambda batch, mode=0: 1, static_argnames="mode")


X = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ([{"x": X}], [{"x": X[:1]}], "the shape of batch['x'] changed from (2,) to (1,)"),
        ([X], [X.astype(np.int8)], "the dtype of batch changed from float32 to int8"),
        ([1.0], [X[0]], "the weak type of batch changed from True to False"),
        ([X, "train"], [X, "test"], "the static value of mode changed from 'train' to 'test'"),
        ([X, 1], [X, True], "the static value of mode changed from 1 to True"),
        ([X, Settings()], [X, Settings()], "is another Settings(rate=0.1), which compares unequal"),
        ([{"x": X}], [{"x": X, "y": X}], "the tree of batch gained batch['y']"),
        ([[X]], [(X,)], "the tree of batch changed from a list to a tuple"),
        ([None], [X], "the tree of batch changed from None to an array"),
        ([[Layer("a")]], [[Layer("b")]], "changed from a Layer with the static"),
        ([X], [X, 0], "the tree of arguments changed from (batch) to (batch, mode)"),
        ([[X] * 5], [[X[:1]] * 5], "to (1,); and 2 more"),
    ],
)
def test_what_changed(first, second, reason):
    step = new_step()
    step(*first)
    assert reason in tracer.explain(step, *second).would_recompile
    assert tracer.explain(step, *first).would_recompile is None
    for args in (second, first, second):
        step(*args)
    (found,) = step.recompilations
    assert reason in found
    assert f"Compiled again: {found}." in str(tracer.explain(step, *first))


def test_the_call_that_is_most_alike_is_compared():
    step = new_step()
    for args in ((X, "train"), (X[:1], "test"), (X.astype(int), "train")):
        step(*args)
    assert step.recompilations[-1] == "the dtype of batch changed from float32 to int32"


def test_static_data_that_cannot_be_compared_fails_no_call():
    @jax.tree_util.register_pytree_node_class
    class Masked:
        def __init__(self, mask, leaves):
            self.mask, self.leaves = mask, leaves

        def tree_flatten(self):
            return self.leaves, self.mask

        tree_unflatten = classmethod(lambda cls, *parts: cls(*parts))

    step = new_step()
    assert [step(Masked(np.ones(2), [x])) for x in (X, X[:1])] == [1, 1]
    assert "changed from (2,) to (1,)" in step.recompilations[0]


def test_what_compiles_nothing_is_not_counted():
    step = new_step()
    step(X), step(jnp.asarray(X)), step.lower(X[:1]), step(X), jax.vmap(step)(X), step(X)
    assert step.recompilations == []
    with jax.default_matmul_precision("highest"):
        step(X)
    assert step.recompilations[0].startswith("no argument changed, so a JAX setting")
    step.clear_cache()
    step(X[:1])
    assert step.recompilations == []


@pytest.mark.parametrize("prints", [False, True])
def test_one_warning_when_it_goes_on(prints):
    def pad(tokens):
        if prints:
            jax.debug.callback(lambda: None, ordered=True)
        return tokens + 1

    step = tracer.compile(pad, donate_argnums=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (*range(1, 9), 1, 2):
            step(jnp.asarray(np.ones(length)))
    (warning,) = caught
    assert (warning.category, warning.filename) == (tracer.RecompilationWarning, __file__)
    assert str(warning.message) == (
        "pad has been compiled 5 times. This time, the shape of tokens changed from (4,) to (5,). "
        "Pad to a few fixed sizes."
    )
    assert len(step.recompilations) == 7


def test_the_history_keeps_no_array_alive():
    step, x = new_step(), jnp.ones(3)
    step(x)
    x = weakref.ref(x)
    gc.collect()
    assert x() is None
