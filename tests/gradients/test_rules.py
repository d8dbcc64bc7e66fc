"""Users' gradient rules: where they reach, what they get, and what they are told of mistakes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import array, nan

import tracer
from tests.support import assert_same, normal
from tracer.gradients import clipped, guided_backprop, straight_through

modes = pytest.mark.parametrize("mode", [lambda fn: fn, tracer.compile], ids=["eager", "compile"])


def tripled(cotangent, output, x):
    return 3 * cotangent


@pytest.fixture
def register():
    used = []

    def register(op, rule):
        used.append(op)
        tracer.register_gradient(op)(rule)

    yield register
    for op in used:
        tracer.register_gradient(op)(None)


@modes
@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("sin", jnp.sin),
        (lax.sin_p, jnp.sin),
        ("relu", jax.nn.relu),
        (jax.nn.relu, nn.relu),
        ("round", jnp.round),
        ("silu", jax.nn.silu),
    ],
)
def test_a_rule_changes_the_gradient_and_not_the_value(mode, op, fn):
    value, gradient = mode(tracer.value_and_grad(fn, gradients={op: tripled}))(0.7)
    assert (value, gradient) == (pytest.approx(fn(0.7)), 3)


@modes
@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        jax.checkpoint,
        tracer.compile,
        tracer.differentiable,
        lambda fn: lambda x: lax.scan(lambda c, _: (fn(c), None), x, length=1)[0],
        lambda fn: lambda x: lax.cond(x > 0, fn, jnp.cos, x),
        lambda fn: lambda x: jax.vmap(fn)(jnp.stack([x, x])).mean(),
    ],
)
def test_a_rule_reaches_inside(mode, around):
    assert mode(tracer.grad(around(jnp.sin), gradients={"sin": tripled}))(0.7) == 3


def test_a_rule_reaches_inside_flax():
    model, x = nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(1)]), normal(2)
    params = model.init(jax.random.key(0), x)
    found = tracer.grad(lambda x: model.apply(params, x)[0], gradients={"relu": straight_through})
    first, second = (each["kernel"] for each in params["params"].values())
    assert_same(found(x), (first @ second)[:, 0], rtol=1e-6)


def test_a_rule_gets_the_params_that_it_names():
    seen = {}

    def of_sum(cotangent, output, x, *, axes):
        seen[x.ndim] = axes
        return jnp.broadcast_to(jnp.expand_dims(cotangent, axes), x.shape)

    def of_dot(cotangent, output, a, b, **params):
        seen["contracted"] = params["dimension_numbers"][0]
        return cotangent @ b, None

    def loss(a, b):
        return jnp.einsum("ij,kj->ik", a, b).sum(1).sum()

    rules, a, b = {"reduce_sum": of_sum, "dot_general": of_dot}, normal(2, 3), normal(4, 3)
    found = tracer.grad(loss, (0, 1), gradients=rules, unconnected="none")(a, b)
    assert_same(found, (jax.grad(loss)(a, b), None), rtol=1e-6)
    assert seen == {2: (1,), 1: (0,), "contracted": ((1,), (1,))}


def test_a_rule_need_not_undo_broadcasting():
    rule = {"mul": lambda g, _, a, b: (g * b, g * a)}
    found = tracer.grad(lambda a, b: (a * b).sum(), (0, 1), gradients=rule)(normal(2, 3), 2.0)
    assert found[1] == pytest.approx(float(normal(2, 3).sum()), rel=1e-5)


def test_masks_hold_through_a_rule():
    rule = {"sqrt": lambda g, y, x: g / y}
    found = tracer.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), gradients=rule)
    np.testing.assert_array_equal(found(array([nan, 0, 4])), [0, 0, 0.5])


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
def test_a_linear_rule_holds_in_every_mode_and_order(outer, inner):
    fn = tracer.differentiable(jnp.exp, gradients={"exp": lambda g, y, x: 2 * g * y})
    np.testing.assert_allclose(jax.vmap(outer(inner(fn)))(array([0.0, 1])), [4, 4 * np.e], 1e-6)


@pytest.mark.parametrize("rule", [clipped(1), guided_backprop, lambda g, y, x: g + 1])
def test_forward_mode_refuses_a_rule_that_is_not_linear(rule):
    with pytest.raises(TypeError, match=f"{rule.__name__} for 'sin' is not linear"):
        jax.jvp(tracer.differentiable(jnp.sin, gradients={"sin": rule}), (1.0,), (1.0,))


@pytest.mark.slow
def test_rules_neither_leak_nor_go_stale(register):
    shared = jax.jit(jnp.sin)
    own = tracer.compile(tracer.grad(shared, gradients={"sin": tripled}))
    others = [
        tracer.grad(shared),
        jax.jit(tracer.grad(shared)),
        tracer.compile(tracer.grad(shared)),
    ]
    for factor in (1, 5, 7):
        if factor > 1:
            register("sin", lambda g, *_, factor=factor: factor * g)
        assert [own(0.0), jax.grad(shared)(0.0)] == [3, 1]
        assert [each(0.0) for each in others] == [factor] * 3


def test_an_unknown_name_gets_near_matches():
    with pytest.raises(ValueError, match=r"named 'rleu'. Near matches: .*relu"):
        tracer.grad(jax.nn.relu, gradients={"rleu": tripled})(1.0)
    with pytest.raises(ValueError, match=r"Near matches: .*dot_general"):
        tracer.register_gradient("dot_genral")


def test_a_rule_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'cos' matched nothing in sin"):
        assert tracer.grad(jnp.sin, gradients={"cos": tripled})(0.0) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda g: (g, g), "returned 2 gradient"),
        (lambda g: g[:1], r"wrong shape for input 0: f32\[1\] in place of f32\[3\]"),
        (lambda g: g.astype(jnp.bfloat16), "wrong dtype"),
        (lambda g: "g", "not an array"),
    ],
)
def test_a_wrong_result_names_the_rule(result, message):
    def faulty(cotangent, output, x):
        return result(cotangent)

    with pytest.raises(TypeError, match=f"rule faulty for 'sin', at test_rules.*{message}"):
        tracer.grad(lambda x: jnp.sin(x).sum(), gradients={"sin": faulty})(normal(3))


def test_a_wrong_signature_says_what_a_rule_gets():
    with pytest.raises(TypeError, match=r"cannot be called .* the cotangent, the output, 1 input"):
        tracer.grad(jnp.sin, gradients={"sin": lambda g: g})(1.0)


@modes
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (straight_through, [3, -4, 3]),
        (guided_backprop, [3, 0, 0]),
        (clipped(2), [2, -2, 0]),
        (clipped(1, by_norm=True), [0.6, -0.8, 0]),
    ],
)
def test_ready_rules(mode, rule, expected):
    gradient = tracer.grad(lambda x: jax.nn.relu(x) @ array([3.0, -4, 3]), gradients={"relu": rule})
    np.testing.assert_allclose(mode(gradient)(array([1.0, 1, -1])), expected, rtol=1e-6)


def product_rule(cotangent, output, a, b):
    return cotangent * b, cotangent * a


def per_example_sum(cotangent, output, x):
    return cotangent * x.sum() * jnp.ones_like(x)


@modes
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("fn", "inside"), [(jnp.logaddexp, jax.jit), (jnp.hypot, lambda fn: fn)])
@pytest.mark.parametrize(
    ("in_axes", "shapes"),
    [((0, 1), [(3, 3), (3, 3)]), ((0, 0), [(3, 3), (3,)]), ((None, 0), [(3,), (3,)])],
)
def test_a_rule_under_vmap_gets_operands_that_line_up(mode, inside, fn, in_axes, shapes):
    a, b = (1 + abs(normal(*shape, seed=at)) for at, shape in enumerate(shapes))
    weights = jnp.arange(9.0).reshape(3, 3)

    def loss_of(fn):
        return lambda a, b: (jax.vmap(inside(lambda a, b: fn(a, b)), in_axes)(a, b) * weights).sum()

    found = mode(tracer.grad(loss_of(fn), (0, 1), gradients={fn: product_rule}))(a, b)
    assert_same(found, jax.grad(loss_of(jnp.multiply), (0, 1))(a, b), rtol=1e-5)


@modes
def test_a_rule_that_gets_a_batch_is_warned_of_and_the_repair_works(mode):
    x, rules = normal(2, 3), {jnp.linalg.norm: per_example_sum}
    with pytest.warns(UserWarning, match=r"test_rules.py:\d+.*'norm' is called under vmap"):
        mode(
            tracer.grad(
                lambda x: jax.vmap(jnp.linalg.norm)(x)[0], gradients={"norm": lambda c, y, x: x}
            )
        )(x)
    repaired = jax.vmap(tracer.differentiable(jnp.linalg.norm, gradients=rules))
    found = mode(tracer.grad(lambda x: repaired(x).sum()))(x)
    assert_same(found, jnp.broadcast_to(x.sum(1, keepdims=True), x.shape))


@modes
@pytest.mark.filterwarnings("error")
def test_no_warning_for_an_outer_vmap_or_an_elementwise_function(mode):
    x = normal(2, 3)
    outer = jax.vmap(tracer.grad(jnp.linalg.norm, gradients={"norm": per_example_sum}))
    assert_same(mode(outer)(x), jnp.broadcast_to(x.sum(1, keepdims=True), x.shape))
    inner = tracer.grad(lambda x: jax.vmap(jax.nn.relu, 1)(x).sum(), gradients={"relu": tripled})
    assert_same(mode(inner)(x), jnp.full_like(x, 3))


def test_an_operand_that_only_the_rule_reads_is_warned_of_under_vmap():
    scaled = jax.jit(lambda x, scale: x)
    rules = {scaled: lambda cotangent, output, x, scale: (cotangent * scale, None)}
    gradient = tracer.grad(lambda x, scale: jax.vmap(scaled)(x, scale).sum(), gradients=rules)
    with pytest.warns(UserWarning, match="is called under vmap"):
        gradient(jnp.ones((2, 2)), jnp.ones(2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fn", [jax.nn.elu, jax.nn.hard_tanh])
def test_a_rule_follows_an_axis_that_vmap_moved(fn):
    weights, rules = normal(2, 3), {fn: straight_through}
    found = tracer.grad(lambda x: (jax.vmap(fn, 1, 1)(x) * weights).sum(), gradients=rules)(weights)
    assert_same(found, weights)


@modes
@pytest.mark.parametrize("zero", [0, 0.0, False])
def test_a_mask_passes_through_a_rule_that_selects_zero(mode, zero):
    rules = {"floor": lambda cotangent, output, x: jnp.where(x > 9, zero, cotangent)}

    def loss(x):
        return jnp.where(x > 0, jnp.floor(jnp.sqrt(x)), 0).sum()

    assert_same(mode(tracer.grad(loss, gradients=rules))(array([-1.0, 4.0])), array([0, 0.25]))


@pytest.mark.parametrize("zero", [0, 0.0, False])
def test_a_mask_passes_through_a_selected_zero_inside_shard_map(zero):
    rules = {"floor": lambda cotangent, output, x: jnp.where(x > 9, zero, cotangent)}

    def loss(x):
        return jnp.where(x > 0, jnp.floor(jnp.sqrt(x)), 0).sum()

    with jax.set_mesh(jax.make_mesh((1,), ("d",))):
        gradient = jax.shard_map(tracer.grad(loss, gradients=rules), out_specs=jax.P("d"))
        found = jax.jit(gradient)(jax.device_put(np.float32([-1, 4]), jax.P("d")))
    np.testing.assert_array_equal(found, [0, 0.25])


@modes
def test_a_mask_passes_through_a_rule_with_a_counting_loop(mode):
    def halve_twice(cotangent, output, x):
        halves = jnp.full((2, *x.shape), 0.5)
        return jax.lax.fori_loop(0, 2, lambda at, scaled: scaled * halves[at], cotangent)

    def loss(x):
        return jnp.where(x > 0, jnp.floor(jnp.sqrt(x)), 0).sum()

    gradient = tracer.grad(loss, gradients={"floor": halve_twice})
    assert_same(mode(gradient)(array([-1.0, 4.0])), array([0, 0.0625]))
