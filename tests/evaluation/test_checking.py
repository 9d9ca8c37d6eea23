import warnings

import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import pytest

import jppo
from tests.host_toys import HostWalk
from tests.toys import BOX, Toy, Walk, spaces


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium/CartPole-v1"])
def test_a_sound_environment_passes_in_silence(env):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        jppo.check_env(env)
    assert [str(w.message) for w in caught if "Environment" in str(w.message)] == []


class FiveValues(Walk):
    def step(self, key, state, action):
        return state, state, 0.0, False, {}


class GymStyle(Walk):
    def step(self, action):
        raise AssertionError


class Branching(Walk):
    def step(self, key, state, action):
        return state, state, 1.0 if action else 0.0, False, False, {}


class Resetting(Walk):
    def step(self, key, state, action):
        _, state, reward, terminated, _, info = super().step(key, state, action)
        truncated = state[1] > 1
        state = jnp.where(terminated | truncated, 0, state)
        return state, state, reward, terminated, truncated, info


NO_MOVE = {
    "observe": lambda s: {"x": jnp.array([s.secret, 0]), "action_mask": jnp.full(2, s.time < 1)},
    "observations": spaces.Dict({"x": BOX, "action_mask": gym.MultiBinary(2)}),
}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (object(), "has no observation_space, action_space, reset, step"),
        (
            FiveValues(),
            r"must return \(obs, state, reward, terminated, truncated, info\), but returned 5",
        ),
        (GymStyle(), "Subclass gymnasium.Env"),
        (Branching(), "needs the value of a traced array"),
        (Toy(observe=lambda s: jnp.zeros(3)), r"has shape \(3,\), but its space says \(2,\)"),
        (Toy(reward=lambda s, a: jnp.log(s.secret), limit=3), "rewards that are NaN"),
        (Toy(observe=lambda s: jnp.sqrt(jnp.full(2, s.secret)), limit=3), "observation holds NaN"),
        (
            Toy(
                observe=lambda s: s.time + jnp.int32(s.secret > 0),
                observations=spaces.Discrete(3),
                limit=3,
            ),
            "from 0 to 4",
        ),
        (Toy(**NO_MOVE, limit=3), "no legal action"),
    ],
)
def test_faults(env, message):
    with pytest.raises(ValueError, match=message):
        jppo.check_env(env)


@pytest.mark.filterwarnings("ignore:.*start with the same")
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Toy(), "no episode ended within 20 steps"),
        (Toy(limit=1), "truncated after one step"),
        (Toy(terminated=lambda s: s.time >= 7), "terminated after exactly 7 steps"),
        (Toy(reward=lambda s, a: 0.0, limit=3), "no step had a reward"),
        (Resetting(), "Its step must not reset"),
        (HostWalk(), "all episodes start with the same observation"),
        (HostWalk, "all episodes start with the same observation"),
    ],
)
def test_doubts(env, message):
    with pytest.warns(UserWarning, match=message):
        jppo.check_env(env, max_steps=20)


def test_an_environment_of_the_small_protocol_trains_and_is_truncated():
    ppo = jppo.make_ppo({"num_envs": 8, "env_kwargs": {"max_episode_steps": 1}}, env=Walk())
    _, rollout = ppo.collect(ppo.init(jax.random.key(0)))
    assert rollout.truncated.all()
    assert not rollout.terminated.any()
