"""A plain function wherever a policy is taken."""

import gymnasium
import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.cli import main
from tests.toys import assert_close, tiny


class Count:
    """It shows the time, pays the action, and forbids the action 2 from the third step on."""

    observation_space, action_space, max_episode_steps = gym.Discrete(9), gym.Discrete(3), 4

    def reset(self, key):
        return 0, 0

    def step(self, key, time, action):
        return time + 1, time + 1, action, False, False, {}

    def action_masks(self, time):
        return jnp.array([True, True, time < 2])


class PythonCount(gymnasium.Env):
    observation_space, action_space = gym.Discrete(9), gym.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, action, False, self.time == 4, {}

    def action_masks(self):
        return np.array([True, True, self.time < 2])


class Nim:
    observation_space, action_space, num_players = gym.Discrete(13), gym.Discrete(3), 2

    def reset(self, key):
        return 9, (9, 0)

    def step(self, key, state, action):
        stones, seat = jnp.maximum(state[0] - 1 - action, 0), state[1]
        rewards = (stones == 0) * jnp.where(jnp.arange(2) == seat, 1, -1)
        return stones, (stones, 1 - seat), rewards, stones == 0, False, {}

    def seat_to_move(self, state):
        return state[1]


def perfect(stones):
    return max(stones % 4 - 1, 0)


def balance(obs):
    return int(obs[2] + 0.5 * obs[3] > 0)


class Log:
    def __init__(self):
        self.seen = []

    def reset(self):
        self.seen.append("start")

    def __call__(self, obs):
        self.seen.append(obs)
        return 1


BOTH = pytest.mark.parametrize("env", [Count(), PythonCount], ids=["jax", "python"])


@BOTH
def test_the_mask_and_a_state_for_each_episode(env):
    def traced(obs, mask, state=0):
        return jnp.where(mask[2], 2, state % 2), state + 1

    def plain(obs, mask, state=None):
        return 2 if mask[2] else len(state) % 2, [*(state or []), obs]

    for function in (traced, plain):
        assert jppo.evaluate(function, 20, env=env).returns.tolist() == 20 * [2 + 2 + 0 + 1]


@BOTH
def test_a_function_that_remembers_gets_each_step_once_and_in_order(env):
    data = jppo.record(log := Log(), 3, env=env, max_steps=3)
    assert log.seen == 3 * ["start", 0, 1, 2]
    assert {type(x) for x in log.seen} == {str, int}
    assert np.asarray(data.ended).tolist() == 3 * [False, False, True]


def test_its_own_dice_and_the_key_differ_from_step_to_step():
    rng = np.random.default_rng(0)
    for function in (lambda obs: rng.integers(2), lambda obs, key: jax.random.bernoulli(key)):
        assert set(jppo.evaluate(function, 100, env=Count()).returns.tolist()) == {0, 1, 2, 3, 4}


@BOTH
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda obs: 2, r"<lambda> gave the illegal action 2 in .+: the legal ones are \[0, 1\]"),
        (lambda obs: int(obs) - 1, r"the illegal action -1"),
        (lambda obs: 0.5, "gave an action that is float.+holds integers"),
        (lambda obs: None, "must be an array of numbers; got None"),
        (lambda obs, gain: 0, "must take an observation, and may also take mask, key, state"),
    ],
)
def test_a_wrong_action_is_named(env, function, message, caplog):
    with pytest.raises(ValueError, match=message):
        jppo.evaluate(function, 2, env=env)
    assert not caplog.records


def test_compiled_or_not_it_plays_the_episodes_of_a_seed():
    def traced(obs):
        return obs[2] > 0

    found = [jppo.evaluate(f, 6, env="CartPole-v1") for f in (traced, lambda x: int(traced(x)))]
    assert_close(*found)
    assert len(set(found[0].returns.tolist())) > 1


def test_a_list_is_as_long_as_it_is_and_a_box_is_clipped():
    class Jobs(gymnasium.Env):
        observation_space, action_space = gym.Sequence(gym.Box(0, 9, (1,))), gym.Box(0, 5, (1,))

        def reset(self, *, seed=None, options=None):
            return (np.float32([3]), np.float32([4])), {}

        def step(self, action):
            return (), action[0], True, False, {}

    gymnasium.register("Jobs-v0", Jobs)
    config = jppo.Config(env="gymnasium/Jobs-v0", max_items=5)
    for function, paid in ((lambda jobs: len(jobs), 2), (sum, 5)):
        assert jppo.evaluate(function, 2, env=config).returns.tolist() == [paid, paid]


