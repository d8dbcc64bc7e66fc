"""Any part of an array of random bits, with no loop. They are those of `jax.random.bits`.

The cipher is Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as
1, 2, 3", 2011). With `jax_threefry_partitionable`, each element enciphers its own flat index.
"""

import numpy as np
from jax import Array, lax

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_ROUNDS, _ROUNDS_PER_KEY = 20, 4


def random_bits(key: Array, places: Array, width: int) -> Array:
    """The elements at the flat indices `places`, which are uint32. `key` is the key's data."""
    high, low = _enciphered(key, places)
    if width == 64:
        return high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64)
    return (high ^ low).astype(f"uint{width}")


def _enciphered(key: Array, counts: Array) -> tuple[Array, Array]:
    keys = [lax.index_in_dim(key, at, keepdims=False) for at in range(2)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    left, right = keys[0], lax.add(counts, keys[1])
    for done in range(1, _ROUNDS + 1):
        left = lax.add(left, right)
        right = lax.bitwise_xor(left, _rotated(right, _ROTATIONS[(done - 1) % len(_ROTATIONS)]))
        turn, since = divmod(done, _ROUNDS_PER_KEY)
        if not since:
            left = lax.add(left, keys[turn % 3])
            right = lax.add(right, lax.add(keys[(turn + 1) % 3], np.uint32(turn)))
    return left, right


def _rotated(x: Array, by: int) -> Array:
    low, high = lax.shift_left(x, np.uint32(by)), lax.shift_right_logical(x, np.uint32(32 - by))
    return lax.bitwise_or(low, high)
