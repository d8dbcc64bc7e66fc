"""Everything that differs between JAX versions, and the only uses of JAX's private modules.

JAX may move those at any time. So they are reached only through `_internal`, when a feature needs
them, and no other feature is lost with them.
"""

import dataclasses
import functools
import importlib
import itertools
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import ad, mlir, partial_eval

# Our own code needs JAX's jit even after a user has written `jax.jit = tracer.compile`.
jit = jax.jit
_JIT_TYPE = type(jit(lambda: None))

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

# From 0.12 XLA:CPU compiles a small scan as one kernel, however long its sequences are.
FUSES_SMALL_SCANS = jax.__version_info__ >= (0, 12)

# Before 0.11 XLA takes `log(exp(x))` for `x`, `sqrt(x * x)` for `abs(x)`, and so on.
CANCELS_EXPONENTIALS = jax.__version_info__ < (0, 11)

# From 0.12 XLA:CPU sorts keys with their values about as quickly as keys alone.
SORTS_PAIRS_QUICKLY = jax.__version_info__ >= (0, 12)

# From 0.12 XLA:CPU reduces a short axis that is not the last about as quickly as any other.
REDUCES_SHORT_COLUMNS_QUICKLY = jax.__version_info__ >= (0, 12)

# Before 0.11 XLA:CPU multiplies a vector by a transposed matrix without transposing it.
FOLDS_TRANSPOSED_MATRICES = jax.__version_info__ < (0, 11)

# From 0.12 XLA:CPU runs the forward pass of attention without a mask in blocks, and quickly.
BLOCKS_PLAIN_ATTENTION = jax.__version_info__ >= (0, 12)

# Before 0.11 XLA:CPU widens a whole bfloat16 array to scatter into it, but leaves integers alone.
WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11)

# Before 0.12 XLA passes no layout through `erf`.
STOPS_PROPAGATION = frozenset({"chlo.erf"} if jax.__version_info__ < (0, 12) else ())

# Makes a nested jit vanish while it is lowered. Older versions have no such value.
LATE_INLINING = getattr(getattr(jax, "Inline", None), "JAX_LATE", None)

_RELU_RULES = [getattr(each, "jvp", each) for each in (jax.nn.relu, jax.nn.relu6)]
_JAX_FOLDER = os.path.dirname(jax.__file__)

with jax.core.eval_context():
    _EVAL_TRACE = core.find_top_trace(())


class MissingInternalError(RuntimeError):
    """A feature needs a private part of JAX that this version has moved or renamed."""


@functools.cache
def _internal(module: str, name: str, feature: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(f"jax._src.{module}"))
    except (ImportError, AttributeError) as error:
        raise _missing(f"jax._src.{module}.{name}", feature) from error


def _missing(what: str, feature: str) -> MissingInternalError:
    return MissingInternalError(
        f"{feature} needs {what}, which jax {jax.__version__} does not have. "
        "Upgrade tracer, or install an older JAX."
    )


def _recording_trace_type() -> type:
    seen = []
    jax.make_jaxpr(lambda: seen.append(core.find_top_trace(())))()
    return type(seen[0])


_RECORDING_TRACE = _recording_trace_type()


def xla_options(hints: Iterable[str], platform: str) -> dict[str, Any]:
    """The compiler options that carry out these hints. A hint that is not known is ignored."""
    if platform == "cpu" and "in_place" in hints:
        return dict(IN_PLACE_OPTIONS)
    return {}


def propagates_with_shardy() -> bool:
    """If not, nothing tells us where XLA will put an array."""
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def at_top_level() -> bool:
    """Whether no transformation (jit, grad, vmap, scan...) is tracing the caller."""
    return core.find_top_trace(()) is _EVAL_TRACE


def concrete_mesh() -> Any:
    """The mesh of `jax.set_mesh`. The public `get_mesh` refuses to tell under a trace."""
    with suppress(MissingInternalError):
        return _internal("mesh", "get_concrete_mesh", "Finding the mesh")()
    with jax.core.eval_context(), suppress(ValueError):  # it still refuses under a named axis
        return jax.sharding.get_mesh()
    return jax.sharding.get_abstract_mesh()


def dispatch_counter(jitted: Any) -> Callable[[], int]:
    """Tells, in a few nanoseconds, how many kinds of call a `jax.jit` has an executable for.

    If JAX no longer tells, the count stays at zero and recompilations go unreported.
    """
    return getattr(jitted, "_cache_size", lambda: 0)


