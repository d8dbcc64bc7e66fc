"""Meshes over several hosts, and the links between their devices."""

from dataclasses import dataclass

import numpy as np
import pytest
from jax.sharding import AxisType

from sharding import meshes
from sharding.config.startup import _joining_arguments
from sharding.topology import Link


@dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform = device_kind = "gpu"


def hosts_in_mesh(sizes, hosts, monkeypatch):
    monkeypatch.setattr(meshes, "Mesh", lambda grid, *_: grid)
    count = np.prod(sizes)
    devices = [Gpu(number, number % hosts) for number in range(count)]
    grid = meshes.new_mesh(sizes, "abc"[: len(sizes)], [AxisType.Auto] * len(sizes), devices)
    assert grid.shape == sizes
    assert set(grid.flat) == set(devices)
    return np.vectorize(lambda device: device.slice_index)(grid)


@pytest.mark.parametrize(
    ("sizes", "hosts"), [((2, 8), 2), ((8, 4), 4), ((1, 6, 4), 3), ((2, 4, 4), 4)]
)
def test_the_last_axis_stays_within_a_host(sizes, hosts, monkeypatch):
    found = hosts_in_mesh(sizes, hosts, monkeypatch)
    assert (found == found[..., :1]).all()


def test_one_axis_takes_each_host_in_turn(monkeypatch):
    assert hosts_in_mesh((6,), 2, monkeypatch).tolist() == [0, 0, 0, 1, 1, 1]


def test_hosts_that_do_not_divide_the_mesh_are_named(monkeypatch):
    with pytest.raises(ValueError, match="8 devices does not divide among 3 hosts"):
        hosts_in_mesh((2, 4), 3, monkeypatch)


def test_without_wraparound_links_the_way_is_longer():
    steps = {kind: Link(kind).steps(16) for kind in ("ring", "line", "torus", "grid")}
    assert steps == {"ring": 8, "line": 15, "torus": 4, "grid": 6}


def test_a_process_may_take_several_gpus():
    hosts = {"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 0}
    assert _joining_arguments(hosts | {"local_devices": "2, 3"})["local_device_ids"] == [2, 3]
    with pytest.raises(ValueError, match="expected numbers such as"):
        _joining_arguments(hosts | {"local_devices": "0-3"})
