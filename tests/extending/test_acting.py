"""The stages that change how a rollout is gathered: `init_local`, `act`, `values`, `curriculum`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo import Algorithm
from tests.extending.sources import GAME, KEY, MEMORY, SOURCES, train
from tests.toys import Dial, Walk, assert_close, assert_same, shaken, tiny


def alternate(agent, predictions, key):
    """Takes 0, 1, 0... in each episode. Its log-probability tells the environment and the step."""
    count = jnp.where(agent.episode_start, 0, agent.local["count"])
    local = {"count": count + 1, "noise": jax.random.uniform(key, count.shape)}
    return count % 2, -1.0 * agent.env_index - count / 16, local, {"count": count}


def report(agent, rollout, key):
    index, count = jnp.divmod(jnp.round(-16 * rollout.log_probs), 16)
    right = (count % 2 == rollout.actions) & (index == agent.env_index[None])
    right &= (count + 1 == rollout.totals.episode_length) & (count == rollout.extras["count"])
    right &= (count == 0) == rollout.episode_start
    return agent, {"right": right, "in_episode": count}


def no_counts(agent, key):
    return {"count": 0 * agent.env_index, "noise": jax.random.uniform(key, agent.env_index.shape)}


ALTERNATING = Algorithm(init_local=no_counts, act=alternate, update=report)


@SOURCES
def test_act_chooses_the_actions_and_keeps_a_state_for_each_column(env, fields):
    result = train(env, fields, jppo.combine(jppo.algorithms.spo(), ALTERNATING), learning_rate=0)
    assert_close(result.metrics["right"], np.ones(4))
    assert result.metrics["in_episode"].min() > 0.3
    nothing, local = result.state.collector.local
    assert nothing is None
    assert len(np.unique(local["noise"])) == len(local["noise"]) >= 4


def test_evaluation_and_the_pools_opponents_do_not_use_act():
    def left(agent, predictions, key):
        actions = jnp.zeros(len(predictions.values), int)
        return actions, predictions.distribution.log_prob(actions), agent.local

    ppo = jppo.make_ppo(tiny(), env=Walk(), algorithm=Algorithm(act=left))
    state = ppo.init(KEY)
    assert not ppo.collect(state)[1].actions.any()
    assert ppo.policy(state).act(np.zeros((64, 2)), key=KEY)[0].any()

    class Tells(type(GAME)):
        def step(self, key, before, action):
            obs, *rest = super().step(key, before, action)
            return obs.at[0].set(action), *rest

    config = tiny(opponent_pool=1, opponent_rate=1.0, num_steps=32)
    ppo = jppo.make_ppo(config, env=Tells(*GAME.scripts), algorithm=Algorithm(act=left))
    rollout = ppo.collect(ppo.init(KEY))[1]
    later = rollout.obs["observation"][rollout.valid & (rollout.obs["observation"][..., 1] > 0)]
    assert not rollout.actions[rollout.valid].any()
    assert later[:, 0].any()


class Shifted:
    """A wrapper as people write them, around a named environment."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, key, state, action, params):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, *rest


def mixed_in(agent, predictions, key):
    """With the probability `push`, the action is 1."""
    push, (first, second) = agent.hyperparams.push, jax.random.split(key)
    pushes = jax.random.bernoulli(first, push, predictions.values.shape)
    actions = jnp.where(pushes, 1, predictions.distribution.sample(second))
    own = jnp.exp(predictions.distribution.log_prob(actions))
    return actions, jnp.log((1 - push) * own + push * actions), agent.local


@pytest.mark.slow
def test_act_with_a_swept_hyperparameter_on_a_wrapped_environment_beside_spo():
    pushing = Algorithm(
        hyperparams={"push": 0.0},
        act=mixed_in,
        prepare=lambda agent, rollout, key: (rollout, None, {"ones": rollout.actions}),
    )
    parts = {"algorithm": jppo.combine(pushing, jppo.algorithms.spo())}
    parts["env"] = Shifted(jppo.make_env("CartPole-v1"))
    config = tiny(num_steps=128, total_timesteps=1024, learning_rate=1e-5)
    plan = jppo.plan_sweep(config, jppo.grid({"push": [0.0, 0.5, 1.0]}), seeds=1, **parts)
    metrics = jppo.make_sweep(config, **parts)(plan.keys, plan.hyperparams).metrics
    assert_close(metrics["ones"].mean(axis=1), np.array([0.5, 0.75, 1]), 0.04)
    assert_close(metrics["episode_return"], 2 * metrics["episode_length"])


