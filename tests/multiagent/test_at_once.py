"""Agents that act at once: their columns, what they see, and what absent ones leave untouched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jppo
from tests.agent_toys import TWO, VECTOR, Alone, Crew, Unlike
from tests.toys import Walk, assert_close, assert_same, differ, shaken, tiny

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
# Over an episode of `Crew`, for each of its agents.
PRESENT = np.array([[1, 0, 1], [1, 1, 1], [0, 1, 1], [0, 1, 1]], bool)


def collected(env, **fields):
    ppo = jppo.make_ppo(tiny(**fields), env=env)
    state = shaken(ppo.init(KEY))
    return ppo, state, ppo.collect(state)[1]


@pytest.mark.parametrize("fields", [{}, {"memory": "gru", "memory_size": 4, "normalize_obs": True}])
def test_a_team_of_one_gets_the_updates_of_plain_ppo(fields):
    plain, team = (jppo.make_train(tiny(**fields), env=x)(KEY) for x in (Walk(), Alone(Walk())))
    assert_close(team.state.learner, plain.state.learner, 1e-6)
    assert_close(team.metrics, plain.metrics, 1e-6)


def test_each_agent_is_a_column_and_a_death_is_told_from_the_time_limit():
    ppo, state, rollout = collected(Crew(np.nan))
    valid = np.tile(PRESENT, (2, 4))
    assert_same(rollout.valid, valid)
    assert_same(rollout.rewards, valid * np.tile([1, 10, 100], 4))
    assert np.argwhere(rollout.terminated[:4, :3]).tolist() == [[1, 0]]
    assert np.argwhere(rollout.truncated[:4, :3]).tolist() == [[3, 1], [3, 2]]
    final = rollout.obs[3, 1:3] + np.array([1, 0])
    assert_close(rollout.next_values[3, 1:3], ppo.act(state, final, KEY).value)
    assert rollout.next_values[1, 0] == 0


def test_absent_agents_enter_no_loss_and_no_statistic():
    config = tiny(normalize_obs=True, central_critic=True, memory="gru", memory_size=4)
    config = config.replace(memory_feedback=True, num_steps=6, total_timesteps=72)
    clean, wild = (jppo.make_train(config, env=Crew(junk))(KEY) for junk in (0.0, np.nan))
    assert_same(wild.state.learner, clean.state.learner)
    assert_same(wild.metrics, clean.metrics)
    seen = clean.state.learner.statistics.obs["observation"]
    assert int(seen.count) == 4 * np.tile(PRESENT, (5, 1))[:18].sum()


def test_steps_and_episodes_are_the_environments_and_a_return_is_the_mean_over_agents():
    config = tiny(num_steps=3, total_timesteps=48, info_keys=["time:last", "pay:sum", "time"])
    result = jppo.make_train(config, env=Crew(np.nan))(KEY)
    metrics, mean_return = result.metrics, (2 + 30 + 400) / 3
    assert int(result.state.learner.steps) == 48
    assert metrics["episodes"].tolist() == [0, 4, 4, 4]
    expected = {"return": mean_return, "length": 4, "last/time": 4, "sum/pay": 50.5 + 37 + 2 * 55}
    for name, value in expected.items():
        assert_close(metrics[f"episode_{name}"][1:], np.full(3, value))
    found = jppo.evaluate(result, 2)
    assert (found.mean_return, found.mean_length) == (mean_return, 4)
    assert found.agent_returns.tolist() == [[2, 30, 400]] * 2


def test_one_agents_fault_drops_the_episode_of_all():
    class Breaking(Crew):
        def step(self, key, before, actions):
            obs, state, rewards, *rest = super().step(key, before, actions)
            is_bad = (before[0] == 2) & (before[1] < 0.5)
            return obs, state, rewards | {"late": jnp.where(is_bad, jnp.nan, 10)}, *rest

    ppo, state, rollout = collected(Breaking(), num_envs=16)
    is_bad = np.asarray(rollout.obs[0, 2::3, 1] < 2.5)
    assert 0 < is_bad.sum() < 16
    assert_same(rollout.dropped[2].reshape(16, 3)[:, 1:], np.tile(is_bad[:, None], 2))
    assert_same(rollout.obs[3, 2::3, 0] == 2, is_bad)  # the time is 0 again
    _, metrics = ppo.train_step(state)
    assert metrics["dropped_episodes"] == (rollout.dropped & rollout.ended)[:, 2::3].sum()
    assert (metrics["skipped_updates"], metrics["episode_return"]) == (0, 144)


def test_a_central_critic_sees_all_observations_and_the_actor_does_not():
    ppo, state, rollout = collected(Crew(np.nan), central_critic=True, agent_id=True)
    obs = jax.tree.map(lambda x: x[2, :3], rollout.obs)
    assert obs["agent_id"].tolist() == [0, 1, 2]
    assert_same(obs["world_state"][1], np.append([0, 0], obs["observation"][1:]))
    one, other = (
        ppo.act(state, obs | {"world_state": obs["world_state"] + x}, KEY) for x in (0, 1)
    )
    assert_same(one.log_prob, other.log_prob)
    assert (one.value != other.value).all()


def test_a_central_critic_prefers_the_state_of_the_world():
    class Mapped(Crew):
        def world_state(self, state):
            return {"clock": 7 * state[:1]}

    *_, rollout = collected(Mapped(), central_critic=True)
    assert rollout.obs["world_state"]["clock"][:4, 2, 0].tolist() == [0, 7, 14, 21]
    assert collected(Mapped())[2].obs.shape == (8, 12, 2)


@pytest.mark.parametrize("memory", ["gru", "transformer"])
def test_each_agent_has_a_memory_of_its_own(memory):
    fields = {"memory": memory, "memory_size": 4, "memory_feedback": True, "num_steps": 6}
    ppo, state, rollout = collected(Crew(), chunk_length=3, learning_rate=0, **fields)
    history, values = None, []
    for t in range(1, 4):  # the episode of `late`, by itself
        decision = ppo.act(state, rollout.obs[t, 1:2], KEY, history)
        history = decision.history.replace(last_action=rollout.actions[t, 1:2])
        history = history.observe(reward=10.0, ended=False)
        values.append(decision.value[0])
    assert_close(rollout.values[1:4, 1], np.array(values))
    for _ in range(2):
        state, metrics = ppo.train_step(state)
        assert metrics["approx_kl"] < 1e-10


def test_agents_with_unlike_spaces_are_padded_masked_and_told_apart():
    config = tiny(total_timesteps=2048, num_envs=8, learning_rate=0.01)
    ppo, _, rollout = collected(Unlike())
    assert ppo.config.agent_id is True
    obs = jax.tree.map(lambda x: x[0, :2], rollout.obs)
    coin = obs["observation"][1, 2]
    assert obs["observation"].tolist() == [[1 - coin, coin, 0], [5, 6, coin]]
    assert obs["action_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert (rollout.actions[:, ::2].max(), rollout.actions[:, 1::2].max()) == (1, 3)
    policy = jppo.make_train(config, env=Unlike())(KEY).policy
    actions, _ = policy.act({"large": np.array([5, 6, 1]), "small": 1})
    assert actions == {"large": 3, "small": 1}
    assert list(policy.act({"small": 0})[0]) == ["small"]


def test_each_agent_gets_a_box_action_of_its_own_shape_and_bounds():
    env = Unlike(spaces.Box(0, 0.25, ()), spaces.Box(-1, 1, (2, 2)))
    ppo, state, rollout = collected(env, init_std=3)
    samples = np.asarray(rollout.actions).reshape(8, 4, 2, 4)
    expected = np.stack(
        [samples[:, :, 0, 0].clip(0, 0.25), samples[:, :, 1].clip(-1, 1).sum(-1)], -1
    )
    assert_close(rollout.rewards, expected.reshape(8, 8))
    actions, _ = ppo.policy(state).act({"small": 0, "large": np.zeros(3)}, key=KEY)
    assert all(np.asarray(x) in env.action_spaces[name] for name, x in actions.items())


def test_an_algorithm_sees_each_agents_own_info_and_next_observation():
    algorithm = jppo.Algorithm(needs=("info/pay", "info/time", "next_obs"))
    ppo = jppo.make_ppo(tiny(), env=Crew(), algorithm=algorithm)
    _, rollout = ppo.collect(ppo.init(KEY))
    assert rollout.info["pay"][1, :3].tolist() == [1, 10, 100]
    assert rollout.info["time"][1, :3].tolist() == [2, 2, 2]
    assert rollout.next_obs[3, 1:3, 0].tolist() == [5, 6]


def test_the_parameters_of_a_team_can_be_randomized():
    class Paid(Crew):
        default_params = {"pay": 1.0}  # noqa: RUF012

        def reset(self, key, params):
            return super().reset(key)

        def step(self, key, state, actions, params):
            obs, state, _, *rest = super().step(key, state, actions)
            return obs, state, params["pay"], *rest

    def randomize(key, params, progress):
        return {"pay": jax.random.uniform(key, minval=2, maxval=3)}

    ppo = jppo.make_ppo(tiny(), env=Paid(), randomize=randomize)
    rewards = ppo.collect(ppo.init(KEY))[1].rewards[1].reshape(4, 3)
    # The first agent leaves here, and is paid for the two steps that follow too.
    assert_close(rewards, rewards[:, 2:] * np.array([1 + 0.995 + 0.995**2, 1, 1]))
    assert differ(rewards[0], rewards[1])


def changed(**members):
    return type("Changed", (Crew,), members)()


def step_with(index, value):
    def step(self, *args):
        outputs = list(Crew.step(self, *args))
        outputs[index] = value
        return tuple(outputs)

    return changed(step=step)


@pytest.mark.parametrize(
    ("env", "fields", "message"),
    [
        (changed(action_spaces={"early": TWO}), {}, "Each agent needs one of each"),
        (changed(action_spaces=TWO), {}, "action_spaces must be a dict"),
        (Unlike(TWO, VECTOR), {}, "all Discrete, or all Box"),
        (step_with(0, {"early": jnp.zeros(2)}), {}, "observations must be a dict with an entry"),
        (step_with(0, dict.fromkeys(Crew.names, jnp.zeros(3))), {}, "observation of early has"),
        (step_with(2, jnp.zeros(3)), {}, "reward has shape .3,., but must be a dict by agent"),
        (step_with(3, {"late": False}), {}, "terminated must be a dict with an entry"),
        (Crew(), {"opponent_pool": 2}, "opponent_pool has no effect here"),
        (Crew(), {"central_critic": True, "shared_torso": True}, "needs shared_torso=False"),
        (Walk(), {"central_critic": True}, "it needs agents that act at once"),
        (Walk(), {"agent_id": True}, "it needs agents that act at once"),
    ],
)
def test_mistakes_are_named(env, fields, message):
    with pytest.raises(ValueError, match=message):
        jppo.make_ppo(tiny(**fields), env=env)


def test_check_env_knows_a_team(recwarn):
    jppo.check_env(Crew(np.nan))
    assert not recwarn.list
    with pytest.raises(ValueError, match="rewards that are NaN"):
        jppo.check_env(step_with(2, jnp.nan))
    with pytest.raises(ValueError, match="no agent is present"):
        jppo.check_env(changed(present=lambda self, state: dict.fromkeys(Crew.names, False)))
