"""The cache's size limit, and where the cache may lie."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import tracer
from tests.support import succeed
from tracer.jit import caching, eviction


def entry(root, number, folder="tuning"):
    return root / folder / f"{number:064x}.json"


def kept(root):
    return sorted(int(each.stem, 16) for each in root.glob("*/*.json"))


@pytest.fixture
def limit_of_jax():
    setting = "jax_compilation_cache_max_size"
    before = jax.config.values[setting]
    yield lambda size: jax.config.update(setting, size)
    jax.config.update(setting, before)


def test_the_entries_used_longest_ago_go_first(tmp_path, limit_of_jax):
    limit_of_jax(300)
    for number, folder in enumerate(["tuning", "executables", "tuning"]):
        caching.write_entry(entry(tmp_path, number, folder), bytes(100))
    caching.read_entry(entry(tmp_path, 0))
    caching.write_entry(entry(tmp_path, 3), bytes(100))
    assert kept(tmp_path) == [0, 2, 3]
    caching.write_entry(entry(tmp_path, 4, "executables"), bytes(150))
    assert kept(tmp_path) == [3, 4]
    assert not caching.write_entry(entry(tmp_path, 5), bytes(301))
    assert kept(tmp_path) == [3, 4]


def test_the_argument_beats_jaxs_setting_which_beats_the_default(
    tmp_path, limit_of_jax, monkeypatch
):
    def fits(size):
        return caching.write_entry(entry(tmp_path, 0), bytes(size))

    monkeypatch.setattr(caching, "DEFAULT_MAX_SIZE", 10)
    assert (fits(10), fits(11)) == (True, False)
    limit_of_jax(20)
    assert (fits(20), fits(21)) == (True, False)
    monkeypatch.setattr(caching, "_max_size", -1)
    assert fits(21)


def test_only_our_own_files_are_removed(tmp_path, limit_of_jax):
    limit_of_jax(100)
    for name in (".tracer-abandoned", ".tracer-in-use"):
        (tmp_path / "tuning" / name).mkdir(parents=True)
    (tmp_path / "tuning/notes.txt").write_bytes(bytes(500))
    for name in ("notes.txt", ".tracer-abandoned"):
        os.utime(tmp_path / "tuning" / name, (0, 0))
    caching.write_entry(path := entry(tmp_path, 0), bytes(100))
    assert set(os.listdir(path.parent)) == {".tracer-in-use", "notes.txt", path.name}


def test_a_large_cache_is_not_listed_at_every_write(tmp_path, limit_of_jax, monkeypatch):
    monkeypatch.setattr(eviction, "_QUICK_TO_LIST", 1)
    limit_of_jax(1000)
    caching.write_entry(entry(tmp_path, 0), bytes(1000))
    caching.write_entry(entry(tmp_path, 1), bytes(10))
    assert kept(tmp_path) == [0, 1]
    caching.write_entry(entry(tmp_path, 2), bytes(1))
    assert kept(tmp_path) == [1, 2]


@pytest.mark.slow
def test_processes_that_compile_at_once_stay_within_the_limit(tmp_path):
    script = """
import sys, numpy as np, tracer
tracer.enable_cache(sys.argv[1], max_size=12_000)
for size in range(1, 16):
    assert tracer.compile(lambda x: (x + 1).sum())(np.ones(size)) == 2 * size
"""
    command = ("-W", "error::UserWarning", "-c", script, tmp_path)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: succeed(*command), range(2)))
    assert 0 < len(list(tmp_path.glob("executables/jit_*"))) < 15
    assert sum(each.stat().st_size for each in tmp_path.glob("*/*")) <= 12_000


@pytest.mark.parametrize("url", ["memory://bucket/cache", Path("memory://bucket/cache")])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        tracer.enable_cache(url)
    monkeypatch.setenv("TRACER_CACHE_DIR", str(url))
    with pytest.raises(ValueError, match="is a URL"):
        tracer.enable_cache()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("size", [-2, 1.5, "1GB", True])
def test_a_size_that_is_no_size(size, tmp_path):
    with pytest.raises(ValueError, match="max_size is a whole number of bytes"):
        tracer.enable_cache(tmp_path, max_size=size)


def test_the_usual_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    for name in ("XDG_CACHE_HOME", "TRACER_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert caching.cache_directory() == Path("/home/me/.cache/tracer")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert caching.cache_directory() == Path("/caches/tracer")
    monkeypatch.setenv("TRACER_CACHE_DIR", "~/own")
    assert caching.cache_directory() == Path("/home/me/own")
