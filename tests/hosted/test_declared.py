"""An environment gets what it declared, and is read as it meant, whoever steps it."""

import collections

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jppo
from jppo.envs.make import adapt_env
from jppo.hosted.make import open_envs
from tests.hosted.test_hosted import collect_on_host
from tests.toys import Toy, assert_close, assert_same, tiny

KEY = jax.random.key(0)
PAIR = spaces.Box(-1, 1, (2,))


class Fixed(gymnasium.Env):
    """It returns what it was given, and remembers its actions."""

    def __init__(self, obs=(0.0, 0.0), observations=PAIR, actions=None, reward=1.0):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(2)
        self._obs, self._reward, self.seen = obs, reward, []

    def reset(self, *, seed=None, options=None):
        return self._obs, {}

    def step(self, action):
        self.seen.append(action)
        return self._obs, self._reward, np.array([0]), 0, {}


class InJax:
    def __init__(self, host):
        self._host = host
        self.observation_space, self.action_space = host.observation_space, host.action_space

    def reset(self, key):
        return self._host.reset()[0], 0

    def step(self, key, state, action):
        obs, *rest = self._host.step(action)
        return obs, state, *rest


def first_step(env, on_host):
    if not on_host:
        adapted = adapt_env(None, {}, InJax(env))
        step = adapted.step(KEY, adapted.reset(KEY, None)[1], 0, None)
        return step.obs, step.reward
    envs = open_envs(None, {}, lambda: env, 1)
    envs.reset(0)
    step = envs.step(np.zeros(1, np.int32), False)
    return jax.tree.map(lambda x: x[0], (step.obs, step.reward))


GRID, POINT = spaces.Box(0, 9, (2, 3)), collections.namedtuple("Point", "x")


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("quirks", "obs"),
    [
        ({"obs": np.ones((1, 2))}, np.ones(2)),
        ({"obs": np.arange(6), "observations": GRID}, np.arange(6).reshape(2, 3)),
        ({"obs": [True, False], "reward": np.array([[1]])}, np.array([1, 0])),
        ({"obs": POINT([1, 1]), "observations": spaces.Dict(x=PAIR)}, {"x": np.ones(2)}),
        ({"obs": np.array([2]), "observations": spaces.Discrete(3)}, 2),
    ],
)
def test_the_same_quirks_are_absorbed(quirks, obs, on_host):
    assert_same(first_step(Fixed(**quirks), on_host), (obs, 1.0))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"obs": np.ones((3, 2)), "observations": GRID}, r"has shape \(3, 2\), but .+ \(2, 3\)"),
        ({"obs": 0.5, "observations": spaces.Discrete(3)}, "Discrete, which holds integers"),
        ({"obs": {}, "observations": spaces.Dict(x=PAIR)}, r"its space has the keys \['x'\]"),
        ({"obs": None}, "must be an array of numbers"),
        ({"reward": np.ones(2)}, "its reward has shape"),
    ],
)
def test_the_same_faults_are_explained(faults, message, on_host):
    with pytest.raises(ValueError, match=f"Environment .+{message}"):
        first_step(Fixed(**faults), on_host)


@pytest.mark.slow
def test_every_action_is_a_member_of_the_environments_own_space(tmp_path):
    space = spaces.Dict(
        nudge=spaces.Box(-0.1, 0.1, (2,), np.float64),
        half=spaces.Box(np.float16(-0.3), np.float16(0.3), (1,), np.float16),
        choices=spaces.MultiDiscrete([2, 3], np.int8),
        both=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    )
    env = Fixed(actions=space)
    jppo.run(tiny(total_timesteps=32), out=tmp_path, env=lambda: env, progress=False)
    policy = jppo.load_policy(tmp_path)
    acted = [policy.act(np.zeros(2), key=jax.random.key(i))[0] for i in range(12)]
    for actions in (env.seen, acted):
        assert all(map(space.contains, actions))
        assert max(abs(action["nudge"]).max() for action in actions) > 0.0999999
    assert {acted[0]["both"][0]: "as a key of a table of moves"}
    assert isinstance(policy.act(jnp.zeros(2))[0]["nudge"], jax.Array)


