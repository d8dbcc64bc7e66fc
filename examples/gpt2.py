"""distilgpt2 in plain JAX: generates text under jax.jit and under tracer, then fine-tunes.

python examples/gpt2.py                         downloads 350 MB from Hugging Face the first time
python examples/gpt2.py --prompt="Once upon a time" --tokens=40
python examples/gpt2.py --model=FOLDER          config.json, model.safetensors and tokenizer.json

The model is written as one would write it: all the logits, then the last position, then a sort.
"""

import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tracer

STORY = (
    "The lighthouse stood on a rock two miles from the harbour, and the keeper rowed out to it "
    "every Monday with bread, oil and a bundle of newspapers. In winter the sea was often too wild "
    "for him to land, so he waited in the boat until the tide turned. He kept a notebook in which "
    "he wrote down each ship that passed, the direction of the wind, and the hour at which he lit "
    "the lamp. After thirty years the notebooks filled a whole shelf. One evening in March, while "
    "he was cleaning the great lens, he saw a small green light on the water where no ship should "
    "have been, and so he"
)
MODEL = flags.DEFINE_string("model", "distilbert/distilgpt2", "A GPT-2's name, or its folder.")
PROMPT = flags.DEFINE_string("prompt", STORY, "The text to go on from, and to fine-tune on.")
WINDOW = flags.DEFINE_integer("window", 128, "How many tokens the model sees.", lower_bound=2)
TOKENS = flags.DEFINE_integer("tokens", 24, "How many tokens to generate.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 5, "Steps of fine-tuning.", lower_bound=0)

PADDING = -1
Weights = dict[str, Array]


def logits(weights: Weights, tokens: Array, config: dict[str, Any]) -> Array:
    def dense(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        spread = jnp.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        x = (x - x.mean(-1, keepdims=True)) / spread
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(name: str, x: Array) -> Array:
        parts = jnp.split(dense(f"{name}.c_attn", x), 3, axis=-1)
        queries, keys, values = (each.reshape(len(x), config["n_head"], -1) for each in parts)
        scores = jnp.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(keys.shape[-1])
        shares = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool) & is_text, scores, -1e9))
        return dense(f"{name}.c_proj", jnp.einsum("hqk,khd->qhd", shares, values).reshape(x.shape))

    is_text = tokens != PADDING
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][jnp.cumsum(is_text) - 1]
    for block in (f"h.{depth}" for depth in range(config["n_layer"])):
        x += attend(f"{block}.attn", norm(f"{block}.ln_1", x))
        widened = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(widened))
    return norm("ln_f", x) @ weights["wte.weight"].T


def next_token(weights: Weights, tokens: Array, key: Array, config: dict[str, Any]) -> Array:
    last = logits(weights, tokens, config)[-1]
    best = jnp.argsort(last, descending=True)[:10]
    return best[jax.random.categorical(key, last[best])]


def window(tokens: Sequence[int]) -> np.ndarray:
    """Always of one length, so that the model compiles once."""
    return np.array([*[PADDING] * WINDOW.value, *tokens][-WINDOW.value :], np.int32)


def generate(
    samplers: dict[str, Callable[..., Array]], weights: Weights, prompt: list[int]
) -> tuple[dict[str, list[int]], dict[str, float]]:
    """Each sampler's tokens, and its seconds for one. They take turns, so drift hits both."""
    texts = {name: list(prompt) for name in samplers}
    times: dict[str, list[float]] = {name: [] for name in samplers}
    for sample in samplers.values():
        int(sample(weights, window(prompt), jax.random.key(0)))  # compiles
    for key in jax.random.split(jax.random.key(0), TOKENS.value):
        for name, sample in samplers.items():
            start = time.perf_counter()
            texts[name].append(int(sample(weights, window(texts[name]), key)))
            times[name].append(time.perf_counter() - start)
    new = {name: each[len(prompt) :] for name, each in texts.items()}
    return new, {name: median(each) for name, each in times.items()}


def fine_tune(weights: Weights, tokens: np.ndarray, config: dict[str, Any]) -> None:
    optimiser = optax.adam(5e-5)

    def loss(weights: Weights, tokens: Array) -> Array:
        predicted = logits(weights, tokens[:-1], config)
        losses = optax.softmax_cross_entropy_with_integer_labels(predicted, tokens[1:])
        return losses.mean(where=tokens[:-1] != PADDING)

    @tracer.compile(donate_argnums=(0, 1))
    def step(weights: Weights, state: Any, tokens: Array) -> tuple[Weights, Any, Array]:
        value, gradients = tracer.value_and_grad(loss)(weights, tokens)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    state = optimiser.init(weights)
    for count in range(STEPS.value):
        weights, state, value = step(weights, state, tokens)
        print(f"step {count}  loss {value:.3f}")


def load(model: str) -> tuple[dict[str, Any], Weights, Tokenizer]:
    def fetch(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    config = json.loads(Path(fetch("config.json")).read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"it is of the type {config.get('model_type')}, not gpt2")
    weights = {
        name.removeprefix("transformer."): jnp.asarray(each, np.float32)
        for name, each in load_file(fetch("model.safetensors")).items()
        if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight"))  # masks, and a copy
    }
    return config, weights, Tokenizer.from_file(fetch("tokenizer.json"))


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give text as --prompt.")
    logging.getLogger().setLevel(logging.WARNING)  # absl would show each request and absent backend
    try:
        config, weights, tokenizer = load(MODEL.value)
    except Exception as error:
        sys.exit(f"Cannot load {MODEL.value}: {error}")
    prompt = tokenizer.encode(PROMPT.value).ids
    if len(prompt) < 2 or WINDOW.value > config["n_positions"]:
        sys.exit(f"--prompt needs two tokens, and --window can be {config['n_positions']} at most.")

    sample = partial(next_token, config=config)
    samplers = {"jax.jit": jax.jit(sample), "tracer": tracer.compile(sample)}
    print(tracer.explain(samplers["tracer"], weights, window(prompt), jax.random.key(0)))
    tokens, seconds = generate(samplers, weights, prompt)
    print(f"\nAfter a prompt of {min(len(prompt), WINDOW.value)} tokens:")
    for name, each in tokens.items():
        print(f"{name:8} {1 / seconds[name]:5.1f} tokens/s  {tokenizer.decode(each)!r}")
    if tokens["tracer"] != tokens["jax.jit"]:
        print("THE TOKENS DIFFER.")
        return 1
    print(f"The same tokens, {seconds['jax.jit'] / seconds['tracer']:.2f} times as fast.\n")
    fine_tune(weights, window(prompt), config)
    return 0


if __name__ == "__main__":
    app.run(main)
