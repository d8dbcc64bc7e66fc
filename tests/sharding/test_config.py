"""SpmdConfig from code, files and flags: spellings, precedence and errors."""

import pickle
import re
import tracemalloc

import numpy as np
import pytest
from absl import flags
from jax import P

import tracer
from sharding.config import View, merged, presets
from sharding.config.startup import start
from tests.support import ROOT
from tracer import SpmdConfig


@pytest.fixture
def set_flags():
    yield lambda *given: flags.FLAGS(["test", *given])
    flags.FLAGS.unparse_flags()


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "my.toml").write_bytes(text.encode(encoding))
        return tmp_path / "my.toml"

    return write


TOML = """\
gather = ["routed", "ring"]  # in this order
[mesh]
data = 2
model = 4
[partition]
"embed/table" = ["model"]
4096x64 = ["", ["data", "model"]]
[scatter]
"model.py:41" = "xla"
[topology.model]
kind = "ring"
bandwidth = 1e9
"""
IN_CODE = SpmdConfig(
    mesh={"data": 2, "model": 4},
    partition={"embed/table": P("model", None), (4096, 64): P(None, ("data", "model"))},
    gather=["routed", "ring"],
    scatter={"model.py:41": "xla"},
    topology={"model": {"kind": "ring", "bandwidth": 1e9}},
)


def meaning(config):
    view = View(config)
    rules = [(each.selects, each.layout) for each in view.partition]
    sites = [view.preferred(writes, "/src/model.py", line) for writes in (0, 1) for line in (4, 41)]
    return view.mesh, rules, sites


@pytest.mark.parametrize("saved", [TOML, "\ufeff" + TOML.replace("\n", "\r\n")])
def test_a_file_says_what_code_says(file, saved):
    config = SpmdConfig.from_file(file(saved))
    assert meaning(config) == meaning(IN_CODE)
    assert View(config).topology == View(IN_CODE).topology


def test_flags_say_what_code_says(set_flags):
    set_flags(
        *("--spmd_mesh=data=2, model=4", "--spmd_partition=embed/table=P('model', None)"),
        *("--spmd_partition=4096x64=None,data+model", "--spmd_gather=Routed,ring"),
        "--spmd_scatter=model.py:41=XLA",
    )
    assert meaning(SpmdConfig.from_flags()) == meaning(IN_CODE)
    assert meaning(IN_CODE)[2] == [("routed", "ring"), ("routed", "ring"), (), ("xla",)]


def test_unparsed_flags_are_unset():
    assert SpmdConfig.from_flags() == SpmdConfig()


@pytest.mark.parametrize("name", ["IndexParallel", "index-parallel", " INDEX_PARALLEL "])
def test_names_as_people_type_them(name):
    assert SpmdConfig(gather=name) == SpmdConfig(gather=["index_parallel"])


def test_kinds_of_link_in_any_case():
    assert SpmdConfig(topology={"x": "Ring"}) == SpmdConfig(topology={"x": {"kind": "ring"}})


def test_a_rule_may_look_around():
    assert View(SpmdConfig(partition="(?<=embed/)table(?=$)=x")).partition[0].layout == (("x",),)


def test_a_rule_from_flags_that_never_had_a_mesh_is_reported(set_flags, monkeypatch):
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    monkeypatch.setattr("sharding.placement._complaints", {})
    set_flags("--spmd_partition=table=x")
    tracer.compile(lambda table: table)(np.ones(8))
    with pytest.warns(UserWarning, match="--spmd_partition: partition rules need a mesh"):
        at_exit[-1]()


def test_code_beats_flags_and_flags_beat_the_file(file, set_flags):
    set_flags(f"--spmd_config={file(TOML)}", "--spmd_gather=ring", "--spmd_scatter=ring")
    view = View(merged(SpmdConfig(scatter="routed"), SpmdConfig.from_flags()))
    assert view.mesh == (("data", 2), ("model", 4))
    assert (view.preferred(False), view.preferred(True)) == (("ring",), ("routed",))
    from_file = SpmdConfig.from_file(file('gather = "xla"'))
    set_flags("--spmd_gather=ring")
    assert View(merged(from_file, SpmdConfig.from_flags())).preferred(False) == ("ring",)


def test_a_preset_serves_another_mesh(set_flags):
    set_flags("--spmd_config=gpu_multi_host", "--spmd_mesh=x=8")
    view = View(SpmdConfig.from_flags())
    assert (view.mesh, view.topology.default.bandwidth) == ((("x", 8),), 50e9)


def test_every_preset_loads_by_name():
    assert presets() == [
        *("cpu_8", "gpu_8", "gpu_multi_host", "tpu_v4", "tpu_v4_small"),
        *("tpu_v5e", "tpu_v5p", "tpu_v5p_small"),
    ]
    for name in presets():
        config = SpmdConfig.from_file(name)
        assert View(config).mesh
        assert config == SpmdConfig.from_file(ROOT / "configs" / f"{name}.toml")


def test_a_config_pickles():
    assert pickle.loads(pickle.dumps(IN_CODE)) == IN_CODE