class Doors(Fixed):
    """Written for MaskablePPO. The two legal actions of four change with each step."""

    def __init__(self):
        super().__init__(actions=spaces.Discrete(4))

    def action_masks(self):
        return np.arange(4) // 2 == len(self.seen) % 2


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_method_action_masks_is_obeyed(is_vector):
    env = gymnasium.vector.SyncVectorEnv([Doors] * 4) if is_vector else Doors
    actions = np.asarray(collect_on_host(tiny(), env)[2].actions)
    assert (actions // 2 == np.arange(8)[:, None] % 2).all()
    assert len(np.unique(actions)) == 4


def test_data_without_a_mask_still_loads_and_is_evaluated_with_such_an_environment():
    data = {"obs": np.zeros((8, 2)), "actions": np.arange(8) % 4, "rewards": np.ones(8)}
    config = {"gradient_steps": 1, "steps_per_update": 1, "hidden_sizes": ()}
    with pytest.warns(UserWarning, match=r"action_masks\(\) of Doors is ignored"):
        result = jppo.run_offline(config, data | {"terminals": np.ones(8)}, env=Doors)
    with pytest.warns(UserWarning, match="is ignored|cut off"):
        assert jppo.evaluate(result, 1, env=Doors, max_steps=3).mean_return == 3


class NormalizeVecObservation:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


class NormalizeRunningObs(NormalizeVecObservation):
    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return obs, {"mean": obs, "env_state": state}


def test_running_statistics_that_would_not_reach_an_evaluation_are_refused():
    wrappers, vector = gymnasium.wrappers, gymnasium.make_vec("CartPole-v1", 2, "sync")
    for env, what in (
        (lambda: wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")), "observations"),
        (wrappers.vector.NormalizeObservation(vector), "observations"),
        (wrappers.vector.NormalizeReward(vector), "rewards"),
    ):
        with pytest.raises(ValueError, match=f"normalizes {what} by running statistics"):
            open_envs(None, {}, env, 2)
    with pytest.raises(ValueError, match="normalizes observations"):
        adapt_env(None, {}, NormalizeRunningObs(Toy()))


def test_a_wrapper_that_normalizes_by_fixed_numbers_is_part_of_the_task():
    frozen = gymnasium.wrappers.NormalizeObservation(Fixed(np.float32([3, 1])))
    frozen.obs_rms.mean[:], frozen.update_running_mean = 1, False
    assert_close(open_envs(None, {}, frozen, 1).reset(0), np.float32([[2, 0]]))
    assert adapt_env(None, {}, NormalizeVecObservation(Toy())).observation_space.shape == (2,)


@pytest.mark.parametrize("is_vector", [False, True])
def test_the_return_is_the_tasks_own_under_a_wrapper_that_normalizes_rewards(is_vector):
    def make(wrappers=gymnasium.wrappers):
        task = wrappers.TransformReward(wrappers.TimeLimit(Fixed(), 4), lambda reward: 3 * reward)
        return wrappers.ClipReward(wrappers.NormalizeReward(task), -1, 1)

    env = gymnasium.vector.SyncVectorEnv([make] * 4) if is_vector else make
    result = jppo.run(tiny(total_timesteps=32, hidden_sizes=()), env=env, progress=False)
    assert result.metrics["episode_return"] == jppo.evaluate(result, 2, env=make).mean_return == 12


def test_a_run_from_before_these_rules_acts_and_resumes_as_it_did(tmp_path):
    class Old(Doors):
        def __init__(self):
            Fixed.__init__(self, np.ones((6, 20, 20)), spaces.Box(0, 1, (6, 20, 20)))
            self.action_space = spaces.Box(16, 26, (1,))

    config = tiny(total_timesteps=32, hidden_sizes=(4,))
    old = {"prefer_channels_last": True, "read_masks": False, "scale_actions": False}
    before = jppo.run(config.replace(**old, normalize_obs=False), 0, tmp_path, env=Old)
    for path in (tmp_path / "run.json", tmp_path / "checkpoints/32/checkpoint.json"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(x for x in lines if not any(name in x for name in old)))
    assert jppo.load_policy(tmp_path).act(np.ones((6, 20, 20)))[0] == 16
    longer = jppo.run(config.replace(total_timesteps=64), out=tmp_path, env=Old, resume=True)
    assert longer.config == before.config.replace(total_timesteps=64)._with_choices(
        num_devices=1, finite_horizon=False, init_std=1.0
    )
    assert jppo.load_config(tmp_path / "run.json").prefer_channels_last
