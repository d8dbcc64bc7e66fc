"""A text classifier on made-up sentences that knows nothing of tracer. Compare:

python examples/plain_jax.py
tracer run examples/plain_jax.py
"""

import argparse
import time
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

WORDS, WIDTH, TOPICS = 2**18, 64, 4

Params = dict[str, jax.Array]


def loss(params: Params, words: jax.Array, topics: jax.Array) -> jax.Array:
    meaning = params["table"][words].mean(axis=1)
    scores = jnp.exp(meaning @ params["head"])
    chances = scores / scores.sum(axis=1, keepdims=True)
    return -jnp.log(jnp.take_along_axis(chances, topics[:, None], axis=1)).mean()


@jax.jit(donate_argnums=0)
def train_step(params: Params, words: jax.Array, topics: jax.Array) -> tuple[Params, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(params, words, topics)
    return jax.tree.map(lambda x, gradient: x - 2 * gradient, params, gradients), value


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    random, times = np.random.default_rng(0), []
    head = jax.random.normal(jax.random.key(0), (WIDTH, TOPICS))
    params = {"table": jnp.zeros((WORDS, WIDTH), float), "head": head}
    for _ in range(max(1, parser.parse_args().steps)):
        topics = random.integers(TOPICS, size=256)
        words = (random.zipf(1.2, (256, 16)) * TOPICS + topics[:, None]) % WORDS
        start = time.perf_counter()
        params, value = jax.block_until_ready(train_step(params, words, topics))
        times.append(time.perf_counter() - start)
    print(f"loss {value:.4f}, {1e3 * median(times):.1f} ms a step")


if __name__ == "__main__":
    main()
