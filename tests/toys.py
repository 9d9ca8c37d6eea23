"""Small environments with known answers, and helpers that many tests share."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import jppo

BOX = spaces.Box(-1.0, 1.0, (2,))
TWO = spaces.Discrete(2)


@struct.dataclass
class ToyState(environment.EnvState):
    secret: jax.Array


@struct.dataclass
class ToyParams(environment.EnvParams):
    scale: float = 1.0


class Toy(environment.Environment):
    """An environment made of functions of its state: `time`, and a `secret` in [-1, 1].

    `reward`, `terminated` and `info` see the state after the step.
    """

    def __init__(
        self,
        *,
        observe=lambda s: jnp.array([s.time / 4, s.secret]),
        reward=lambda s, action: 1.0,
        terminated=lambda s: False,
        info=lambda s, action: {},
        limit=1000,
        observations=BOX,
        actions=TWO,
    ):
        self._observe, self._reward, self._terminated = observe, reward, terminated
        self._info, self._limit = info, limit
        self._observations, self._actions = observations, actions

    @property
    def default_params(self):
        return ToyParams(max_steps_in_episode=self._limit)

    def reset_env(self, key, params):
        state = ToyState(time=0, secret=jax.random.uniform(key, minval=-1, maxval=1))
        return self._observe(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = self._reward(state, action) * params.scale
        return (
            self._observe(state),
            state,
            reward,
            self._terminated(state),
            self._info(state, action),
        )

    def observation_space(self, params):
        return self._observations

    def action_space(self, params):
        return self._actions


def tiny(**fields):
    """A config that compiles and runs quickly: 4 updates of 4 envs x 8 steps."""
    sizes = {"total_timesteps": 128, "num_envs": 4, "num_steps": 8, "num_minibatches": 2}
    return jppo.Config(**sizes | {"num_epochs": 2} | fields)


def random_rollout(steps, envs, *, seed=0, box_actions=False, **fields):
    """A plausible rollout of `Toy()`, with episodes that end in both ways."""
    rng, shape = np.random.default_rng(seed), (steps, envs)
    values = rng.normal(size=(steps + 1, envs))
    terminated, truncated = rng.random((2, *shape)) < 0.12
    rollout = jppo.Rollout(
        obs=rng.normal(size=(*shape, 2)).astype(np.float32),
        actions=rng.normal(size=(*shape, 2)) if box_actions else rng.integers(2, size=shape),
        log_probs=np.log(0.5) + 0.1 * rng.normal(size=shape),
        rewards=rng.normal(size=shape) + np.arange(envs),  # so that shards differ
        terminated=terminated,
        truncated=truncated,
        values=values[:-1],
        next_values=np.where(terminated | truncated, rng.normal(size=shape), values[1:]),
    )
    return rollout.replace(**fields)


def with_learner(state, **fields):
    return state.replace(learner=state.learner.replace(**fields))


def with_hyperparams(state, **values):
    changed = {name: jnp.float32(value) for name, value in values.items()}
    hyperparams = type(state.learner.hyperparams)(**vars(state.learner.hyperparams) | changed)
    return with_learner(state, hyperparams=hyperparams)


def shaken(state, scale=0.3):
    """`state` with noise on every parameter, so that the policy is far from uniform."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda p: np.asarray(p) + scale * rng.normal(size=p.shape).astype(p.dtype),
        state.learner.params,
    )
    return with_learner(state, params=params)


def assert_close(actual, expected, tolerance=1e-5, *, nan_ok=False):
    """Every leaf agrees within `tolerance`, absolute plus relative. NaN agrees only if `nan_ok`.

    The mean over no episodes is NaN by design, so metrics called episode_... may always be.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        equal_nan = nan_ok or "['episode_" in name
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan, err_msg=name)


def assert_same(actual, expected, *, nan_ok=False):
    assert_close(actual, expected, tolerance=0, nan_ok=nan_ok)


def differ(a, b):
    return any(
        not np.array_equal(x, y)
        for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    )


class Walk:
    """A deterministic walk in jppo's own protocol. It ends at 2, or at its limit of 5 steps."""

    observation_space, action_space, max_episode_steps = spaces.Box(-9.0, 9.0, (2,)), TWO, 5

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, key, state, action):
        state = state + jnp.array([2.0 * action - 1, 0.25])
        return state, state, action - 0.75, state[0] >= 2, False, {"height": state[0]}

    def render(self, state):
        return np.full((4, 6, 3), 40 * state[1] * 4, np.uint8)


class Dial:
    """Shows and pays its parameter `gain`, in episodes of 3 steps. `wind.speed` is paid too."""

    observation_space, action_space, max_episode_steps = spaces.Box(-9.0, 9.0, (2,)), TWO, 3
    default_params = {"gain": 1.0, "wind": {"speed": 0.0}, "unread": 0.0}  # noqa: RUF012

    def reset(self, key, params):
        return jnp.array([params["gain"], 0.0]), jnp.zeros(())

    def step(self, key, state, action, params):
        obs, reward = jnp.array([params["gain"], state + 1]), params["gain"]
        return obs, state + 1, reward + params["wind"]["speed"], False, False, {}


def any_gain(key, params, progress):
    return params | {"gain": jax.random.uniform(key, minval=2, maxval=3)}


def log_of(folder, *, timed=False):
    """The rows of a run's log, which must be strict JSON. No two runs have the same seconds."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (folder / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=refuse) for line in lines]
    return rows if timed else [*map(untimed, rows)]


def untimed(row):
    return {name: x for name, x in row.items() if name != "seconds"}


def saved_steps(folder):
    return sorted(int(p.name) for p in (folder / "checkpoints").iterdir() if p.name.isdecimal())
