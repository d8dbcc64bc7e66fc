"""Convolutions whose groups are wide enough for XLA's own channels-last kernel."""

import jax
import jax.numpy as jnp

from lowering.cpu.canonical import Convolution


def each_group(conv: Convolution) -> jax.Array:
    images, kernels = jnp.unstack(conv.image, axis=-2), jnp.unstack(conv.kernel, axis=-2)
    return jnp.stack([conv.convolve(*pair) for pair in zip(images, kernels, strict=True)], -2)


def all_groups(conv: Convolution) -> jax.Array:
    image = conv.image.reshape(*conv.image.shape[:-2], conv.groups * conv.inputs)
    kernel = conv.kernel.reshape(*conv.kernel.shape[:-2], conv.groups * conv.outputs)
    return conv.convolve(image, kernel, conv.groups)