def test_in_a_game_it_takes_either_seat():
    found = jppo.evaluate(perfect, 4, env=Nim(), opponent=lambda stones, agent: agent)
    assert found.outcomes.tolist() == [1, 1, 1, 1]
    assert jppo.evaluate(perfect, 4, env=Nim(), opponent=perfect).outcomes.tolist() == 2 * [1, -1]


@pytest.mark.slow
def test_a_sweep_is_evaluated_against_it():
    result = jppo.run_sweep(
        tiny(), seeds=2, env=Nim(), eval_opponent=perfect, eval_every=128, progress=False
    )
    assert result.metrics["eval_win_rate"].shape == (2, 4)
    assert (result.metrics["eval_loss_rate"][:, -1] >= 0.5).all()


def by_parity(obs, mask, state=0):
    return (2 if mask[2] else int(state) % 2), state + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "teacher", "devices"),
    [
        (Count(), by_parity, 2),
        (PythonCount, lambda obs: jnp.array([2, 2, 0, 1])[obs], 1),
    ],
)
def test_a_student_learns_its_actions(env, teacher, devices, tmp_path):
    config = tiny(num_steps=6, total_timesteps=960, learning_rate=0.02, num_devices=devices)
    algorithm = jppo.algorithms.distill(teacher)
    result = jppo.run(config, env=env, algorithm=algorithm, out=tmp_path, progress=False)
    assert np.ravel(jppo.record(result, 1, env=env, greedy=True).actions).tolist() == [2, 2, 0, 1]
    assert result.metrics["policy_loss"][-1] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda obs: 2, "the illegal action 2"),
        (lambda obs, seen=[]: seen.append(0) or len(seen) // 4 % 2, "remembers its calls"),
        (lambda obs, state=0: (0, state + 0.5), "Start a real number at 0.0"),
    ],
)
def test_a_teachers_mistake_stops_the_training(teacher, message):
    with pytest.raises(jppo.InputError, match=message):
        jppo.make_train(tiny(), env=Count(), algorithm=jppo.algorithms.distill(teacher))(
            jax.random.key(0)
        )


@pytest.mark.slow
def test_the_command_line_evaluates_distils_plots_and_compares_it(tmp_path, capsys):
    rule, out = f"{__name__}:balance", str(tmp_path / "student")
    main(["eval", rule, "--env", "CartPole-v1", "--env-kwargs", '{"max_steps_in_episode": 70}'])
    assert "Mean return 70 " in capsys.readouterr().out
    main(["distill", rule, "--env", "CartPole-v1", "--total-timesteps", "20480", "--out", out])
    assert jppo.evaluate(out, 8).mean_return > 400
    main(["compare", out, "--baselines", '{"rule": 1}', "--baseline", "rule"])
    assert "Given as scores, and taken as exact: rule" in capsys.readouterr().out
    rows = jppo.compare(out, baselines={"rule": 1000}, baseline="rule").rows
    assert [(x["algorithm"], x["iqm"] == 1000) for x in rows] == [
        ("rule", True),
        ("distill", False),
    ]
    assert rows[1]["improvement"] == 0
    figure = jppo.plot(out, baselines={"rule": jppo.evaluate(balance, 2, env="CartPole-v1")})
    assert list(figure.axes[0].lines[-1].get_ydata()) == [500, 500]


@pytest.mark.slow
def test_a_person_plays_against_a_run(tmp_path, capsys, monkeypatch):
    jppo.run(tiny(), env=Nim(), out=tmp_path, progress=False)
    words, typed = ["play", str(tmp_path), "--env", f"{__name__}:Nim"], iter(["7", "x"])

    def answer(prompt):
        seen = capsys.readouterr().out
        shown.append(seen)
        return next(typed, None) or str(
            perfect(int("".join(shown).rpartition("sees ")[2].split()[0]))
        )

    shown = list[str]()
    monkeypatch.setattr("builtins.input", answer)
    main(words)
    assert "'x' is not a legal move" in "".join(shown)
    assert "You win." in capsys.readouterr().out
    main([*words, "--watch"])
    assert "Seat 1 plays" in capsys.readouterr().out
