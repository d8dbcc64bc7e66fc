"""Scripts that go from one device to a mesh, and to two processes, by flags alone."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import hashlib

import jax
import numpy as np
from absl import app

import tracer


@tracer.compile
def total(table, ids):
    return table[ids].sum()


def main(_):
    args = jax.numpy.arange(2**18).reshape(-1, 32) % 7, np.arange(4096) * 7919 % 8192
    plan = hashlib.sha256(total.lower(*args).as_text().encode()).hexdigest()
    strategies = [each.strategy for each in tracer.explain(total, *args).sites]
    result = total(*args)
    print(f"result: {result} {result.sharding.num_devices} {strategies} {plan}")


app.run(main)
"""
SPLIT = ("--spmd_mesh=x=8", "--spmd_partition=table=x", "--spmd_partition=ids=x")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda *flags: run_python(tmp_path / "train.py", *flags)


def result(done):
    assert done.returncode == 0, done.stderr
    return re.search(r"result: (.*)", done.stdout)[1].split()


def test_from_one_device_to_a_mesh_and_to_two_processes(script):
    value, *rest = result(script())
    assert rest[:2] == ["1", "[]"]

    done = script("--spmd_cpu_devices=8", *SPLIT, "--spmd_partition=tabel=x")
    assert result(done)[:3] == [value, "8", "['routed']"]
    assert "--spmd_partition: the rule 'tabel' matches no argument" in done.stderr
    assert "'table' matches no" not in done.stderr

    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"--spmd_coordinator=127.0.0.1:{server.getsockname()[1]}"
    shared = ("--spmd_cpu_devices=4", *SPLIT, coordinator, "--spmd_num_processes=2")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda n: result(script(*shared, f"--spmd_process_id={n}")), (0, 1)
        )
    assert first == second
    assert first[:3] == [value, "8", "['routed']"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spmd_gather=rooted", "--spmd_gather: unknown strategy 'rooted'"),
        ("--spmd_mesh=x=3", "--spmd_mesh: the mesh x=3 has 3 devices, which does not fit the 1"),
        ("--spmd_process_id=0", "also need --spmd_coordinator and --spmd_num_processes"),
        (
            "--spmd_coordinator=127.0.0.1:1 --spmd_num_processes=2 --spmd_process_id=2",
            "--spmd_process_id: 2 is not among --spmd_num_processes=2",
        ),
    ],
)
def test_bad_flags_stop_the_script(script, flags, message):
    done = script(*flags.split())
    assert done.returncode
    assert done.stderr.count(message) == 1


def test_a_flag_changes_the_recommenders_traffic_and_not_its_loss():
    def run(*flags):
        done = run_python(
            "examples/recommender.py", "--steps=41", *flags, JAX_DISABLE_MOST_OPTIMIZATIONS="0"
        )
        assert done.returncode == 0, done.stderr
        patterns = r"gather at \S+ (\w+)", r"receives (.*) a call", r"loss (\S+)"
        gathers, (traffic,), losses = (re.findall(each, done.stdout) for each in patterns)
        return set(gathers), traffic, [float(each) for each in losses]

    auto, ring = run(), run("--spmd_gather=ring")
    assert (auto[0], ring[0]) == ({"routed"}, {"ring"})
    assert auto[1] != ring[1]
    assert auto[2] == pytest.approx(ring[2], abs=2e-4)
    assert auto[2][-1] < auto[2][0] / 2


def test_the_traffic_benchmark_runs():
    done = run_python("-m", "benchmarks.traffic", "--only=slice update|moe dispatch")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" met ") == 2
