"""The plugin that gives marked tests eight devices, and the others one."""

import re

import pytest

from tests.support import run_python

TESTS = """
import os

import jax
import pytest

eight = pytest.mark.eight_devices


def test_before():
    assert jax.device_count() == 1


@eight
def test_crash():
    os._exit(1)


@eight
@pytest.mark.parametrize("count", [8, 7])
def test_count(count):
    assert jax.device_count() == count


@eight
def test_deselected():
    assert False
"""


@pytest.mark.slow
def test_results_failures_and_crashes_come_back(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["tests.eight_devices"]')
    (tmp_path / "test_first.py").write_text(TESTS)
    (tmp_path / "test_second.py").write_text("def test_after(tmp_path): assert tmp_path.is_dir()")
    options = ("-m", "pytest", "-v", "-k", "not deselected")
    done = run_python(*options, cwd=tmp_path, JAX_NUM_CPU_DEVICES="1")
    assert dict(re.findall(r"::test_(\S+) (PASSED|FAILED|ERROR)", done.stdout)) == {
        "before": "PASSED",
        "crash": "FAILED",
        "count[8]": "PASSED",
        "count[7]": "FAILED",
        "after": "PASSED",
    }
    assert "assert 8 == 7" in done.stdout
    assert done.returncode == 1
