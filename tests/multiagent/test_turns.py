"""Games of turns: who is credited with what, across rollouts, with memories and with snapshots."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.ppo import stages
from jppo.ppo.minibatches import minibatch_order
from tests.agent_toys import Nim, Scripted, random_scripts
from tests.toys import assert_close, assert_same, differ, shaken, tiny, with_learner

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
THREE_MOVES = [(0, [0, 0]), (1, [0, 0]), (0, [1, -1])]


def rollouts(ppo, state, count):
    found = []
    for _ in range(count):
        state, rollout = ppo.collect(state)
        found.append(jax.device_get(rollout))
    return state, found


def steps_of(found, column, *names):
    """A column's valid rows, over all the rollouts."""
    parts = [
        jax.tree.map(lambda x, r=r: x[r.valid[:, column], column], [getattr(r, n) for n in names])
        for r in found
    ]
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


@pytest.mark.parametrize(("gamma", "expected"), [(1, [1, -1, 1]), (0.9, [0.9, -1, 1])])
def test_the_targets_of_three_moves(gamma, expected):
    def prepare(agent, rollout, key):
        return rollout, stages.advantages(agent, rollout)[1], {}

    algorithm = jppo.Algorithm(init=lambda *_: jnp.zeros((3, 2)), prepare=prepare)
    config = tiny(num_envs=1, num_steps=3, num_minibatches=1, gamma=gamma, gae_lambda=1)
    ppo = jppo.make_ppo(config, env=Scripted(THREE_MOVES), algorithm=algorithm)
    targets = ppo.train_step(shaken(ppo.init(KEY)))[0].learner.extras
    assert_close(targets[[0, 0, 1], [0, 1, 0]], np.array(expected))


