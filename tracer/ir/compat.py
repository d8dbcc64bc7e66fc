"""Everything that differs between JAX versions, and the only private imports from JAX."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import compilation_cache as _compilation_cache
from jax._src import config as _config
from jax._src import core as _core
from jax._src import mesh as _mesh
from jax._src import sharding_impls as _sharding_impls
from jax._src import traceback_util as _traceback_util
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lib import xla_client as _xla_client
from jax.extend import core, source_info_util
from jax.interpreters import mlir

# Up to 0.10 a ClosedJaxpr wraps a Jaxpr and its constants. Later they are one class.
AnyJaxpr = Any
_HOLD_OPEN_JAXPRS = frozenset({"call", "remat2", "shard_map"})

# Before 0.12 XLA:CPU copies an array rather than update it in place if any read of the array is
# not among the update's own inputs. This option lets it order the read first.
IN_PLACE_OPTIONS: Mapping[str, Any] = (
    {"xla_cpu_copy_insertion_use_region_analysis": True} if jax.__version_info__ < (0, 12) else {}
)

# From 0.12 XLA:CPU has a fast kernel for large batches of tiny matrices.
BATCHES_TINY_PRODUCTS = jax.__version_info__ >= (0, 12)

# Before 0.11 XLA:CPU widens a whole bfloat16 array to scatter into it, but leaves integers alone.
WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11)

# Makes a nested jit vanish while it is lowered. Older versions have no such value.
LATE_INLINING = getattr(getattr(jax, "Inline", None), "JAX_LATE", None)

_get_executable = _compilation_cache.get_executable_and_time

with jax.core.eval_context():
    _EVAL_TRACE = core.find_top_trace(())


def at_top_level() -> bool:
    """Whether no transformation (jit, grad, vmap, scan...) is tracing the caller."""
    return core.find_top_trace(()) is _EVAL_TRACE


def concrete_mesh() -> Any:
    """The mesh of `jax.set_mesh`. The public `get_mesh` refuses to tell under a trace."""
    return _mesh.get_concrete_mesh()


def dispatch_counter(jitted: Any) -> Callable[[], int]:
    """Tells, in a few nanoseconds, how many kinds of call a `jax.jit` has an executable for."""
    return jitted._cache_size


def keep_executables_in(store: Any, read: Callable[..., Any]) -> None:
    """Have JAX's persistent cache use the `get` and `put` of `store` from now on.

    `read(key, options, devices, load)` is asked for each executable, and may call `load()`.
    """

    def get(key: str, options: Any, backend: Any, devices: Any, *callbacks: Any) -> Any:
        load = functools.partial(_get_executable, key, options, backend, devices, *callbacks)
        return load() if any(callbacks) else read(key, options.SerializeAsString(), devices, load)

    _compilation_cache.reset_cache()
    _compilation_cache._cache = store
    _compilation_cache.get_executable_and_time = get  # type: ignore[assignment]


def load_cached(key: str, options: bytes, devices: Sequence[Any]) -> Any:
    """As the `load` that `keep_executables_in` passes on."""
    parsed = _xla_client.CompileOptions.ParseFromString(options)
    return _get_executable(key, parsed, devices[0].client, _xla_client.DeviceList(tuple(devices)))


def only_records(trace: Any) -> bool:
    """Whether a trace writes operations into a jaxpr as they are, transforming none."""
    return isinstance(trace, _partial_eval.DynamicJaxprTrace)


def only_splits(trace: Any) -> bool:
    """Whether a trace is partial evaluation, which stages what depends on unknown values."""
    return isinstance(trace, _partial_eval.JaxprTrace)


def flatten_results(results: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a trace returns for an operation, as a list, and the way back to its own form."""
    if isinstance(results, list | tuple):
        return list(results), list
    if type(results).__module__.endswith(("flattree", "tree_util")):  # shard_map's FlatTree
        return list(results), results.update
    return [results], lambda flat: flat[0]


def checkify_as_call(primitive: core.Primitive, param: str) -> None:
    """Have checkify treat `primitive` as a call of the jaxpr in its `param`."""
    call, rules = core.primitives.closed_call_p, _checkify.error_checks
    check_call = rules.get(call) or functools.partial(_checkify.default_checkify_rule, call)
    rules[primitive] = lambda *args, **params: check_call(*args, call_jaxpr=params[param])


