"""What an agent is paid while it is out of the game belongs to its last action."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jppo
from jppo.runs.storage.arrays import from_arrays, to_arrays
from tests.agent_toys import TWO, VECTOR, Crew, Scripted, random_scripts
from tests.toys import assert_close, assert_same, shaken, tiny

KEY = jax.random.key(0)
MEMORY = {"memory": "gru", "memory_size": 4, "memory_feedback": True}


class Pension:
    """`old` leaves in step 3 of 8, and `young` joins after step 1. Step t pays them all t."""

    names = ("old", "steady", "young")
    observation_spaces, action_spaces = dict.fromkeys(names, VECTOR), dict.fromkeys(names, TWO)

    def reset(self, key):
        state = jnp.array([0.0, jax.random.uniform(key)])
        return {name: state + i for i, name in enumerate(self.names)}, state

    def step(self, key, state, actions):
        state = state.at[0].add(1)
        obs = {name: state + i for i, name in enumerate(self.names)}
        return obs, state, state[0], state[0] >= 8, False, {"cost": 1.0}

    def present(self, state):
        return {"old": state[0] < 3, "steady": True, "young": state[0] >= 1}


class Sacrifice:
    """`hero` may leave at once, which costs it 1. Five steps later both are then paid 10."""

    names = ("hero", "friend")
    observation_spaces = dict.fromkeys(names, spaces.Discrete(7))
    action_spaces, pays_absent_agents = dict.fromkeys(names, TWO), True

    def reset(self, key):
        return dict.fromkeys(self.names, 0), (0, False)

    def step(self, key, state, actions):
        leaves = (state[0] == 0) & (actions["hero"] == 1)
        time, has_left = state[0] + 1, state[1] | leaves
        prize = 10.0 * (has_left & (time == 6))
        rewards = {"hero": prize - leaves, "friend": prize}
        terminated = {"hero": has_left | (time == 6), "friend": time == 6}
        return dict.fromkeys(self.names, time), (time, has_left), rewards, terminated, False, {}


def updates(env, count, algorithm=None, **fields):
    """Each update's rollout and metrics, under weights that stay as they are."""
    config = tiny(**{"learning_rate": 0, "gamma": 0.5, "num_devices": 1} | fields)
    ppo = jppo.make_ppo(config, env=env, algorithm=algorithm)
    state, found = shaken(ppo.init(KEY)), []
    for _ in range(count):
        state, rollout = ppo.collect(state)
        state, metrics = ppo.learn(state, rollout)
        found.append((rollout, metrics))
    assert int(state.learner.steps) == count * config.batch_size
    return zip(*found, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("num_steps", [8, 2])
def test_the_last_step_gets_the_discounted_pay_wherever_the_rollouts_end(num_steps):
    algorithm = jppo.Algorithm(needs="info/cost:sum")
    rollouts, metrics = updates(Pension(), 16 // num_steps, algorithm, num_steps=num_steps)
    steps = [(x.obs[..., 0], x.rewards, x.terminated, x.info["cost:sum"]) for x in rollouts]
    valid, *columns = map(np.concatenate, ([x.valid for x in rollouts], *zip(*steps, strict=True)))
    pension = sum(t * 0.5 ** (t - 3) for t in range(3, 9))
    expected = [[0, 1, 2], [1, 2, pension], [0, 0, 1], [1, 2, 3]]
    assert_close(np.array([x[valid[:, 0], 0] for x in columns]), np.tile(expected, 2))
    assert not np.concatenate([x.rewards for x in rollouts])[~valid].any()
    returns = {name: x for name, x in metrics[-1].items() if name.startswith("episode_return")}
    own = {"/old": 36, "/steady": 36, "/young": 35, "": 107 / 3}
    assert_close(returns, {f"episode_return{name}": x for name, x in own.items()})


@pytest.mark.slow
@pytest.mark.parametrize("num_steps", [5, 2])
def test_at_a_time_limit_the_last_step_bootstraps_from_those_with_the_same_reward(num_steps):
    env = type("Limited", (Pension,), {"max_episode_steps": 5})()
    rollouts, _ = updates(env, -(-5 // num_steps), num_steps=num_steps)
    last, (row, limit) = rollouts[-1], (2, 4) if num_steps == 5 else (0, 0)
    assert (last.rewards[row, 0], last.truncated[row, 0], last.terminated[row, 0]) == (6.25, 1, 0)
    assert_close(last.next_values[row, 0], 0.5**2 * last.next_values[limit, 1:3].mean())
    assert last.next_values[row, 0] != 0


def test_an_evaluation_counts_the_pay_of_those_that_have_left():
    ppo = jppo.make_ppo(tiny(), env=Pension())
    found = jppo.evaluate(ppo.policy(ppo.init(KEY)), 2)
    assert found.agent_returns.tolist() == [[36, 36, 35]] * 2


@pytest.mark.slow
def test_a_sacrifice_is_learned_though_every_rollout_ends_before_its_prize():
    config = tiny(num_envs=32, num_steps=3, total_timesteps=96 * 40, learning_rate=0.01)
    result = jppo.make_train(config.replace(num_devices=1), env=Sacrifice())(KEY)
    assert result.metrics["episode_return/hero"][-1] > 8
    assert result.policy.act({"hero": 0, "friend": 0})[0]["hero"] == 1


def test_entries_by_agent_are_no_pay_unless_the_environment_says_so():
    ppo = jppo.make_ppo(tiny(num_devices=1), env=Crew(junk=1000.0))
    state, rollout = ppo.collect(ppo.init(KEY))
    assert (rollout.rewards.max(), state.collector.source.open_moves) == (100, None)


def test_a_checkpoint_from_before_late_pay_has_no_open_step_and_keeps_its_returns():
    like = jax.eval_shape(jppo.make_ppo(tiny(**MEMORY), env=Pension()).init, KEY)
    now = to_arrays(jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like))
    old = {name: x for name, x in now.items() if "open_moves" not in name}
    del old["collector.source.episode_sums.returns"]
    old["collector.totals.episode_return"] = np.arange(12.0)
    found = from_arrays(old, like).collector
    assert not found.source.open_moves.is_open.any()
    assert_same(found.source.episode_sums.returns, np.arange(12.0).reshape(4, 3))
    assert_same(to_arrays(from_arrays(now, like)), now)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [Pension(), Scripted(*random_scripts(2))], ids=["late pay", "game of turns"]
)
def test_a_step_that_has_waited_keeps_its_memory_and_its_teachers(env):
    fields = MEMORY | {"num_steps": 2, "chunk_length": 2, "num_minibatches": 1}
    fields["normalize_obs"] = False  # or the statistics would move away from the twin's
    ppo = jppo.make_ppo(tiny(**fields), env=env)

    def prepare(agent, rollout, key):
        teachers = rollout.references["twin"].log_prob(rollout.actions)
        return rollout, None, {"gap": agent.mean(jnp.abs(teachers - rollout.log_probs))}

    twin = ppo.policy(shaken(ppo.init(KEY)))
    algorithm = jppo.Algorithm(references={"twin": twin}, prepare=prepare)
    _, metrics = updates(env, 8, algorithm, **fields)
    assert max(x["approx_kl"] for x in metrics) < 1e-10
    assert max(x["gap"] for x in metrics) < 1e-6


@pytest.mark.slow
def test_a_fault_drops_the_step_that_waits_for_its_pay():
    class Breaking(Pension):
        def step(self, key, state, actions):
            obs, state, reward, *rest = super().step(key, state, actions)
            return obs, state, jnp.where(state[0] == 5, jnp.nan, reward), *rest

    (_, second), metrics = updates(Breaking(), 2, num_steps=4)
    assert_same(second.dropped[0], np.ones(12, bool))
    assert second.obs[0, 0, 0] == 2
    assert (metrics[1]["dropped_episodes"], metrics[1]["skipped_updates"]) == (4, 0)


@pytest.mark.slow
def test_waiting_steps_are_the_same_on_two_devices_and_after_a_resume(tmp_path):
    config = tiny(num_steps=2, num_minibatches=1, total_timesteps=48, **MEMORY)
    options = {"env": Pension(), "progress": False, "out": tmp_path}
    jppo.run(config.replace(num_devices=2), callback=lambda row: row["step"] == 16, **options)
    resumed = jppo.run(config.replace(num_devices=2), resume=True, **options)
    whole = jppo.make_train(config.replace(num_devices=1), env=Pension())(jax.random.key(0))
    assert_close(resumed.state, whole.state)
