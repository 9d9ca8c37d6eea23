"""Further reward streams: each has its own value head, discount and ending."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.policy.parts import Parts
from jppo.runs.jobs.hosted import HostJob
from tests.host_toys import vector
from tests.hosted.test_hosted import collect
from tests.toys import Toy, assert_close, shaken, tiny

KEY = jax.random.key(0)


def paying(reward, **streams):
    """An algorithm whose `streams` all pay `reward` at each step."""

    def prepare(agent, rollout, key):
        rewards = dict.fromkeys(streams, jnp.full_like(rollout.rewards, reward))
        return rollout.replace(stream_rewards=rewards), None, {}

    return jppo.Algorithm(streams=streams, prepare=prepare, hyperparams={"own_gamma": 0.75})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({"limit": 1}, {"same": 2, "own": 4, "finite": 1, "endless": 2}),
        ({"terminated": lambda s: True}, {"same": 1, "own": 1, "finite": 1, "endless": 2}),
    ],
    ids=["time limit", "termination"],
)
def test_each_head_learns_its_own_return(ending, expected):
    """Every episode is one step. The environment pays 0, and each stream pays 1."""
    algorithm = paying(
        1,
        same=jppo.Stream(),
        own=jppo.Stream(gamma="own_gamma"),
        finite=jppo.Stream(gamma=0.9, finite_horizon=True),
        endless=jppo.Stream(episodic=False),
    )
    toy = Toy(observe=lambda s: jnp.ones(2), reward=lambda s, a: 0.0, **ending)
    fields = {"total_timesteps": 32 * 200, "learning_rate": 0.03, "hidden_sizes": (8,)}
    config = tiny(gamma=0.5, normalize_reward=False, **fields)
    result = jax.jit(jppo.make_train(config, env=toy, algorithm=algorithm))(KEY)
    ppo = jppo.make_ppo(config, env=toy, algorithm=algorithm)
    decision = ppo.act(result.state, np.ones((1, 2)), KEY)
    values = {name: value[0] for name, value in decision.stream_values.items()}
    assert_close((decision.value[0], values), (0, expected), 0.02)
    assert result.metrics["value_loss/own"][-1] < 1e-3 < result.metrics["value_loss/own"][0]


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "memory_size": 4}])
def test_a_stream_bootstraps_from_the_final_observation_or_runs_on_into_the_next(memory):
    algorithm = paying(1, cut=jppo.Stream(), endless=jppo.Stream(episodic=False))
    ppo = jppo.make_ppo(tiny(hidden_sizes=(4,), **memory), env=Toy(), algorithm=algorithm)
    cut, whole = (
        ppo.collect(shaken(ppo.init(KEY, env_params=Toy(limit=limit).default_params)))[1]
        for limit in (3, 1000)
    )
    assert_close(cut.stream_next_values["cut"][:3], whole.stream_values["cut"][1:4])
    assert_close(cut.stream_next_values["endless"][:-1], cut.stream_values["endless"][1:])


def test_an_endless_stream_passes_over_the_step_in_which_a_host_only_resets():
    parts = Parts(env=vector("NextStep"), algorithm=paying(1, endless=jppo.Stream(episodic=False)))
    with contextlib.closing(HostJob(tiny(num_steps=16, hidden_sizes=(4,)), 0, parts)) as job:
        rollout = jax.device_get(collect(job, shaken(job.start()))[1])
    assert not rollout.valid.all()
    for env in range(4):
        real = rollout.valid[:, env]
        values = rollout.stream_values["endless"][real, env]
        assert_close(rollout.stream_next_values["endless"][real, env][:-1], values[1:])


def test_sums_and_scales_go_on_from_rollout_to_rollout():
    streams = {
        "episodic": jppo.Stream(gamma=0.5),
        "endless": jppo.Stream(gamma=0.5, episodic=False),
        "raw": jppo.Stream(normalize=False),
    }
    train = jppo.make_train(
        tiny(hidden_sizes=(4,)), env=Toy(limit=12), algorithm=paying(3, **streams)
    )
    result = jax.jit(train)(KEY)
    for name in streams:
        assert_close(
            result.metrics[f"episode_{name}"], np.array([np.nan, 36, 36, np.nan]), nan_ok=True
        )
    discounted = 3 * np.cumsum(0.5 ** np.arange(32))
    seen = result.state.learner.statistics.streams
    assert_close(seen["endless"].var, discounted.var())
    assert_close(seen["episodic"].var, discounted[np.arange(32) % 12].var())
    assert seen["raw"] is None


def test_the_policy_learns_from_the_mix():
    def policy_loss(agent, minibatch, predictions):
        own = minibatch.targets - minibatch.values
        further = {n: x - minibatch.stream_values[n] for n, x in minibatch.stream_targets.items()}
        expected = (own + further["added"]) - 2 * minibatch.stream_advantages["charged"]
        return abs(minibatch.advantages - expected)

    charged = jppo.Stream(mix=lambda agent, advantages, own: advantages - 2 * own)
    algorithm = paying(1, added=jppo.Stream(), charged=charged).replace(policy_loss=policy_loss)
    config = tiny(advantage_norm="none", hidden_sizes=(4,))
    ppo = jppo.make_ppo(config, env=Toy(limit=3), algorithm=algorithm)
    assert ppo.train_step(shaken(ppo.init(KEY)))[1]["policy_loss"] < 1e-5


def test_an_episodes_sum_is_over_the_environments_episode_whatever_a_stage_marks():
    def prepare(agent, rollout, key):
        dropped, lost_life = jax.random.bernoulli(key, 0.3, (2, *rollout.rewards.shape))
        return rollout.replace(valid=~dropped, terminated=rollout.terminated | lost_life), None, {}

    algorithm = jppo.combine(paying(1, cost=jppo.Stream()), jppo.Algorithm(prepare=prepare))
    train = jppo.make_train(tiny(hidden_sizes=(4,)), env=Toy(limit=12), algorithm=algorithm)
    costs = jax.jit(train)(KEY).metrics["episode_cost"]
    assert_close(costs, np.array([np.nan, 12, 12, np.nan]), nan_ok=True)
