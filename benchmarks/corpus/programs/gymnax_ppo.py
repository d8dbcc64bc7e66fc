"""One update of PPO on gymnax's CartPole: 128 steps of 16 carts, then 4 epochs of 4 minibatches."""

from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.case import Case, function_case

CARTS, STEPS, EPOCHS, MINIBATCHES = 16, 128, 4, 4
DISCOUNT, ADVANTAGE_DECAY = 0.99, 0.94
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.2, 0.25, 0.01
OPTIMISER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))
CARTPOLE, PHYSICS = gymnax.make("CartPole-v1")


class Transition(NamedTuple):
    observation: Array
    action: Array
    log_probability: Array
    value: Array
    reward: Array
    done: Array


class Example(NamedTuple):
    observation: Array
    action: Array
    log_probability: Array
    advantage: Array
    target: Array


class Perceptron(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.tanh(nn.Dense(64)(x))
        return nn.Dense(self.outputs)(x)


class Agent(nn.Module):
    @nn.compact
    def __call__(self, observation: Array) -> tuple[Array, Array]:
        log_policy = nn.log_softmax(Perceptron(2)(observation))
        return log_policy, Perceptron(1)(observation)[..., 0]


def of_action(log_policy: Array, action: Array) -> Array:
    return jnp.take_along_axis(log_policy, action[:, None], axis=1)[:, 0]


def roll_out(params: Any, observation: Array, carts: Any, key: Array) -> tuple[Any, Transition]:
    step_carts = jax.vmap(CARTPOLE.step, in_axes=(0, 0, 0, None))

    def act(carry: tuple[Array, Any], key: Array) -> tuple[Any, Transition]:
        observation, carts = carry
        action_key, step_key = jax.random.split(key)
        log_policy, value = Agent().apply(params, observation)
        action = jax.random.categorical(action_key, log_policy)
        step_keys = jax.random.split(step_key, CARTS)
        following, carts, reward, done, *_ = step_carts(step_keys, carts, action, PHYSICS)
        log_probability = of_action(log_policy, action)
        transition = Transition(observation, action, log_probability, value, reward, done)
        return (following, carts), transition

    return jax.lax.scan(act, (observation, carts), jax.random.split(key, STEPS))


def advantages(transitions: Transition, last_value: Array) -> Array:
    """Generalised advantage estimation."""

    def step_back(carry: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[Any, Array]:
        advantage, next_value = carry
        value, reward, done = step
        surprise = reward + DISCOUNT * next_value * (1 - done) - value
        advantage = surprise + ADVANTAGE_DECAY * (1 - done) * advantage
        return (advantage, value), advantage

    steps = (transitions.value, transitions.reward, transitions.done)
    return jax.lax.scan(step_back, (jnp.zeros(CARTS), last_value), steps, reverse=True)[1]


def loss(params: Any, batch: Example) -> Array:
    log_policy, value = Agent().apply(params, batch.observation)
    ratio = jnp.exp(of_action(log_policy, batch.action) - batch.log_probability)
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    clipped = ratio.clip(1 - CLIP, 1 + CLIP)
    policy_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
    value_loss = jnp.mean((value - batch.target) ** 2)
    negative_entropy = (jnp.exp(log_policy) * log_policy).sum(axis=-1).mean()
    return policy_loss + VALUE_WEIGHT * value_loss + ENTROPY_WEIGHT * negative_entropy


def learn(params: Any, moments: Any, examples: Example, key: Array) -> tuple[Any, Array]:
    def descend(carry: tuple[Any, Any], batch: Example) -> tuple[Any, Array]:
        params, moments = carry
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, moments = OPTIMISER.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), value

    def epoch(carry: tuple[Any, Any], key: Array) -> tuple[Any, Array]:
        order = jax.random.permutation(key, STEPS * CARTS)

        def in_minibatches(column: Array) -> Array:
            features = column.shape[2:]
            shuffled = column.reshape(-1, *features)[order]
            return shuffled.reshape(MINIBATCHES, -1, *features)

        return jax.lax.scan(descend, carry, jax.tree.map(in_minibatches, examples))

    return jax.lax.scan(epoch, (params, moments), jax.random.split(key, EPOCHS))


def update(params: Any, moments: Any, observation: Array, carts: Any, key: Array) -> Any:
    acting_key, learning_key = jax.random.split(key)
    (observation, carts), seen = roll_out(params, observation, carts, acting_key)
    advantage = advantages(seen, Agent().apply(params, observation)[1])
    target = advantage + seen.value
    examples = Example(seen.observation, seen.action, seen.log_probability, advantage, target)
    (params, moments), losses = learn(params, moments, examples, learning_key)
    return params, moments, observation, carts, losses.mean()


def build() -> Case:
    key = jax.random.PRNGKey(0)
    reset_carts = jax.vmap(CARTPOLE.reset, in_axes=(0, None))
    observation, carts = reset_carts(jax.random.split(key, CARTS), PHYSICS)
    params = Agent().init(key, observation)
    return function_case(update, params, OPTIMISER.init(params), observation, carts, key)