def test_a_pickle_of_the_first_release_opens():
    stored = pickle.loads((ROOT / "tests/fixtures/config.v0.1.0.pickle").read_bytes())
    assert stored == SpmdConfig({"x": 2}, {"t": P("x")}, gather="ring", topology={"x": "ring"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mesh", "cannot read it as TOML"),
        ("meshes = 1", "unknown key 'meshes'. Did you mean 'mesh'?"),
        ('gather = "rooted"', "key gather: unknown strategy 'rooted'. Did you mean 'routed'?"),
        ("scatter = 3", "key scatter: expected a strategy"),
        ("mesh = {x = 0}", "key mesh: the size of 'x' must be a positive integer"),
        ("mesh = {x = -1, y = -1}", "at most one of size -1"),
        ('mesh = {x = 2}\npartition = {t = "y"}', "key partition: unknown mesh axis 'y'"),
        ('partition = {"(" = "x"}', "'(' is not a regular expression"),
        ('partition = {t = ["x", "x"]}', "names a mesh axis twice"),
        ("partition = {t = [0]}", "a layout names mesh axes, which 0 is not"),
        ('mesh = {x = 2}\ntopology = {y = "ring"}', "key topology: unknown mesh axis 'y'"),
        ('topology.x.kind = "star"', "unknown kind of link 'star'"),
        ("topology.x.bandwith = 1", "Did you mean 'bandwidth'?"),
        ("topology.memory_budget = nan", "memory_budget must be a positive number"),
        pytest.param("#" * 2**20 + "\n", "at most 1048576 bytes", id="too large"),
        pytest.param("a = " + "[" * 5000, "cannot read it as TOML", id="too deep"),
    ],
)
def test_a_bad_file_is_named(file, text, message):
    with pytest.raises(ValueError, match=rf"my\.toml.*{re.escape(message)}"):
        SpmdConfig.from_file(file(text))


DOTS = ".a" * 3000
EXCESSIVE = {
    "repeat": ('partition."t{77777777777777}" = "x"', "repetition number is too large"),
    "groups": (f'gather."{"(" * 3000}" = "ring"', "nested too deeply"),
    "regex": (f'partition."{"t?" * 6000}" = "x"', "at most 10000 characters"),
    "layout": (f'partition.t = "{"(" * 50_000}"', "at most 10000 characters"),
    "name": (f'gather = "{"ring" * 50_000}"', "unknown strategy"),
    "latency": ("topology.latency = 1" + "0" * 310, "latency is too large"),
    "budget": ("topology.memory_budget = 0x" + "f" * 300, "memory_budget is too large"),
    "digits": ("\nmesh.x = " + "7" * 500_000, "line 2: a number or a bare key may have at most"),
    "dotted key": (f"a{DOTS} = 1", "line 1: a dotted key may have at most 8 parts"),
    "dotted header": (f"[a{DOTS}]", "at most 8 parts"),
    "quoted parts": ("a" + """ . "#'" . '"'""" * 2000 + " = 1", "at most 8 parts"),
    "after a string": (f'x = """\n"\'\\""""""\na{DOTS} = 1', "line 3: a dotted key"),
    "tables": ("".join(f"[t{n}.a.a.a]\n" for n in range(20_000)), "at most 20000 keys"),
    "depth": ("gather = " + "{a.a.a.a.a.a = " * 200 + "1" + "}" * 200, "nested at most 8 deep"),
    "axes": ("[mesh]\n" + "".join(f"a{n} = 1\n" for n in range(33)), "at most 32 axes"),
    "devices": ("mesh = {x = 99999, y = 99999}", "at most 1048576 devices"),
}


@pytest.mark.parametrize("name", EXCESSIVE)
def test_an_excessive_file_is_refused_briefly_and_cheaply(file, name):
    text, message = EXCESSIVE[name]
    path = file(text)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"my\.toml.*{re.escape(message)}") as caught:
            SpmdConfig.from_file(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    assert len(str(caught.value)) < 1000


def test_many_rules_and_dots_in_strings_and_comments_are_within_the_limits(file):
    rules = "".join(f"'layer{n}{'.a' * 9}' = ['x']  # {'.b' * 9}\n" for n in range(3000))
    assert len(View(SpmdConfig.from_file(file(f"[partition]\n{rules}"))).partition) == 3000


def test_a_file_in_another_encoding(file):
    with pytest.raises(ValueError, match=r"my\.toml.*UTF-8"):
        SpmdConfig.from_file(file(TOML, "utf-16"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--spmd_mesh=2x4", "expected pairs such as data=2,model=4"),
        ("--spmd_gather=fast", "unknown strategy 'fast'"),
        ("--spmd_partition=table", "expected pairs"),
        ("--spmd_partition=table=x,ids=x", "several rules in one"),
        ("--spmd_gather=a.py:1=ring,a.py:2=xla", "several rules in one"),
        ("--spmd_mesh=none=8", "no axis can be named 'none'"),
        ("--spmd_config=~no-such-user/my.toml", "no such file"),
        ("--spmd_config=tpu_v5", "Did you mean 'tpu_v5p'?"),
        ("--spmd_cpu_devices=0", "from 1 to 1024"),
        ("--spmd_partition=t{77777777777777}=x", "repetition number is too large"),
        ("--spmd_mesh=x=999999999", "at most 1048576 devices"),
        pytest.param(f"--spmd_scatter={'(' * 3000}=ring", "nested too deeply", id="groups"),
        pytest.param(f"--spmd_config={'long' * 2000}", "no such file", id="long name"),
    ],
)
def test_a_bad_flag_is_named(set_flags, flag, message):
    set_flags(flag)
    with pytest.raises(ValueError, match=f"{flag.split('=')[0]}.*{re.escape(message)}"):
        SpmdConfig.from_flags()


@pytest.mark.parametrize("flag", ["--spmd_num_processes", "--spmd_process_id"])
def test_a_number_of_processes_out_of_range_is_named(set_flags, monkeypatch, flag):
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: pytest.fail("it tried to join"))
    valid = ("--spmd_coordinator=127.0.0.1:1", "--spmd_num_processes=2", "--spmd_process_id=0")
    set_flags(*valid, f"{flag}={10**30}")
    with pytest.raises(ValueError, match=f"{flag}: expected"):
        start(None)
