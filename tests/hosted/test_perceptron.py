"""The built-in MLP acts in NumPy as it does in JAX, whatever it observes and chooses."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jppo
from jppo.math.trees import take
from jppo.ppo.state import with_learner
from tests.hosted.test_hosted import collect_on_host
from tests.toys import assert_close, assert_same, shaken, tiny

NESTED = spaces.Dict(
    action_mask=spaces.MultiBinary(4),
    bytes=spaces.Box(0, 200, (3,), np.uint8),
    dials=spaces.MultiDiscrete([2, 3]),
    far=spaces.Box(-2, 3, (2, 2), np.float64),
    gear=spaces.Discrete(3),
)
FLAT, LEVERS = spaces.Box(-3, 3, (5,)), spaces.Box(np.float32([0, -5]), np.float32([1, -2]))


def shifted(state, scale):
    """`shaken`, and with a normalizer that does something."""
    statistics = state.learner.statistics
    obs = jax.tree.map(
        lambda x: x + np.linspace(1, 2, x.size, dtype=x.dtype).reshape(x.shape), statistics.obs
    )
    return with_learner(shaken(state, scale), statistics=statistics.replace(obs=obs))


def twins(observations, actions):
    """A JAX and a Python environment that show the same five observations, and pay the action."""
    observations.seed(0)
    script = jax.tree.map(lambda *x: np.stack(x), *(observations.sample() for _ in range(6)))
    if isinstance(script, dict):
        script["action_mask"][:] = np.arange(4) != np.arange(6)[:, None] % 4

    class InJax:
        observation_space, action_space = observations, actions

        def reset(self, key):
            return take(jax.tree.map(jnp.asarray, script), 0), 0

        def step(self, key, t, action):
            obs = take(jax.tree.map(jnp.asarray, script), t + 1)
            return obs, t + 1, jnp.sum(action), False, t == 4, {}

    class InPython(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return take(script, 0), {}

        def step(self, action):
            self.t += 1
            return take(script, self.t), np.sum(action), False, self.t == 5, {}

    return InJax(), InPython


@pytest.mark.parametrize(
    ("observations", "actions", "fields", "workers"),
    [
        (NESTED, spaces.Discrete(4), {"activation": "relu"}, 0),
        (FLAT, LEVERS, {"normalize_obs": True, "obs_clip": 1.0, "shared_torso": True}, 0),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (NESTED, spaces.Discrete(4), {"normalize_obs": True, "actor_obs": "far"}, 3),
                (FLAT, LEVERS, {"scale_actions": False, "hidden_sizes": ()}, 2),
                (FLAT, LEVERS, {"scale_actions": True, "clip_actions": False}, 0),
            ]
        ),
    ],
)
def test_it_takes_the_steps_that_jax_does(observations, actions, fields, workers):
    config, (in_jax, in_python) = tiny(num_envs=8, **fields), twins(observations, actions)
    ppo = jppo.make_ppo(config, env=in_jax)
    _, expected = ppo.collect(ppo.collect(shifted(ppo.init(jax.random.key(0)), 0.1))[0])
    job, _, rollout = collect_on_host(config, in_python, 2, 0, shifted)
    assert job._source._perceptron
    assert len(np.unique(expected.rewards)) > 2
    assert_close(rollout, expected)
    if workers:
        assert_same(collect_on_host(config, in_python, 2, workers, shifted)[2], rollout)