def unpack(jaxpr: AnyJaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations' holder and the values of its constants."""
    if isinstance(jaxpr, core.ClosedJaxpr):
        return jaxpr.jaxpr, jaxpr.consts
    return jaxpr, ()


def closed_jaxpr(
    constants: Mapping[core.Var, Any],
    invars: Sequence[core.Var],
    outvars: Sequence[Any],
    eqns: Sequence[core.JaxprEqn],
    effects: core.Effects,
    debug_info: core.DebugInfo,
) -> core.ClosedJaxpr:
    # JAX expands its "high" primitives (searchsorted, from 0.12) only where this flag says to.
    is_high = any(var.aval.is_high for var in (*constants, *invars, *outvars)) or any(
        eqn.primitive.is_high(*(var.aval for var in eqn.invars), **eqn.params) for eqn in eqns
    )
    nameless = debug_info.with_unknown_names()
    jaxpr = core.Jaxpr(list(constants), invars, outvars, eqns, effects, nameless, is_high)
    return core.ClosedJaxpr(jaxpr, list(constants.values()))


def as_param(primitive: core.Primitive, jaxpr: AnyJaxpr) -> AnyJaxpr:
    """A closed jaxpr without constants, in the form that `primitive` holds its body."""
    return jaxpr.jaxpr if primitive.name in _HOLD_OPEN_JAXPRS else jaxpr


def needs_no_expansion(closed: core.ClosedJaxpr) -> bool:
    jaxpr, consts = unpack(closed)
    return not (consts or jaxpr.effects or jaxpr.is_high)


def lower_in_place(context: Any, closed: core.ClosedJaxpr, args: Sequence[Any]) -> Any:
    """In a lowering rule, emit the operations of a jaxpr that `needs_no_expansion`."""
    results, _ = mlir.jaxpr_subcomp(
        *(context.module_context, unpack(closed)[0], context.name_stack, context.tokens_in, []),
        *args,
        dim_var_values=context.dim_var_values,
        const_lowering=context.const_lowering,
        outer_traceback=context.traceback,
    )
    return results


def is_softmax(debug_info: core.DebugInfo) -> bool:
    """Whether a jaxpr is the body of the `custom_jvp` that `jax.nn.softmax` is from 0.12."""
    in_jax = (debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__))
    return in_jax and debug_info.func_name == "_softmax"


def scan_carries(params: Mapping[str, Any]) -> range:
    """The positions of the carries among a scan's operands."""
    if "ft_in" in params:
        consts, carries, _ = (len(part) for part in params["ft_in"].unpack())
    else:
        consts, carries = params["num_consts"], params["num_carry"]
    return range(consts, consts + carries)


def is_plain_jit(params: Mapping[str, Any], context: Any) -> bool:
    """Whether a nested jit is only a call: it asks for no sharding, layout, place or option."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    laid_out = any(each is not None for each in (*params["in_layouts"], *params["out_layouts"]))
    left_to_xla = getattr(params["inline"], "name", "").startswith("XLA")
    annotated = context.xla_metadata or getattr(context, "compute_type", None)
    return not (placed or laid_out or left_to_xla or annotated or params["compiler_options_kvs"])


def with_more_operands(params: Mapping[str, Any], inputs: int, outputs: int) -> dict[str, Any]:
    """The params of a call that takes and returns this many more arrays, about which it is easy."""
    free = _sharding_impls.UNSPECIFIED
    added = {
        "in_shardings": (free,) * inputs,
        "in_layouts": (None,) * inputs,
        "donated_invars": (False,) * inputs,
        "prevent_cse": (False,) * inputs,
        "out_shardings": (free,) * outputs,
        "out_layouts": (None,) * outputs,
    }
    return {
        name: param + added[name] if name in added and isinstance(param, tuple) else param
        for name, param in params.items()
    }


def transpose_jaxpr(
    linear: core.ClosedJaxpr, residuals: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """The cotangents of the inputs that follow `residuals`. Zeros stay symbolic, in and out."""
    unknown = map(_ad.UndefinedPrimal, linear.in_avals[len(residuals) :])
    jaxpr, consts = unpack(linear)
    found = _ad.backward_pass(jaxpr, False, consts, [*residuals, *unknown], cotangents)
    return list(found[len(residuals) :])


def batch_jaxpr(
    jaxpr: core.ClosedJaxpr, axis: Any, dimensions: Sequence[int | None]
) -> tuple[core.ClosedJaxpr, tuple[int | None, ...]]:
    """As `jax.vmap`, but it says where each result has its batch axis, if it has one."""
    batched, found = _batching.batch_jaxpr2(jaxpr, axis, tuple(dimensions))
    return batched, tuple(found)


def prune_jaxpr(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Without dead code, dead loop carries and dead results of calls."""
    jaxpr, consts = unpack(closed)
    body = (jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info)
    whole = closed_jaxpr({}, [*jaxpr.constvars, *jaxpr.invars], *body).jaxpr
    kept, _ = _partial_eval.dce_jaxpr(whole, [True] * len(jaxpr.outvars), instantiate=True)
    constants = dict(zip(kept.invars, consts, strict=False))
    body = (kept.outvars, kept.eqns, kept.effects, kept.debug_info)
    return closed_jaxpr(constants, kept.invars[len(consts) :], *body)


@contextmanager
def inside_shard_map(axes: Sequence[tuple[Any, int]], check_vma: bool) -> Iterator[None]:
    """The surroundings in which the body of a shard_map over these axes is traced and checked."""
    with _core.extend_axis_env_nd(axes), _config._check_vma(check_vma):
        yield


def hide_frames(directory: str) -> None:
    """Have JAX's errors and source locations pass over our frames, as they do over its own."""
    source_info_util.register_exclusion(directory + os.sep)
    _traceback_util.register_exclusion(directory + os.sep)
