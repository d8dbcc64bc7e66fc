"""`keep_memory`, in processes of its own, since it lasts."""

import platform

import pytest

import tracer
from tests.support import succeed

SCRIPT = """
import resource, sys, jax, jax.numpy as jnp, tracer
if "call" in sys.argv:
    assert tracer.keep_memory()
faults = []
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    jnp.ones(2**24).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(sorted(faults)[5])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")
def test_later_calls_fault_no_pages_in(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    run = ("-m", "tracer", "run")
    usual = int(succeed(*run, "--nokeep_memory", script))
    assert usual >= 16
    assert int(succeed(*run, script)) < usual / 4
    assert int(succeed(script, "call")) < usual / 4


GAPS = """
import ctypes, time, tracer
assert tracer.keep_memory(2**24)
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
before = resident()
blocks = [libc.malloc(2**24) for _ in range(16)]
for block in blocks[::2]:
    ctypes.memset(block, 1, 2**24)
assert resident() > before + 2**26
for block in blocks[::2]:
    libc.free(ctypes.c_void_p(block))
for _ in range(300):
    if resident() < before + 2**25:
        print("trimmed")
        break
    time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")
def test_gaps_between_live_blocks_count_towards_the_bound():
    assert succeed("-c", GAPS).strip() == "trimmed"


@pytest.mark.parametrize("bound", [-1, 2**31, 1e9])
def test_a_bound_that_glibc_cannot_take(bound):
    with pytest.raises(ValueError, match="most_bytes is a whole number from 0 to"):
        tracer.keep_memory(bound)