def options_of_jit(fn: Any) -> dict[str, Any]:
    """Which arguments are static and which donated, if `fn` is a `jax.jit` and JAX still tells."""
    info = getattr(fn, "_jit_info", None) if isinstance(fn, _JIT_TYPE) else None
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: given for name in names if (given := getattr(info, name, None))}


def keep_executables_in(store: Any) -> None:
    """Have JAX's persistent cache use the `get` and `put` of `store` from now on."""
    reset = _internal("compilation_cache", "reset_cache", "enable_cache")
    _internal("compilation_cache", "_cache", "enable_cache")  # or nothing would read what we set
    reset()
    sys.modules[reset.__module__]._cache = store  # type: ignore[attr-defined]


def _jax_loader() -> Callable[..., Any]:
    """JAX's own, also after `load_executables_with` has replaced it: `_internal` remembers."""
    return _internal("compilation_cache", "get_executable_and_time", "Prefetching")


def load_executables_with(read: Callable[..., Any]) -> None:
    """Have JAX ask `read(key, options, devices, load)` for each cached executable.

    `load()` reads it in JAX's own way.
    """
    loader = _jax_loader()

    def get(key: str, options: Any, backend: Any, devices: Any, *callbacks: Any) -> Any:
        load = functools.partial(loader, key, options, backend, devices, *callbacks)
        return load() if any(callbacks) else read(key, options.SerializeAsString(), devices, load)

    sys.modules[loader.__module__].get_executable_and_time = get  # type: ignore[attr-defined]


def load_cached(key: str, options: bytes, devices: Sequence[Any]) -> Any:
    """As the `load` that `load_executables_with` passes on."""
    parsed = _internal("lib", "xla_client.CompileOptions", "Prefetching").ParseFromString(options)
    listed = _internal("lib", "xla_client.DeviceList", "Prefetching")(tuple(devices))
    return _jax_loader()(key, parsed, devices[0].client, listed)


def cache_key_prefix(function: str) -> str:
    """How the keys of JAX's persistent cache start for a function of this name."""
    return re.sub(r"[^\w.-]", "_", f"jit_{function}").rstrip("_")


