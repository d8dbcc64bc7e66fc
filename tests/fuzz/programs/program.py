"""A random program, with its inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Program:
    """Drawn while it is traced: each trace makes the same choices, and asks for the same inputs."""

    def __init__(self, family, seed, in_x64=False):
        self.in_x64 = in_x64  # it turns x64 on for itself, and widens its float32 inputs
        self.tolerance = None  # a family may set it, in place of its usual one
        self.has_narrow_floats = self.needs_whole_numbers = False
        self.family, self.seed, self.args, self._given = family, seed, [], None
        self._values = np.random.default_rng([seed, 1])
        self.is_spoilt = seed % 7 == 6  # some inputs hold a NaN or an infinity
        jax.eval_shape(self._draw)

    def __call__(self, *args):
        self._given = iter(args)
        return self._draw()

    def _draw(self):
        self.random, self.also = np.random.default_rng(self.seed), []
        with jax.enable_x64(self.in_x64):
            return self.family(self), self.also

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def length(self):
        return 0 if self.chance(0.01) else self.pick(1, 2, 3, 5, 5, 8, 8, 13)

    def array(self, shape, dtype=np.float32, among=(-2, -1, 0, 1, 2)):
        x = self._input(shape, dtype, among)
        if self.in_x64 and x.dtype == np.float32:
            # With digits that float32 would lose, unless rounding them could tip a remainder.
            return x.astype(np.float64) * (1 if self.needs_whole_numbers else 1 + 2**-28)
        self.has_narrow_floats |= jnp.issubdtype(x.dtype, jnp.inexact)
        return x

    def _input(self, shape, dtype, among):
        if self._given is not None:
            return next(self._given)
        values = np.array(self._values.choice(np.array(among), shape))
        with jax.enable_x64(False):  # as where it is called
            values = values.astype(jax.dtypes.canonicalize_dtype(dtype))
        may_spoil = self.is_spoilt and values.size and values.dtype == np.float32
        if may_spoil and self._values.random() < 0.5:
            spoilt = self._values.choice([np.nan, np.inf, -np.inf])
            values.flat[self._values.integers(values.size)] = spoilt
        self.args.append(values)
        return jnp.asarray(self.args[-1])

    def shape(self, *ranks):
        return tuple(self.length() for _ in range(self.pick(*ranks)))

    def leak(self, x, probability=0.1):
        """Perhaps make `x` a result too."""
        self.also += [x] * self.chance(probability)
        return x

    def axis(self, x):
        return int(self.random.integers(-x.ndim, x.ndim))

    def somewhere(self, fn, x):
        """`fn(x)`, perhaps within control flow or under vmap."""
        return self.pick(
            *[fn] * 6,
            jax.checkpoint(fn),
            lambda x: lax.map(fn, jnp.stack([x, x])),
            lambda x: jax.vmap(fn, -1)(jnp.stack([x, x], -1)),
            lambda x: lax.cond(x.size > 0, fn, lambda x: jnp.zeros_like(jax.eval_shape(fn, x)), x),
        )(x)
