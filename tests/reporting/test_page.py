"""The HTML report."""

import itertools
import math
import runpy
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import tracer
from tests.support import normal, pool_gradient, seeds, with_constants
from tracer.reporting import boxes, drawing, layout


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, wanted):
        return [attributes for name, attributes in self.tags if name == wanted]


def page_of(fn, *args):
    return Page(tracer.explain(fn, *args).html())


def test_it_shows_the_rewrite_both_graphs_and_the_stablehlo():
    page = page_of(lambda xs: lax.map(pool_gradient, xs), normal(2, 4, 4))
    assert "max_pool_gradient" in page.texts
    assert any(each.startswith("return lax.reduce_window(x") for each in page.texts)
    after = next(at for at, each in enumerate(page.texts) if each.startswith("After: "))
    assert "select_and_scatter_add" in page.texts[:after]
    assert {"select_and_scatter_add", "tracer_optimised", "cond"}.isdisjoint(page.texts[after:])
    assert any(each.startswith("Inside scan at test_page.py") for each in page.texts[after:])
    assert any("stablehlo.while" in each for each in page.texts)
    assert not any({"src", "href"} & each.keys() for _, each in page.tags)


def test_it_shows_the_sharding_plan():
    spmd = tracer.SpmdConfig({"x": 8}, {"table": P("x"), "ids": P("x")})
    step = tracer.compile(lambda table, ids: table[ids], spmd=spmd)
    page = page_of(step, np.ones((8192, 32)), np.arange(4096))
    assert any(each.startswith("gather at") and each.endswith(": routed") for each in page.texts)
    assert [each.get("class") for each in page.all("tr")].count("chosen") == 1
    assert any("all_to_all" in each for each in page.texts)


def test_the_users_text_stays_text(tmp_path):
    hostile = "</svg></pre><script>\"'&amp;"
    (path := tmp_path / "<img src=x>.py").write_text(
        f"import jax\ndef fn(x):\n  for _ in range(30):\n    with jax.named_scope({hostile!r}):\n"
        f"      x = {{k: jax.numpy.log(1 + jax.numpy.exp(v)) for k, v in x.items()}}  # {hostile}\n"
        "  return x"
    )
    fn = runpy.run_path(path)["fn"]
    fn.__name__ = hostile
    for each in (fn, lambda x: x[hostile] + 1):
        page = page_of(each, {hostile: normal(2)})
        assert page.all("script") == page.all("img") == []
        assert any("</svg></pre><script>" in text for text in page.texts)
    assert any(text.endswith(f"# {hostile}") for text in page_of(fn, {0: normal(2)}).texts)


def test_a_large_graph_is_folded_by_scope(monkeypatch):
    with_constants(monkeypatch, least_native_share=math.inf)  # a kernel has a picture of its own

    def loss(weights, x):
        for depth, each in enumerate(weights):
            with jax.named_scope(f"layer{depth}"):
                x = jax.nn.gelu(x @ each)
        return x.sum()

    page = page_of(jax.grad(loss), [normal(2, 2)] * 8, normal(2))
    assert any(each.startswith("layer3") for each in page.texts)
    assert any(each.startswith("gradient of layer3") for each in page.texts)
    deep = page_of(jax.grad(loss), [normal(2, 2)] * 100, normal(2))
    assert 8 <= len(deep.all("rect")) <= boxes.MOST_BOXES


def test_graphs_without_operations_and_with_large_constants():
    assert len(page_of(lambda x: x, 1.0).all("rect")) == 1
    assert page_of(lambda: None).all("rect") == []
    table = np.asarray(normal(1000, 1000))
    assert len(tracer.explain(lambda x: jnp.dot(table, x), table[0]).html()) < 20_000


def test_boxes_never_overlap():
    for seed in seeds(20):
        random, drawn = np.random.default_rng(seed), [boxes.Box("", "")]
        for _ in range(25):
            reads = [drawn[at] for at in set(random.integers(len(drawn), size=2))]
            drawn.append(boxes.Box("x" * random.integers(30), "", reads=reads))
        rectangles = Page(drawing.svg(drawn, "")).all("rect")
        places = sorted(tuple(int(each[key]) for key in ("y", "x", "width")) for each in rectangles)
        for (row, left, width), (next_row, next_left, _) in itertools.pairwise(places):
            assert row != next_row or left + width <= next_left


def test_arrows_point_down_and_pass_no_box():
    for seed in seeds(10):
        random, drawn = np.random.default_rng(seed), [boxes.Box("", "")]
        for _ in range(25):
            reads = [drawn[at] for at in set(random.integers(len(drawn), size=random.integers(3)))]
            drawn.append(boxes.Box("", "", reads=reads))
        places, routes = layout.lay_out({box: random.integers(20, 200) for box in drawn})
        ends = [(places[each], places[box]) for box in drawn for each in box.reads]
        assert [(route[0], route[-1]) for route in routes] == ends
        for route in routes:
            assert all(b.layer == a.layer + 1 for a, b in itertools.pairwise(route))
            for bend, box in itertools.product(route[1:-1], places.values()):
                assert bend.layer != box.layer or abs(bend.x - box.x) > box.width / 2


def test_chains_are_drawn_straight_and_do_not_cross():
    tops = [boxes.Box("", "") for _ in range(3)]
    bottoms = [boxes.Box("", "", reads=[each]) for each in reversed(tops)]
    _, routes = layout.lay_out(dict.fromkeys([*tops, *bottoms], 50))
    assert [round(top.x - bottom.x) for top, bottom in routes] == [0, 0, 0]
