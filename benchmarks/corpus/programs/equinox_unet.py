"""One Adam step of a small denoising U-Net in Equinox, on eight images of 28 by 28."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.case import Case
from benchmarks.corpus.training import training_case

TIME_FEATURES, GROUPS = 32, 4


class ResidualBlock(eqx.Module):
    first_norm: eqx.nn.GroupNorm
    first_conv: eqx.nn.Conv2d
    time_shift: eqx.nn.Linear
    second_norm: eqx.nn.GroupNorm
    second_conv: eqx.nn.Conv2d
    shortcut: eqx.nn.Conv2d

    def __init__(self, inputs: int, outputs: int, key: Array) -> None:
        keys = jax.random.split(key, 4)
        self.first_norm = eqx.nn.GroupNorm(GROUPS, inputs)
        self.first_conv = eqx.nn.Conv2d(inputs, outputs, 3, padding=1, key=keys[0])
        self.time_shift = eqx.nn.Linear(TIME_FEATURES, outputs, key=keys[1])
        self.second_norm = eqx.nn.GroupNorm(GROUPS, outputs)
        self.second_conv = eqx.nn.Conv2d(outputs, outputs, 3, padding=1, key=keys[2])
        self.shortcut = eqx.nn.Conv2d(inputs, outputs, 1, key=keys[3])

    def __call__(self, image: Array, time: Array) -> Array:
        hidden = self.first_conv(jax.nn.silu(self.first_norm(image)))
        hidden += self.time_shift(time)[:, None, None]
        hidden = self.second_conv(jax.nn.silu(self.second_norm(hidden)))
        return hidden + self.shortcut(image)


class UNet(eqx.Module):
    stem: eqx.nn.Conv2d
    encoder: ResidualBlock
    downsample: eqx.nn.Conv2d
    middle: ResidualBlock
    upsample: eqx.nn.ConvTranspose2d
    decoder: ResidualBlock
    head: eqx.nn.Conv2d

    def __init__(self, key: Array) -> None:
        keys = jax.random.split(key, 7)
        self.stem = eqx.nn.Conv2d(1, 32, 3, padding=1, key=keys[0])
        self.encoder = ResidualBlock(32, 32, keys[1])
        self.downsample = eqx.nn.Conv2d(32, 64, 3, stride=2, padding=1, key=keys[2])
        self.middle = ResidualBlock(64, 64, keys[3])
        self.upsample = eqx.nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1, key=keys[4])
        self.decoder = ResidualBlock(64, 32, keys[5])
        self.head = eqx.nn.Conv2d(32, 1, 1, key=keys[6])

    def __call__(self, image: Array, time: Array) -> Array:
        frequencies = jnp.exp(jnp.linspace(0, 5, TIME_FEATURES))
        features = jnp.sin(time * frequencies)
        fine = self.encoder(self.stem(image), features)
        coarse = self.middle(self.downsample(fine), features)
        joined = jnp.concatenate([fine, self.upsample(coarse)])
        return self.head(self.decoder(joined, features))


def build() -> Case:
    key = jax.random.PRNGKey(0)
    params, structure = eqx.partition(UNet(key), eqx.is_array)

    def loss(params: UNet, images: Array, key: Array) -> Array:
        time_key, noise_key = jax.random.split(key)
        times = jax.random.uniform(time_key, (len(images),), minval=0.01)
        noise = jax.random.normal(noise_key, images.shape)
        signal_scale = jnp.exp(-times / 2)[:, None, None, None]
        noise_scale = jnp.sqrt(1 - jnp.exp(-times))[:, None, None, None]
        noisy = images * signal_scale + noise * noise_scale
        predicted = jax.vmap(eqx.combine(params, structure))(noisy, times)
        return jnp.mean((predicted - noise) ** 2)

    images = jax.random.normal(key, (8, 1, 28, 28))
    return training_case(loss, optax.adam(3e-4), params, images, key)