def exported_shardings(exported: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """For each argument, and for each result, None or a `NamedSharding` on an abstract mesh."""
    return exported.in_shardings_jax(None), exported.out_shardings_jax(None)


def as_exported(
    inputs: Sequence[tuple[jax.core.ShapedArray, Any]],
    outputs: Sequence[tuple[jax.core.ShapedArray, Any]],
    **public_fields: Any,
) -> jax.export.Exported:
    """An `Exported` with these types and shardings, that takes and returns flat arrays.

    Whatever is not given is as this version of JAX would write it, so it is never out of date.
    """

    def typed(aval: jax.core.ShapedArray, sharding: Any) -> jax.core.ShapedArray:
        if sharding is None or not sharding.mesh.explicit_axes:
            return aval
        return _internal("core", "update_aval_with_sharding", "A sharded artifact")(aval, sharding)

    fields = {
        "in_tree": jax.tree.structure(((0,) * len(inputs), {})),
        "out_tree": jax.tree.structure((0,) * len(outputs)),
        "in_avals": tuple(typed(*each) for each in inputs),
        "out_avals": tuple(typed(*each) for each in outputs),
        "in_shardings_hlo": (None,) * len(inputs),
        "out_shardings_hlo": (None,) * len(outputs),
        "_in_named_shardings": tuple(sharding for _, sharding in inputs),
        "_out_named_shardings": tuple(sharding for _, sharding in outputs),
        "_get_vjp": None,
        **public_fields,
    }
    blank = jax.export.export(jit(lambda: ()))()
    known = {each.name for each in dataclasses.fields(blank)}
    for unused in {"in_shardings_hlo", "out_shardings_hlo"} - known:  # JAX is phasing them out
        del fields[unused]
    if lost := sorted(fields.keys() - known):
        raise _missing(f"Exported.{lost[0]}", "Calling an artifact")
    return dataclasses.replace(blank, **fields)


def is_unreadable_stablehlo(error: Exception) -> bool:
    """Whether JAX failed to parse StableHLO's portable bytes."""
    return isinstance(error, jax.errors.JaxRuntimeError) and "deserialize StableHLO" in str(error)


def is_collective_effect(effect: core.Effect) -> bool:
    """To JAX, a collective in a shard_map is an effect too, though it may safely be repeated."""
    return type(effect).__name__ == "NamedAxisEffect"


def only_records(trace: Any) -> bool:
    """Whether a trace writes operations into a jaxpr as they are, transforming none."""
    return isinstance(trace, _RECORDING_TRACE)


def only_splits(trace: Any) -> bool:
    """Whether a trace is partial evaluation, which stages what depends on unknown values."""
    return isinstance(trace, _internal("interpreters.partial_eval", "JaxprTrace", "tracer.grad"))


def transformation_of(trace: Any) -> str | None:
    """ "vmap" or "jvp", if `trace` is that of `vmap`, or of `jvp` or `grad`."""
    feature = "Optimising under vmap and grad"
    if isinstance(trace, _internal("interpreters.batching", "BatchTrace", feature)):
        return "vmap"
    linearising = _internal("interpreters.ad", "LinearizeTrace", feature)
    return "jvp" if isinstance(trace, ad.JVPTrace | linearising) else None


def is_staging(trace: Any) -> bool:
    """Whether `trace`, or one beneath it, writes a jaxpr."""
    while trace is not None and not only_records(trace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def evaluates_beneath(trace: Any) -> bool:
    """Whether operations run at once, after any `vmap`, `jvp` and `grad` have seen them."""
    with suppress(MissingInternalError):
        while trace is not _EVAL_TRACE and transformation_of(trace):
            trace = trace.parent_trace
    return trace is _EVAL_TRACE


@contextmanager
def with_traces_beneath(
    trace: Any, primal: Callable[[Any], Any], tangent: Callable[[Any], Any]
) -> Iterator[None]:
    """Meanwhile a transformation hands its results to stand-ins for its traces beneath."""
    changes = {"parent_trace": primal, "tangent_trace": tangent}
    before = {name: getattr(trace, name) for name in changes if hasattr(trace, name)}
    try:
        for name, beneath in before.items():
            setattr(trace, name, changes[name](beneath))
        yield
    finally:
        for name, beneath in before.items():
            setattr(trace, name, beneath)


def transposition_rules() -> dict[core.Primitive, Callable[..., Any]]:
    """Of the operations that hold a jaxpr, such as `jit`."""
    return _internal("interpreters.ad", "fancy_transposes", "Optimising under grad")


def split_as_call(primitive: core.Primitive, param: str) -> None:
    """Have `checkpoint` split `primitive`, into what it keeps and what it redoes, as a call."""
    rules, call = partial_eval.partial_eval_jaxpr_custom_rules, core.primitives.closed_call_p

    def split(policy: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
        as_call = eqn.replace(primitive=call, params={"call_jaxpr": eqn.params[param]})
        return rules[as_call.primitive](policy, unknown, instantiated, as_call)

    rules[primitive] = split


def flatten_results(results: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a trace returns for an operation, as a list, and the way back to its own form."""
    if isinstance(results, list | tuple):
        return list(results), list
    if type(results).__module__.endswith(("flattree", "tree_util")):  # shard_map's FlatTree
        return list(results), results.update
    return [results], lambda flat: flat[0]


def checkify_as_call(primitive: core.Primitive, param: str) -> None:
    """Have checkify treat `primitive` as a call of the jaxpr in its `param`."""
    feature = "checkify around tracer's functions"
    call = core.primitives.closed_call_p
    try:
        rules = _internal("checkify", "error_checks", feature)
        by_default = _internal("checkify", "default_checkify_rule", feature)
    except MissingInternalError as error:
        _refuse_checkify(primitive, str(error))
        return
    check_call = rules.get(call) or functools.partial(by_default, call)
    rules[primitive] = lambda *args, **params: check_call(*args, call_jaxpr=params[param])


def _refuse_checkify(primitive: core.Primitive, message: str) -> None:
    """Without a rule, checkify would bind `primitive` as it is and check nothing inside it."""
    bind = primitive.bind

    def guarded(*args: Any, **params: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("jax.") and "checkify" in caller:
            raise MissingInternalError(message)
        return bind(*args, **params)

    primitive.bind = guarded  # type: ignore[method-assign]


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
        context.module_context,
        unpack(closed)[0],
        context.name_stack,
        context.tokens_in,
        [],
        *args,
        dim_var_values=context.dim_var_values,
        const_lowering=context.const_lowering,
        outer_traceback=context.traceback,
    )
    return results


def self_contained_module(traced: Any) -> Any:
    """The StableHLO for CPU of a traced function. From 0.12 constants would become arguments."""
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters).compiler_ir()


def is_softmax(debug_info: core.DebugInfo) -> bool:
    """Whether a jaxpr is the body of the `custom_jvp` that `jax.nn.softmax` is from 0.12."""
    return _is_in_jax(debug_info) and debug_info.func_name == "_softmax"


def is_logsumexp(debug_info: core.DebugInfo) -> bool:
    """Whether a jaxpr is the body of the `custom_jvp` that `logsumexp` is from 0.12."""
    return name_in_jax(debug_info) == "_logsumexp_impl"


def is_rule_of_relu(jvp: Any) -> bool:
    """Whether the rule that a trace is given with a `custom_jvp` is JAX's for relu or relu6."""
    return any(getattr(jvp, "f", None) is each for each in _RELU_RULES)


def name_in_jax(debug_info: core.DebugInfo) -> str | None:
    """The name of the function that a jaxpr was traced from, if that is one of JAX's own."""
    return debug_info.func_name if _is_in_jax(debug_info) else None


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
    """The params of a call with this many more operands and results, placed wherever XLA likes."""
    free = _internal("sharding_impls", "UNSPECIFIED", "tracer.grad")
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
    unknown = map(ad.UndefinedPrimal, linear.in_avals[len(residuals) :])
    jaxpr, consts = unpack(linear)
    backward_pass = _internal("interpreters.ad", "backward_pass", "tracer.grad")
    found = backward_pass(jaxpr, False, consts, [*residuals, *unknown], cotangents)
    return list(found[len(residuals) :])


def batch_jaxpr(
    jaxpr: core.ClosedJaxpr, axis: Any, dimensions: Sequence[int | None]
) -> tuple[core.ClosedJaxpr, tuple[int | None, ...]]:
    """As `jax.vmap`, but it says where each result has its batch axis, if it has one."""
    batch = _internal("interpreters.batching", "batch_jaxpr2", "tracer.grad with vmap")
    batched, found = batch(jaxpr, axis, tuple(dimensions))
    return batched, tuple(found)


def prune_jaxpr(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Without dead code, dead loop carries and dead results of calls."""
    jaxpr, consts = unpack(closed)
    body = (jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info)
    whole = closed_jaxpr({}, [*jaxpr.constvars, *jaxpr.invars], *body).jaxpr
    kept, _ = partial_eval.dce_jaxpr(whole, [True] * len(jaxpr.outvars), instantiate=True)
    constants = dict(zip(kept.invars, consts, strict=False))
    body = (kept.outvars, kept.eqns, kept.effects, kept.debug_info)
    return closed_jaxpr(constants, kept.invars[len(consts) :], *body)


@contextmanager
def inside_shard_map(axes: Sequence[tuple[Any, int]], check_vma: bool) -> Iterator[None]:
    """The surroundings in which the body of a shard_map over these axes is traced and checked."""
    feature = "Optimising inside a shard_map"
    bind_axes = _internal("core", "extend_axis_env_nd", feature)
    set_check = _internal("config", "_check_vma", feature)
    with bind_axes(axes), set_check(check_vma):
        yield


def names_in(source: source_info_util.SourceInfo) -> tuple[list[str], list[str]]:
    """The named scopes and the transformations around an operation, outermost first."""
    kinds = [(type(each).__name__ == "Scope", each.name) for each in source.name_stack.stack]
    return [x for is_scope, x in kinds if is_scope], [x for is_scope, x in kinds if not is_scope]


def names_in_cache_keys() -> AbstractContextManager[None]:
    """Meanwhile the compilation cache tells apart programs that differ only in their names."""
    setting = "compilation_cache_include_metadata_in_key"
    return _internal("config", setting, "tracer.profile")(True)


def hide_frames(directory: str) -> None:
    """Have JAX's errors and source locations pass over our frames, as they do over its own."""
    source_info_util.register_exclusion(directory + os.sep)
    with suppress(MissingInternalError):  # tracebacks are then only longer
        _internal("traceback_util", "register_exclusion", "Hiding frames")(directory + os.sep)


@contextmanager
def _switched_off(*settings: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name in settings:
            if getattr(jax.config, f"jax_{name}", False):
                stack.enter_context(_internal("config", name, f"Tracing under jax_{name}")(False))
        yield


def classic_scans() -> AbstractContextManager[None]:
    """Meanwhile `lax.scan` binds the classic primitive, whatever `jax_scan3` says.

    Up to 0.12 the new scan has no reverse mode, cannot be batched, and ignores `reverse`.
    """
    return _switched_off("scan3")


def classic_calls() -> AbstractContextManager[None]:
    """Meanwhile `checkpoint`, `custom_jvp` and `custom_vjp` bind their classic primitives."""
    return _switched_off("remat3", "custom_jvp3", "custom_vjp3")


class HijaxCall(NamedTuple):
    kind: str  # "remat", "name", "custom_jvp" or "custom_vjp"
    body: Any  # a closed jaxpr, or None for a name
    options: Mapping[str, Any]  # the params that the classic primitive has too


def describe_hijax_call(eqn: core.JaxprEqn) -> HijaxCall | None:
    """What `eqn` does, if it is the new form of a classic operation on arrays."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    if not all(type(each.aval) is jax.core.ShapedArray for each in (*eqn.invars, *eqn.outvars)):
        return None
    held = eqn.params["_prim"]
    name = type(held).__name__
    if name == "RematTraced" and not held.jaxpr.consts:
        options = {"policy": held.policy, "prevent_cse": getattr(held, "prevent_cse", True)}
        return HijaxCall("remat", held.jaxpr, options)
    if name == "CheckpointName":
        return HijaxCall("name", None, {"name": held.name})
    if name == "CustomJVPTraced" or _is_open_search(eqn):
        return HijaxCall("custom_jvp", _expanded(eqn), {})
    if name == "CustomVJPTraced" or _has_only_reverse_mode(held):
        return HijaxCall("custom_vjp", _expanded(eqn), {})
    return None


def _is_open_search(eqn: core.JaxprEqn) -> bool:
    """`jnp.searchsorted` is read as a call, so that rules see its loop, its sorts or its sum.

    Traced apart from a shard_map around it, the body would not say which values vary.
    """
    types: list[Any] = [each.aval for each in eqn.invars]
    return name_of(eqn) == "SearchSorted" and not any(x.sharding.mesh.manual_axes for x in types)


def _has_only_reverse_mode(held: Any) -> bool:
    """Whether its class defines a derivative for `jax.vjp`, but none for `jax.linearize`."""
    defined = {name for each in type(held).__mro__[:-2] for name in vars(each)}
    is_inexact = (jax.dtypes.issubdtype(each.dtype, np.inexact) for each in held.out_avals_flat)
    return "vjp_fwd" in defined and "lin" not in defined and any(is_inexact)


def _expanded(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """What a hijax call computes, under the name of the user's function."""
    held = eqn.params["_prim"]
    traced = getattr(held, "traced", None)
    if traced is not None and len(traced.jaxpr.in_avals) == len(eqn.invars):
        return traced.jaxpr
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    with eqn.ctx.manager:
        jaxpr, consts = unpack(jax.make_jaxpr(expand)(*(each.aval for each in eqn.invars)))
    while type(held).__name__ == "VmapOf":
        held = held.prim
    named = unpack(held.traced.jaxpr)[0] if hasattr(held, "traced") else jaxpr
    constants = dict(zip(jaxpr.constvars, consts, strict=True))
    return closed_jaxpr(
        constants, jaxpr.invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, named.debug_info
    )


# From 0.12 `lax.custom_root` is made of these, which have derivatives of their own.
HIJAX_SOLVES = frozenset({"CustomRoot", "_RootLinearMap"})


def name_of(operation: Any) -> str:
    """The primitive of a node or an equation, or the class of the hijax object that it holds."""
    held = operation.params.get("_prim")
    return str(operation.primitive.name) if held is None else type(held).__name__


def jaxprs_in(param: Any) -> list[AnyJaxpr]:
    """The programs in an operation's params, however they are held."""
    if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return [param]
    if isinstance(param, jax.stages.Traced):
        return [param.jaxpr]
    if isinstance(param, Mapping):
        param = [getattr(x, "params", x) if name == "_prim" else x for name, x in param.items()]
    if not isinstance(param, tuple | list):
        return []
    return [jaxpr for each in param for jaxpr in jaxprs_in(each)]


def new_lifetime() -> AnyJaxpr:
    """A param that frees the other params of its operation when the operation goes.

    JAX caches the types of operations by their params. Only jaxprs are held weakly there.
    """
    return closed_jaxpr({}, [], [], [], frozenset(), core.DebugInfo("tracer", "", None, None))


def variable_of(tracer: Any) -> core.Var | None:
    """The variable that a tracer stands for in the jaxpr that its trace writes."""
    variable = tracer.val if only_records(tracer._trace) else None
    return variable if isinstance(variable, core.Var) else None


def is_literal(operand: Any) -> bool:
    """Whether JAX would write `operand` into a jaxpr as a number."""
    if isinstance(operand, jax.core.Tracer):
        return only_records(operand._trace) and variable_of(operand) is None
    return not isinstance(operand, jax.Array) and getattr(operand, "shape", ()) == ()


def batched_like_jvp(fun: Any, jvp: Any, operands: Sequence[Any]) -> Any:
    """The function of a `custom_jvp` call, whose results are batched as those of its rule are.

    `vmap` batches the two apart, and takes the axes from whichever runs first. `jax.grad` runs only
    the rule, but a jaxpr holds the function, and the rule may not fit the operations that follow.
    """

    def by_rule(*given: Any) -> Any:
        zeros = [ad.zeros_like_aval(jax.typeof(each).to_tangent_aval()) for each in given]
        results = jvp.call_wrapped(*given, *zeros)
        return results[: len(results) // 2]

    return _batched_like(fun, jvp, by_rule, operands)


def batched_like_vjp(
    fun: Any, forward: Any, operands: Sequence[Any], out_trees: Callable[[], Any]
) -> Any:
    """The same for a `custom_vjp` call, whose forward rule returns its residuals first."""

    def by_rule(*given: Any) -> Any:
        perturbed = [jax.dtypes.issubdtype(jax.typeof(each).dtype, np.inexact) for each in given]
        results = forward.call_wrapped(*itertools.chain(*zip(given, perturbed, strict=True)))
        return results[len(results) - out_trees()[0].num_leaves :]

    return _batched_like(fun, forward, by_rule, operands)


def _batched_like(fun: Any, rule: Any, by_rule: Callable[..., Any], operands: Sequence[Any]) -> Any:
    def batch_stores(wrapped: Any) -> list[Any]:
        pairs = zip(wrapped.transforms, wrapped.stores, strict=True)
        return [store for (step, _), store in pairs if step.__name__.startswith("batch_")]

    def batch_axes(wrapped: Any, call: Callable[..., Any]) -> list[Any]:
        try:
            count = len(jax.make_jaxpr(call)(*map(jax.typeof, operands)).out_avals)
            return [list(store.val)[len(store.val) - count :] for store in batch_stores(wrapped)]
        finally:
            for store in filter(None, wrapped.stores):
                store.reset()

    if not batch_stores(fun) or _is_in_jax(fun.debug_info):
        return fun
    try:
        of_rule = batch_axes(rule, by_rule)
    except Exception:  # A rule may refuse to run, which matters only if it is ever needed.
        return fun
    if batch_axes(fun, fun.call_wrapped) == of_rule:
        return fun
    return linear_util.wrap_init(by_rule, debug_info=fun.debug_info)


def _is_in_jax(debug_info: core.DebugInfo) -> bool:
    return (debug_info.func_filename or "").startswith(_JAX_FOLDER + os.sep)


def is_formula_of_jax(code: CodeType) -> bool:
    """Whether `code` is one of JAX's functions that are smooth only if their ties are split."""
    folders = ("nn", "scipy", "third_party", "random")
    formulas = tuple(os.path.join(_JAX_FOLDER, "_src", each) for each in folders)
    return code.co_name == "hypot" or code.co_filename.startswith(formulas)


def refuses_reverse_mode(error: Exception) -> bool:
    """Whether JAX failed to transpose a `while_loop`."""
    return "Reverse-mode differentiation does not work" in str(error)


def copy_of(array: Any) -> Any:
    """A NumPy array in new memory. If JAX has wrapped it in a class of its own, so is the copy."""
    copy = np.array(array)
    return type(array)(copy, aval=array.aval) if hasattr(array, "aval") else copy


def is_batched(array: Any) -> bool:
    """Whether `array`, within a function under `vmap`, differs between examples."""
    return getattr(array, "batch_dim", None) is not None
