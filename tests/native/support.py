"""Runs a whole function as one kernel: under XLA, or by itself between guard pages."""

import ctypes
import mmap

import jax
import numpy as np

from lowering.native import Draft, machine_code
from lowering.native.kernel import TASK, write_kernel
from lowering.native.reading import read
from tracer.compiler.native.primitive import native_p
from tracer.ir import compat

_LIBC = ctypes.CDLL(None)
_CANARY = 0xA5


def stablehlo(fn, *args):
    return compat.self_contained_module(jax.jit(fn, keep_unused=True).trace(*args))


def natively(fn, *args):
    """A function like `fn` for arguments like `args`, with no rewrite and no choice of regions."""
    jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    draft = Draft.of(stablehlo(fn, *args), compat.CANCELS_EXPONENTIALS)

    @jax.jit
    def run(*args):
        leaves = native_p.bind(*jax.tree.leaves(args), jaxpr=jaxpr, draft=draft)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return run


class Guarded:
    """Bytes that touch a forbidden page on one side, and have canaries on the other."""

    def __init__(self, size, at_end):
        page = mmap.PAGESIZE
        room = -(-size // page) * page
        self._whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        self._inside = self._whole[page : page + room]
        self._inside[:] = _CANARY
        self._start = room - size if at_end else 0
        self.bytes = self._inside[self._start : self._start + size]
        self.address = self._whole.ctypes.data + page + self._start
        for offset in (0, page + room):
            assert _LIBC.mprotect(ctypes.c_void_p(self._whole.ctypes.data + offset), page, 0) == 0

    def assert_canaries_live(self):
        assert (self._inside[: self._start] == _CANARY).all()
        assert (self._inside[self._start + len(self.bytes) :] == _CANARY).all()


def between_guards(fn, *args, vector_bytes=None):
    """The results of `fn` as a kernel whose every buffer is guarded. A stray access is fatal."""
    vector_bytes = vector_bytes or machine_code.host().vector_bytes
    source = write_kernel(read(stablehlo(fn, *args)), vector_bytes, True)
    types, tree = jax.tree.flatten(jax.eval_shape(fn, *args))
    return jax.tree.unflatten(tree, call_between_guards(source, args, types))


def call_between_guards(source, args, types):
    object_file = machine_code.compile_text(source.text, machine_code.host())
    library = machine_code.load(object_file, [TASK])
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(library[TASK])
    interface, arrays = source.interface, [np.asarray(leaf) for leaf in jax.tree.leaves(args)]
    types = list(types)
    for number in interface.summed:
        types[number] = types[number].update(shape=(interface.tiles, *types[number].shape))
    for at_end in (False, True):
        inputs = [Guarded(array.nbytes, at_end) for array in arrays]
        outputs = [Guarded(kind.size * kind.dtype.itemsize, at_end) for kind in types]
        for result, argument in interface.aliases:
            inputs[argument] = outputs[result]
        for buffer, array in zip(inputs, arrays, strict=True):
            buffer.bytes[:] = np.frombuffer(array.tobytes(), np.uint8)
        sizes = [4] * interface.may_bail + source.guarded_sizes + [interface.scratch_size]
        buffers = [*inputs, *outputs, *(Guarded(size, at_end) for size in sizes)]
        table = (ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers))
        for number in range(interface.tasks):
            task(table, buffers[-1].address, number)
        for buffer in buffers:
            buffer.assert_canaries_live()
        for buffer, array in zip(inputs, arrays, strict=True):
            assert buffer in outputs or buffer.bytes.tobytes() == array.tobytes()
    results = [
        np.frombuffer(buffer.bytes.tobytes(), kind.dtype).reshape(kind.shape)
        for buffer, kind in zip(outputs, types, strict=True)
    ]
    return [x.sum(0) if number in interface.summed else x for number, x in enumerate(results)]


def assert_close(actual, expected, ulps=0, of_largest=True):
    """Integers are identical. Floats are within `ulps` of the largest, or of their own size."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        error = ulps * np.finfo(theirs.dtype).eps
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if of_largest else 0
        np.testing.assert_allclose(ours, theirs, rtol=error, atol=error * largest)


def assert_like_xla(fn, *args, ulps=0):
    """Under XLA, and between guards with the vectors of a narrower machine."""
    expected = jax.jit(fn)(*args)
    assert_close(natively(fn, *args)(*args), expected, ulps)
    assert_close(between_guards(fn, *args, vector_bytes=32), expected, ulps)