def test_act_can_apply_other_parameters_to_its_own_step():
    def by_other_weights(agent, predictions, key):
        same = agent.apply(agent.params, agent.obs)
        other = agent.apply(jax.tree.map(jnp.zeros_like, agent.params))
        gap = jnp.abs(same.values - predictions.values) + jnp.abs(other.values)
        return other.distribution.sample(key), gap, None

    ppo = jppo.make_ppo(tiny(**MEMORY), env=Walk(), algorithm=Algorithm(act=by_other_weights))
    rollout = ppo.collect(shaken(ppo.init(KEY)))[1]
    assert_close(rollout.log_probs, np.zeros((8, 4)))
    assert np.abs(rollout.values).min() > 0


@SOURCES
def test_values_stands_in_for_the_critic_wherever_training_reads_it(env, fields):
    def compare(agent, rollout, key):
        is_next = rollout.terminated | (rollout.next_values == agent.extras)
        return agent.replace(extras=agent.extras + 1), {"is_next": is_next, "own": rollout.values}

    constant = Algorithm(
        init=lambda agent, key: 3.0,
        values=lambda agent, predictions: 0 * predictions.values + agent.extras,
        extra_loss=lambda agent, minibatch, predictions: predictions.values,
        update=compare,
    )
    metrics = train(env, fields, jppo.combine(jppo.algorithms.spo(), constant)).metrics
    assert_close(metrics["is_next"], np.ones(4))
    for name in ("own", "extra_loss"):
        assert_close(metrics[name], 3.0 + np.arange(4))


def test_values_runs_for_each_stream_and_for_a_rollout_of_ones_own():
    algorithm = Algorithm(
        streams={"bonus": jppo.Stream()},
        values=lambda agent, predictions: predictions.values + (7 if agent.stream else 2),
    )
    ppos = [
        jppo.make_ppo(tiny(), env=Walk(), algorithm=x)
        for x in (algorithm, algorithm.replace(values=None))
    ]
    ours, plain = (ppo.act(ppo.init(KEY), np.ones((3, 2)), KEY) for ppo in ppos)
    assert_close(ours.value, plain.value + 2)
    assert_close(ours.stream_values["bonus"], plain.stream_values["bonus"] + 7)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_curriculum_sees_its_own_environments_index_and_local_state(devices):
    levels = Algorithm(
        init_local=lambda agent, key: agent.env_index / 8,
        curriculum=lambda agent, key, params: params | {"gain": agent.env_index + agent.local},
        update=lambda agent, rollout, key: (agent.replace(local=agent.local + 1), {}),
    )
    ppo = jppo.make_ppo(tiny(num_devices=devices), env=Dial(), algorithm=levels)
    state, first = ppo.collect(ppo.init(KEY))
    second = ppo.collect(ppo.learn(state, first)[0])[1]
    assert_same(first.rewards, np.tile(1.125 * np.arange(4), (8, 1)))
    assert_same(second.rewards[1:], first.rewards[1:] + 1)


@SOURCES
def test_reset_each_rollout_starts_every_episode_anew_and_keeps_local(env, fields):
    def starts(agent, rollout, key):
        steps = jnp.arange(len(rollout.rewards))[:, None]
        is_new = rollout.totals.episode_length <= steps + 1
        if rollout.history is not None:
            is_new &= rollout.history.episode_start[0]
        obs = rollout.obs["observation"] if env is GAME else rollout.obs
        if env is GAME or isinstance(env, Walk | type | str):  # the second element is the time
            is_new &= (steps > 0) | (obs[..., 1] <= (6 if env is GAME else 0))
        return agent.replace(local=agent.local + 1), {"is_new": is_new}

    counting = Algorithm(init_local=lambda agent, key: 0 * agent.env_index, update=starts)
    result = train(env, fields, counting, reset_each_rollout=True, num_steps=4, total_timesteps=64)
    assert_close(result.metrics["is_new"], np.ones(4))
    assert (result.state.collector.local == 4).all()


def test_reset_each_rollout_draws_new_first_states_and_bootstraps_the_cut_episode():
    ppo = jppo.make_ppo(tiny(env="CartPole-v1", reset_each_rollout=True, num_steps=4))
    state, first = ppo.collect(shaken(ppo.init(KEY)))
    second = ppo.collect(state)[1]
    starts = np.concatenate([first.obs[0], second.obs[0]])
    assert np.abs(starts).max() <= 0.05
    assert len(np.unique(starts)) == starts.size
    assert not first.ended.any()
    assert_close(first.next_values[-1], ppo.act(state, state.collector.obs, KEY).value)