@pytest.mark.parametrize(("players", "num_steps", "limit"), [(2, 1, None), (3, 5, None), (2, 4, 3)])
def test_every_move_is_one_step_of_its_seat_whatever_the_rollouts(players, num_steps, limit):
    env = Scripted(*random_scripts(players), limit=limit)
    config = tiny(num_steps=num_steps, num_minibatches=1)
    ppo = jppo.make_ppo(config, env=env, algorithm=jppo.Algorithm(needs="next_obs"))
    start = shaken(ppo.init(KEY))
    end, found = rollouts(ppo, start, 40 // num_steps)
    assert (
        sum(r.valid.sum() for r in found) + end.collector.source.open_moves.is_open.sum() == 4 * 40
    )

    names = ("obs", "rewards", "terminated", "truncated", "next_obs", "values", "next_values")
    for column in range(4 * players):
        obs, *rest = steps_of(found, column, *names)
        rewards, terminated, truncated, next_obs, values, next_values = rest
        seat, times = column % players, obs["observation"].astype(int)
        assert (obs["player"] == seat).all()
        assert_close(values, ppo.act(start, obs, KEY).value)
        for i, (game, time) in enumerate(times):
            script = env.scripts[game]
            length = min(len(script), limit or 99)
            later = [t for t in range(time + 1, length) if script[t][0] == seat]
            closes = later[0] if later else length
            assert rewards[i] == sum(paid[seat] for _, paid in script[time:closes])
            assert terminated[i] == (closes == len(script))
            assert truncated[i] == (closes == limit)
            assert next_obs["observation"][i].tolist() == [game, closes]
            if later and i + 1 < len(times):
                assert times[i + 1].tolist() == [game, closes]
        has_own = next_obs["player"] == seat  # at a time limit, the others keep their last value
        expected = np.where(has_own, ppo.act(start, next_obs, KEY).value, values)
        assert_close(next_values, np.where(terminated, 0, expected))


def test_games_are_counted_whole_with_the_mean_return_of_their_seats():
    env = Scripted([(0, [1, 4, 0]), (0, [0, 0, 0]), (1, [2, 0, 5])])
    config = tiny(num_steps=2, total_timesteps=24, info_keys=["one:sum"])
    result = jppo.make_train(config, env=env)(KEY)
    assert int(result.state.learner.steps) == 24
    assert result.metrics["episodes"].tolist() == [0, 4, 4]
    for name, value in {"return": 4, "length": 3, "sum/one": 3}.items():
        assert result.metrics[f"episode_{name}"][1:].tolist() == [value] * 2


def test_the_reward_scale_does_not_depend_on_where_rollouts_end():
    env = Scripted(*random_scripts(2, 1))
    halved = jppo.Algorithm(prepare=lambda _, x, key: (x.replace(rewards=x.rewards / 2), None, {}))
    total = 4 * 4 * len(env.scripts[0])
    whole, cut = (
        jppo.make_train(tiny(num_steps=n, total_timesteps=total), env=env, algorithm=halved)(KEY)
        for n in (total // 4, 2)
    )
    assert_close(cut.state.learner.statistics.returns, whole.state.learner.statistics.returns)


@pytest.mark.parametrize("fields", [{}, {"memory": "gru", "memory_size": 2, "chunk_length": 2}])
def test_each_epoch_has_every_step_once_and_little_padding(fields):
    config = tiny(**fields)
    ppo = jppo.make_ppo(config, env=Scripted(*random_scripts(3)))
    state, found = rollouts(ppo, ppo.init(KEY), 6)
    length = config.chunk_length or 1
    for rollout in found:
        agent = ppo._trainer.agent(state).with_steps(rollout)
        order = minibatch_order(agent, KEY, rollout).reshape(2, -1)
        real = np.flatnonzero(rollout.valid.reshape(-1, length, 12).any(axis=1))
        assert order.shape[1] * length <= 4 * (8 + 2 * length)
        for epoch in order.tolist():
            assert len(set(epoch)) == len(epoch)
            assert set(real) <= set(epoch)


@pytest.mark.parametrize("pool", [{}, {"opponent_pool": 3}])
def test_each_seat_has_a_memory_of_its_own_moves_and_rewards(pool):
    fields = {"memory": "gru", "memory_size": 4, "memory_feedback": True, "chunk_length": 2}
    config = tiny(num_steps=4, learning_rate=0, normalize_obs=False, **fields, **pool)
    ppo = jppo.make_ppo(config, env=Scripted(*random_scripts(3)))
    state = start = shaken(ppo.init(KEY))
    _, found = rollouts(ppo, start, 8)
    for column in range(3):
        obs, *rest = steps_of(found, column, "obs", "actions", "rewards", "ended", "values")
        history = None
        for i, (action, reward, ended, value) in enumerate(zip(*rest, strict=True)):
            decision = ppo.act(start, jax.tree.map(lambda x, i=i: x[i : i + 1], obs), KEY, history)
            assert_close(value, decision.value[0])
            history = decision.history.replace(last_action=action[None])
            history = history.observe(reward=reward, ended=ended)
    for _ in range(8):  # learning replays what acting saw
        state, metrics = ppo.train_step(state)
        assert metrics["approx_kl"] < 1e-10


def test_a_fault_drops_the_game_for_every_seat():
    env = Scripted([(0, [0, 0]), (1, [0, 0]), (0, [0, np.nan]), (1, [1, 1])], THREE_MOVES)
    ppo = jppo.make_ppo(tiny(num_steps=6), env=env)
    state, rollout = ppo.collect(ppo.init(KEY))
    is_broken = rollout.obs["observation"][..., 0] == 0
    assert_same(rollout.dropped[rollout.valid], is_broken[rollout.valid])
    _, metrics = ppo.learn(state, rollout)
    assert 0 < metrics["dropped_episodes"] == 8 - metrics["episodes"]
    assert (metrics["skipped_updates"], metrics["episode_return"]) == (0, 0)


def test_self_play_solves_nim_even_with_one_move_for_each_rollout():
    config = tiny(num_envs=64, num_steps=1, total_timesteps=20_000, learning_rate=3e-3)
    found = jppo.evaluate(jppo.make_train(config, env=Nim())(KEY), 200)
    assert found.rates(seat=0) == {"win_rate": 1, "draw_rate": 0, "loss_rate": 0}
    assert 0.3 < found.rates(seat=1)["win_rate"] < 1


def always(params, action):
    return params | {"policy": {**params["policy"], "bias": 99.0 * jax.nn.one_hot(action, 2)}}


@pytest.mark.parametrize("devices", [1, 2])
def test_snapshots_take_seats_and_their_moves_are_not_learned_from(devices):
    class Counting(Scripted):
        """Pays each seat the other's action."""

        def step(self, key, before, action):
            obs, state, _, *rest = super().step(key, before, action)
            return obs, state, action * (jnp.arange(2) != self.seat_to_move(before)), *rest

    env = Counting([(0, [0, 0]), (1, [0, 0]), (0, [0, 0]), (1, [0, 0])])
    config = tiny(num_envs=8, num_steps=200, total_timesteps=1600, num_devices=devices)
    ppo = jppo.make_ppo(config.replace(opponent_pool=3, opponent_rate=0.75), env=env)
    state = ppo.init(KEY)
    params, pool = state.learner.params, state.learner.source
    slots = jax.tree.map(lambda *x: jnp.stack(x), *(always(params, x) for x in (0, 1, 0)))
    state = with_learner(state, params=always(params, 0), source=pool.replace(params=slots))
    _, rollout = ppo.collect(state)
    assert not rollout.actions[rollout.valid].any()
    is_paid = (rollout.rewards > 0).any(axis=0).reshape(8, 2)
    assert is_paid.tolist() == [[i % 3 == 1] * 2 for i in range(8)]
    # Of 400 games, 294 are expected against a snapshot, with a standard deviation of 8.6.
    assert 260 < (1600 - rollout.valid.sum()) / 2 < 328


def test_each_snapshot_replaces_the_oldest():
    config = tiny(opponent_pool=2, snapshot_every=33, normalize_obs=True, total_timesteps=320)
    ppo = jppo.make_ppo(config, env=Scripted(THREE_MOVES))
    states = [ppo.init(KEY)]
    for _ in range(7):
        states.append(ppo.train_step(states[-1])[0])
    for updates, held in {1: (0, 0), 2: (0, 2), 5: (4, 2), 7: (4, 6)}.items():
        pool = states[updates].learner.source
        expected = [(states[i].learner.params, states[i].learner.statistics.obs) for i in held]
        assert_same(
            (pool.params, pool.obs_moments), jax.tree.map(lambda *x: np.stack(x), *expected)
        )
    assert differ(states[4].learner.params, states[6].learner.params)


@pytest.mark.parametrize(
    ("members", "fields", "message"),
    [
        ({"num_players": 3}, {}, "a number for each of its 3 seats"),
        ({"num_players": None}, {}, "num_players must be"),
        ({}, {"central_critic": True}, "it needs agents that act at once"),
        ({}, {"opponent_pool": 5}, "opponent_pool=5 needs at least that many"),
        ({}, {"opponent_rate": 0.2}, "it needs an opponent_pool"),
    ],
)
def test_mistakes_are_named(members, fields, message):
    with pytest.raises(ValueError, match=message):
        jppo.make_ppo(tiny(**fields), env=type("Changed", (Nim,), members)())


def test_check_env_knows_a_game(recwarn):
    jppo.check_env(Nim())
    assert not recwarn.list
    with pytest.raises(ValueError, match=r"\['player'\] runs from"):
        jppo.check_env(type("Changed", (Nim,), {"seat_to_move": lambda _, state: state[1] + 1})())
