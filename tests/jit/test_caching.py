"""Warm starts: later processes compile nothing, whatever became of the cache meanwhile."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import tracer
from tests.support import run_python
from tracer.ir import compat
from tracer.jit.prefetching import Prefetcher

pytestmark = pytest.mark.slow

SCRIPT = """
import collections, json, sys
import jax, numpy as np, tracer

tracer.enable_cache(sys.argv[1])
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
a = np.arange(2.0**16, dtype=np.float32).reshape(256, 256) % 3
total = tracer.compile(lambda a, v: (a @ a @ v).sum())(a, a[0])
tracer.compile(lambda a: a + 1, autotune=True)(a)
print(json.dumps([events["cache_hits"], events["cache_misses"], float(total)]))
"""

# Sets of graph values are ordered by address, which these allocations shift.
HASHES = """
import hashlib, os, pytest, tracer
from tests.fuzz import test_random_programs as programs

padding = [object() for _ in range(int(os.environ["PYTHONHASHSEED"]) * 1001)]
programs.fire_wherever_legal(pytest.MonkeyPatch())
for family in programs.FAMILIES:
    for seed in range(3 * programs.EFFORT):
        program = programs.Program(family, seed)
        donated = range(len(program.args)) if family is programs.training.optimisers else ()
        text = tracer.compile(program, donate_argnums=donated).lower(*program.args).as_text()
        print(family.__name__, seed, hashlib.sha256(text.encode()).hexdigest())
"""


def output(*args, **env):
    done = run_python("-W", "error::UserWarning:jax._src.compiler", "-c", *args, **env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_shared_cache_hits_and_mends_itself(tmp_path):
    def start(_=None):
        return json.loads(output(SCRIPT, tmp_path))

    with ThreadPoolExecutor(2) as pool:
        (*_, total), (*_, same) = pool.map(start, range(2))
    assert total == same
    assert len(list(tmp_path.glob("tuning/*.json"))) == 1
    first, second = tmp_path.glob("executables/jit__lambda*")
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(second.read_bytes().replace(b"\1", b"\0", 1))
    assert start()[1:] == [2, total]
    hits, *rest = start()
    assert (hits >= 2, *rest) == (True, 0, total)


def test_a_wrong_guess_is_not_used(tmp_path):
    assert json.loads(output(SCRIPT, tmp_path))[2] > 0
    assert json.loads(output(SCRIPT.replace("(a @ a @ v)", "(-a @ a @ v)"), tmp_path))[2] < 0


def test_a_guess_for_another_device_is_not_used(monkeypatch):
    monkeypatch.setattr(compat, "load_cached", lambda *_: "guessed")
    entries = {}
    prefetcher = Prefetcher(SimpleNamespace(get=entries.get, put=entries.__setitem__))

    def read(device):
        prefetcher.expect("step", ())
        devices = [SimpleNamespace(id=device, platform="cpu")]
        return prefetcher.read("jit_step-key", b"", devices, lambda: "loaded")

    assert [read(each) for each in (0, 0, 1)] == ["loaded", "guessed", "loaded"]


def test_every_process_emits_the_same_stablehlo():
    first, second = (output(HASHES, PYTHONHASHSEED=each).splitlines() for each in "12")
    assert first
    assert first == second


def test_a_directory_that_cannot_be_used(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot keep a cache in .*file"):
        tracer.enable_cache(tmp_path / "file")
