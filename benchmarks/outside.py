"""What tracer costs and gains where it is not simply the outermost function of a fast program.

python -m benchmarks.outside    # in the corpus's environment, which has dynamax
"""

import gc
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import tracer
from benchmarks import vision
from benchmarks.case import Case, Data, adam_case
from benchmarks.corpus.programs import dynamax_kalman, flax_resnet
from benchmarks.measure import warm_up_compilers
from tracer.compiler.options import Options
from tracer.compiler.planning import plan
from tracer.rewrites.target import Target

Function = Callable[..., Any]
_TURNS, _CALLS = 9, 5
_VMAPPED = 4


class _Cnn(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return jnp.square(nn.Dense(10)(x.reshape(len(x), -1))).mean()


def _losses() -> Iterator[tuple[str, Function, Any, Array]]:
    images = Data(False).normal(64, 28, 28, 1)
    yield "CNN", _Cnn().apply, _Cnn().init(jax.random.key(0), images), images
    smoother = dynamax_kalman.build()
    yield "Kalman smoother", lambda *x: smoother.fn(*x).smoothed_means.sum(), *smoother.args


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _speed_up(plain: Function, ours: Function, *args: Any) -> float:
    """The two take turns. The first call of a turn pays for the other's memory."""
    times: dict[Function, list[float]] = {plain: [], ours: []}
    for _ in range(_TURNS):
        for fn, taken in times.items():
            taken += [_seconds(lambda fn=fn: fn(*args)) for _ in range(_CALLS)][1:]
    return median(times[plain]) / median(times[ours])


def transformations() -> Iterator[str]:
    for name, loss, params, data in _losses():
        arounds = {
            "grad": (jax.grad, data),
            "vmap": (lambda fn: jax.vmap(fn, (None, 0)), jnp.stack([data] * _VMAPPED)),
        }
        for title, (around, given) in arounds.items():
            inner = [around(each(loss)) for each in (jax.jit, tracer.compile)]
            outermost = jax.jit(around(loss)), tracer.compile(around(loss))
            pairs = outermost, list(map(jax.jit, inner)), inner
            best, jitted, eager = (_speed_up(*pair, params, given) for pair in pairs)
            yield f"{name}, {title}: outermost {best:.2f}, in a jit {jitted:.2f}, bare {eager:.2f}"


def _cold_ratio(base: Callable[[], Any], other: Callable[[], Any], turns: int) -> float:
    times: dict[Callable[[], Any], list[float]] = {base: [], other: []}
    for _ in range(turns):
        for call, taken in times.items():
            jax.clear_caches()
            gc.collect()
            taken.append(_seconds(call))
    return median(times[other]) / median(times[base])


def _mlp(depth: int) -> Case:
    def loss(weights: Any, x: Array) -> Array:
        for matrix, bias in weights:
            x = jnp.tanh(x @ matrix + bias)
        return jnp.square(x).mean()

    data = Data(False)
    weights = [(data.normal(256, 256, scale=0.06), data.normal(256)) for _ in range(depth)]
    return adam_case(data, loss, weights, data.normal(128, 256))


def _first_call(compiler: Function, case: Case) -> Callable[[], Any]:
    return lambda: compiler(lambda *args: case.fn(*args))(*case.args)


def _passes(case: Case) -> Callable[[], Any]:
    """Each turn gets a graph of its own, because passes remember the graphs that they have seen."""
    graphs = [tracer.capture(case.fn, *case.args) for _ in range(_TURNS)]
    count = len(graphs[0].inputs)
    layouts, donated = (None,) * count, (False,) * count
    target = Target("cpu", "relaxed", layouts, donated, partitioned=False, outermost=True)
    return lambda: plan(graphs.pop(), target, Options())


def idle_first_calls() -> Iterator[str]:
    for depth in (3, 20):
        case = _mlp(depth)
        ratio = _cold_ratio(_first_call(jax.jit, case), _first_call(tracer.compile, case), turns=25)
        count = len(tracer.explain(case.fn, *case.args).rewrites)
        passes = _cold_ratio(_first_call(jax.jit, case), _passes(case), turns=_TURNS)
        yield (
            f"MLP of {depth} layers, {count} rewrites: first call {ratio:.2f}x jax.jit's, "
            f"of which the passes {passes:.2f}"
        )


def verifications() -> Iterator[str]:
    shapes = [np.ones((300 + n, 200 + n), np.float32) / (n + 3) for n in range(20)]
    cases = {
        "20 shapes": Case(lambda xs: [(x @ x.T)[0] for x in xs], (shapes,)),
        "MobileNet blocks": vision.mobilenet_blocks(Data(False)),
        "ResNet": flax_resnet.build(),
    }
    for name, case in cases.items():
        verified = _first_call(lambda fn: lambda *args: tracer.verify(fn, *args), case)
        ratio = _cold_ratio(_first_call(tracer.compile, case), verified, turns=3)
        yield f"{name}: verify takes {ratio:.2f}x a first call"


def main() -> None:
    tracer.keep_memory()
    warm_up_compilers()
    print(f"jax {jax.__version__}")
    for measure in (transformations, idle_first_calls, verifications):
        for line in measure():
            print(line, flush=True)


if __name__ == "__main__":
    main()
