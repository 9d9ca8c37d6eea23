"""One environment that blows up neither ends nor spoils a run."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jppo
from jppo.math.statistics import Moments, moments
from jppo.math.trees import all_finite
from jppo.policy.normalization import without_glitches
from tests.host_toys import HostWalk
from tests.hosted.test_hosted import MEMORY, collect_on_host, learn
from tests.toys import Toy, Walk, assert_close, assert_same, random_rollout, shaken, tiny

KEY = jax.random.key(0)
RND = jppo.algorithms.rnd(sizes=(4,), steps=1)


class Fragile(Walk):
    """At a height of -2 it turns to `value`, in the reward or the observation, and stays so."""

    def __init__(self, where="obs", value=np.nan):
        self._where, self._value = where, value

    def step(self, key, state, action):
        _, state, reward, terminated, truncated, info = super().step(key, state, action)
        if self._where == "reward":
            reward = jnp.where(state[0] <= -2, self._value, reward)
        else:
            state = jnp.where(state[0] <= -2, -self._value, state)
        return state, state, reward, terminated, truncated, info


class HostFragile(HostWalk):
    def step(self, action):
        outputs = super().step(action)
        if self._state[0] <= -2:
            self._state[:] = np.nan
        return self._obs(), *outputs[1:]


@pytest.mark.parametrize(
    ("env", "fields", "algorithm"),
    [
        (Fragile(), {"normalize_obs": True, "info_keys": ("height", "height:sum")}, RND),
        (Fragile("reward", np.inf), {"num_devices": 2}, None),
        pytest.param(
            Fragile("obs", np.inf),
            {"memory": "transformer", "normalize_obs": False},
            None,
            marks=pytest.mark.slow,
        ),
        pytest.param(Fragile("reward"), MEMORY, RND, marks=pytest.mark.slow),
    ],
)
def test_the_episode_is_dropped_and_the_environment_reset(env, fields, algorithm):
    config = tiny(num_steps=32, hidden_sizes=(8,), **fields)
    ppo = jppo.make_ppo(config, env=env, algorithm=algorithm)
    state, rollout = ppo.collect(ppo.init(KEY))
    obs, ended = np.asarray(rollout.obs), np.asarray(rollout.ended)
    blows_up = (obs[..., 0] == -1) & (np.asarray(rollout.actions) == 0)
    episode = np.cumsum(ended, axis=0) - ended + 100 * np.arange(4)
    dropped = np.isin(episode, episode[blows_up])
    assert 0 < blows_up.sum() < dropped.sum() < dropped.size
    assert_same(rollout.dropped, dropped)
    assert not obs[1:][blows_up[:-1]].any()  # a fresh start

    state, metrics = ppo.learn(state, rollout)
    assert all_finite((state, metrics))
    assert (metrics["dropped_episodes"], metrics["skipped_updates"]) == (blows_up.sum(), 0)
    assert metrics["episodes"] == (ended & ~dropped).sum()
    assert_close(metrics["episode_return"], rollout.totals.episode_return[ended & ~dropped].mean())
    assert int(state.learner.steps) == dropped.size  # so that schedules end where they should
    assert int(state.learner.statistics.returns.count) == (~dropped).sum()
    if config.normalize_obs:
        assert_close(state.learner.statistics.obs.mean, obs[~dropped].mean(axis=0))


def test_dropped_steps_count_for_as_little_as_steps_that_never_were():
    ppo = jppo.make_ppo(tiny(num_minibatches=1, normalize_obs=True), env=Toy())
    state, whole = shaken(ppo.init(KEY)), random_rollout(8, 4)
    dropped = np.broadcast_to(np.arange(4) == 3, (8, 4))
    spoiled = whole.replace(dropped=dropped, rewards=np.where(dropped, np.nan, whole.rewards))
    ours, theirs = (
        ppo.learn(state, rollout)[0].learner.replace(steps=None)
        for rollout in (spoiled, jax.tree.map(lambda x: x[:, :3], whole))
    )
    assert_close(ours, theirs)


def test_a_wrapper_that_resets_itself_is_reset_too():
    class Wrapper:
        def __init__(self, env):
            self._env = env

        def __getattr__(self, name):
            return getattr(self._env, name)

    toy = Toy(reward=lambda s, action: jnp.where(s.time == 3, jnp.nan, 1.0))
    ppo = jppo.make_ppo(tiny(), env=Wrapper(toy))
    _, rollout = ppo.collect(ppo.init(KEY))
    assert (4 * rollout.obs[:, 0, 0]).tolist() == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("toy", "dropped"),
    [
        ({"observe": lambda s: jnp.where(s.time == 0, jnp.nan, jnp.ones(2))}, True),
        (
            {
                "observe": lambda s: jnp.where(s.time == 2, jnp.nan, jnp.ones(2)),
                "terminated": lambda s: s.time == 2,
            },
            False,
        ),
    ],
)
def test_nan_from_a_reset_is_a_fault_and_after_a_termination_is_none(toy, dropped):
    ppo = jppo.make_ppo(tiny(), env=Toy(**toy))
    assert (ppo.collect(ppo.init(KEY))[1].dropped == dropped).all()


@pytest.mark.parametrize("fields", [{}, pytest.param(MEMORY, marks=pytest.mark.slow)])
def test_the_host_drops_and_resets_what_jax_does(fields):
    config = tiny(num_envs=16, info_keys=("height:sum",), **fields)
    ppo = jppo.make_ppo(config, env=Fragile())
    _, expected = ppo.collect(shaken(ppo.init(KEY), 0.1))
    rollout = collect_on_host(config, HostFragile)[2]
    assert expected.dropped.any()
    kept = ~np.asarray(expected.dropped)
    assert_same(rollout.dropped, expected.dropped)
    for name in ("obs", "log_probs", "next_values", "info", "totals"):
        assert_close(
            *(jax.tree.map(lambda x: x[kept], getattr(r, name)) for r in (rollout, expected))
        )


@pytest.mark.slow
def test_nan_after_a_termination_stays_out_of_the_memory_where_resets_come_late():
    class Vanishing(HostWalk):
        def step(self, action):
            obs, reward, terminated, *rest = super().step(action)
            return np.where(terminated, np.nan, obs), reward, terminated, *rest

    envs = gymnasium.vector.SyncVectorEnv([lambda: Vanishing(wild=False)] * 4)
    rollout = collect_on_host(tiny(num_steps=32, memory="transformer", memory_size=8), envs)[2]
    assert rollout.terminated.any()
    assert not rollout.dropped.any()
    assert np.isfinite(rollout.log_probs).all()


def test_a_reward_too_large_for_float32_is_a_fault_on_a_host_too():
    class Huge(HostWalk):
        def step(self, action):
            return self._obs(), -1e40, False, False, {}

    assert collect_on_host(tiny(), Huge)[2].dropped.all()


def test_a_vector_env_that_can_only_reset_all_still_recovers():
    envs = gymnasium.vector.SyncVectorEnv([lambda: HostFragile(wild=False)] * 4)
    job, state, rollout = collect_on_host(tiny(num_steps=32), gymnasium.vector.VectorWrapper(envs))
    metrics = learn(job, state, rollout)[1]
    assert metrics["dropped_episodes"] > metrics["skipped_updates"] == 0
    assert np.isfinite(rollout.obs[rollout.valid]).all()


@pytest.mark.slow
def test_a_run_warns_once_learns_and_evaluates_without_such_episodes():
    config = tiny(num_envs=16, total_timesteps=6400, learning_rate=3e-3)
    with pytest.warns(UserWarning, match="dropped_episodes") as said:
        result = jppo.run(config, env=Fragile(), progress=False)
    assert len(said) == 1
    assert (result.metrics["dropped_episodes"] > 0).sum() > 1
    assert jppo.evaluate(result, 3).returns.tolist() == [0.5] * 3

    untrained = result.policy.replace(params=jax.tree.map(jnp.zeros_like, result.policy.params))
    for env in (None, HostFragile):
        with pytest.warns(UserWarning, match=r"\d+ episodes had .+ left out"):
            found = jppo.evaluate(untrained, 40, greedy=False, env=env)
        assert 0 < len(found.returns) < 40
        assert np.isfinite(found.returns).all()
    with pytest.warns(UserWarning, match="left out"):
        assert jppo.record(untrained, 40).next_obs[:, 0].min() == -1
    with pytest.raises(ValueError, match="Every episode had"):
        jppo.evaluate(untrained, 2, greedy=True)  # which only walks down


@pytest.mark.parametrize("has_history", [False, True])
def test_a_glitch_stays_out_of_the_statistics_and_a_true_shift_does_not(has_history):
    clean = np.random.default_rng(0).normal(size=(512, 4)).astype(np.float32)
    running = moments(clean, sample_axes=1) if has_history else Moments.empty((4,))
    x = clean.copy()
    x[7, 0] = 1e6  # a glitch
    x[:, 1] += 1e5  # a shift
    x[:, 2], x[9, 2] = 0, 500  # a rare event of a modest size
    x[:, 3], x[3, 3] = 1e4 + clean[:, 3], -1e12  # a glitch among large readings
    changed = np.asarray(without_glitches(x, running, lambda x: x.mean(axis=0), True)) != x
    assert np.argwhere(changed).tolist() == [[3, 3], [7, 0]]


def test_training_leaves_a_glitch_out_of_its_statistics():
    ppo = jppo.make_ppo(tiny(normalize_obs=True), env=Toy())
    rollout = random_rollout(8, 4)
    rollout.obs[2, 1, 0] = 1e6
    assert ppo.learn(ppo.init(KEY), rollout)[0].learner.statistics.obs.var.max() < 2


class Cornered(Walk):
    """No action is legal at its third step."""

    observation_space = spaces.Dict(x=spaces.Box(-9, 9, (2,)), action_mask=spaces.MultiBinary(2))

    def reset(self, key):
        return {"x": jnp.zeros(2), "action_mask": jnp.ones(2, bool)}, jnp.zeros(2)

    def step(self, key, state, action):
        state = state + 1
        obs = {"x": state, "action_mask": state != 2}
        return obs, state, 1.0, state[0] == 4, False, {}


def test_an_empty_mask_is_counted_and_the_policy_does_not_pass_over_bad_observations():
    with pytest.warns(UserWarning, match="left no legal action") as said:
        result = jppo.run(tiny(normalize_obs=False), env=Cornered(), progress=False)
    assert (len(said), result.metrics["empty_masks"].tolist()) == (1, [8] * 4)

    with pytest.raises(ValueError, match="allows no action"):
        result.policy.act({"x": [0, 0], "action_mask": [0, 0]})
    with pytest.raises(ValueError, match="holds an infinity"):
        result.policy.act({"x": [np.inf, 0], "action_mask": [1, 0]})
    for x in ([np.nan, 0], jnp.array([0, np.nan])):
        with pytest.raises(ValueError, match="obs holds NaN"):
            result.policy.act({"x": x, "action_mask": [0, 1]})
    assert jax.jit(lambda: result.policy.act({"x": [0, 0], "action_mask": [0, 1]})[0])() == 1
