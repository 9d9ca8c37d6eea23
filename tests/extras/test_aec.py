"""The protocol of PettingZoo's AEC environments: who moves, who is paid what, and how games end."""

import functools

import jax
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.utils import wrappers

from jppo.envs.spaces import outline
from jppo.hosted.games import Games
from tests.extras.aec_toys import NAMES, VECTOR, Script
from tests.toys import assert_same

PLAIN = [(1, [1, 2, 3], "", ""), (1, [0, 0, 0], "", ""), (0, [4, 0, 5], "", "")]
WON = [*PLAIN, (2, [6, 7, 8], "abc", "")]


def opened(*envs, info_keys=()):
    games = Games("game", list(envs), info_keys, is_ours=True)
    games.inspect(True)
    return games


def played(env, moves, action=0, **options):
    """The first observation, and the fields of the steps over time."""
    games = opened(env, **options)
    first = jax.tree.map(lambda x: x[0], games.reset(0))
    steps = [games.step(jax.tree.map(lambda x: np.array([x]), action), False) for _ in range(moves)]
    names = ("obs", "final_obs", "reward", "terminated", "truncated", "faulty", "is_out", "info")
    rows = [{name: getattr(step, name) for name in names} for step in steps]
    return first, jax.tree.map(lambda *x: np.concatenate(x), *rows)


class Lingers(Script):
    def leave(self, action):
        pass


class Vanishes(Script):
    def step(self, action):
        super().step(action)
        self.agents = [a for a in self.agents if not (self.terminations[a] or self.truncations[a])]


STYLES = [
    Script,
    functools.partial(Script, deads_first=False),
    functools.partial(Script, clears_sums=False),
    Lingers,
    functools.partial(Vanishes, deads_first=False),
    lambda *args, **kwargs: wrappers.OrderEnforcingWrapper(Script(*args, **kwargs)),
]


@pytest.mark.parametrize("make", STYLES)
def test_each_move_has_its_own_pay_however_the_books_are_kept(make):
    first, steps = played(make(WON), 8, info_keys=["cost"])
    assert (first["player"], first["observation"].tolist()) == (1, [0, 1])
    assert steps["obs"]["player"].tolist() == [1, 0, 2, 1] * 2
    assert steps["obs"]["observation"].tolist() == [[1, 1], [2, 0], [3, 2], [0, 1]] * 2
    assert steps["reward"].tolist() == [pay for _, pay, _, _ in WON] * 2
    assert steps["terminated"].tolist() == [False, False, False, True] * 2
    assert steps["info"]["cost"].tolist() == [10, 10, 1, 100] * 2
    assert not steps["truncated"].any()


@pytest.mark.parametrize("make", STYLES)
def test_a_time_limit_shows_the_player_who_would_move_next(make):
    _, steps = played(make([*PLAIN, (2, [6, 7, 8], "", "abc")], upcoming=1), 4)
    assert steps["final_obs"]["observation"][-1].tolist() == [4, 1]
    assert steps["final_obs"]["player"][-1] == 1
    assert steps["truncated"].tolist() == [False, False, False, True]
    assert not steps["terminated"].any()
    assert not steps["is_out"].any()


@pytest.mark.parametrize(
    ("early", "late", "is_out"),
    [
        (("a", ""), ("", "bc"), [True, False, False]),
        (("", "a"), ("bc", ""), [False, True, True]),
        (("a", ""), ("bc", "bc"), [True, True, True]),
    ],
)
def test_the_game_goes_on_without_a_player_that_is_out(early, late, is_out):
    moves = [(0, [0, 0, 0], "", ""), (1, [-1, 1, 0], *early), (2, [9, 2, 3], *late)]
    _, steps = played(Script(moves, upcoming=1), 3)
    assert steps["obs"]["player"].tolist() == [1, 2, 0]
    assert steps["reward"].tolist() == [[0, 0, 0], [-1, 1, 0], [0, 2, 3]]
    assert steps["terminated"].tolist() == [False, False, all(is_out)]
    assert steps["truncated"].tolist() == [False, False, True]
    assert steps["is_out"][-1].tolist() == is_out


def test_what_a_reset_pays_comes_with_the_first_move():
    class Antes(Script):
        def begin(self):
            self.rewards = {"a": -10, "b": -20, "c": 0}
            self._accumulate_rewards()
            return super().begin()

    _, steps = played(Antes(WON), 5)
    assert steps["reward"][[0, 1, 4]].tolist() == [[-9, -18, 3], [0, 0, 0], [-9, -18, 3]]


def test_a_wrapper_may_start_the_next_round_in_a_step_of_the_dead():
    _, steps = played(wrappers.MultiEpisodeEnv(Script(WON), 2), 8)
    assert steps["reward"].tolist() == [pay for _, pay, _, _ in WON] * 2
    assert steps["terminated"].tolist() == [False] * 7 + [True]


@pytest.mark.parametrize(
    "name",
    ["classic/tictactoe_v3", "classic/leduc_holdem_v4", "classic/rps_v2", "mpe/simple_tag_v4"],
)
def test_the_moves_are_those_of_pettingzoos_own_loop(name):
    import mpe2  # noqa: F401, which registers its environments

    games, rng = opened(*(pettingzoo.make("aec", name) for _ in range(2))), np.random.default_rng(0)
    obs, env = games.reset(5), pettingzoo.make("aec", name)
    env.reset(seed=6)
    for _ in range(2):
        ours, theirs = np.zeros((2, len(env.possible_agents)))
        for agent in env.agent_iter():
            seen, reward, terminated, truncated, _ = env.last()
            theirs[seat := env.possible_agents.index(agent)] += reward
            if terminated or truncated:
                env.step(None)
                continue
            seen = np.ravel(seen["observation"] if isinstance(seen, dict) else seen)
            assert obs["player"][1] == seat
            assert_same(obs["observation"][1].ravel()[: len(seen)], seen)
            draws = rng.random((2, games.spec.action_space.n))
            actions = (draws * obs.get("action_mask", 1)).argmax(axis=1)
            env.step(actions[1])
            step = games.step(actions, False)
            obs, ours = step.obs, ours + step.reward[1]
        assert (step.terminated[1], step.truncated[1]) == (terminated, truncated)
        np.testing.assert_allclose(ours, theirs)
        env.reset()


def mask_at(game):
    return np.array([1, game.time % 2], np.int8)


class InInfo(Script):
    """Its first move has no mask."""

    def play(self, seat, action):
        for info in self.infos.values():
            info["action_mask"] = mask_at(self)
        return super().play(seat, action)


class Undeclared(Script):
    def observation_space(self, agent):
        return spaces.Dict({"observation": VECTOR})

    def observe(self, agent):
        return {"observation": super().observe(agent), "action_mask": mask_at(self)}


def with_method(method):
    return type("Masked", (Script,), {"action_masks": method})


@pytest.mark.parametrize(
    "make",
    [
        InInfo,
        Undeclared,
        with_method(mask_at),
        with_method(lambda self, agent: mask_at(self) * (agent == self.agent_selection)),
        with_method(lambda self: {self.agent_selection: mask_at(self)}),
    ],
)
def test_a_mask_is_found_wherever_it_is(make):
    first, steps = played(make(WON), 3)
    assert first["action_mask"].tolist() == [1, make is InInfo]
    assert steps["obs"]["action_mask"].tolist() == [[1, 1], [1, 0], [1, 1]]


class Unlike(Script):
    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "a" else VECTOR

    def action_space(self, agent):
        return spaces.Discrete(2 + (agent == "c"))

    def observe(self, agent):
        return 2 if agent == "a" else super().observe(agent)


def test_seats_may_differ_in_their_spaces():
    assert outline(opened(Unlike(WON)).spec.observation_space) == {
        "observation": "Box[3]",
        "action_mask": "MultiBinary[3]",
        "player": "Discrete(3)",
    }
    _, steps = played(Unlike(WON), 3)
    assert steps["obs"]["observation"].tolist() == [[1, 1, 0], [0, 0, 1], [3, 2, 0]]
    assert steps["obs"]["action_mask"].tolist() == [[1, 1, 0], [1, 1, 0], [1, 1, 1]]


def test_each_seat_gets_an_action_within_its_own_bounds():
    class Bids(Script):
        def action_space(self, agent):
            return spaces.Dict({"bid": spaces.Box(0.0, 1.0 + NAMES.index(agent), (1,))})

        def play(self, seat, action):
            self.infos[NAMES[seat]]["bid"] = action["bid"]
            return super().play(seat, action)

    _, steps = played(Bids(WON), 4, {"bid": np.array([2.5], np.float32)}, info_keys=["bid"])
    assert steps["info"]["bid"].tolist() == [2, 2, 1, 2.5]


class Blurs(Script):
    def observe(self, agent):
        return super().observe(agent) * (np.nan if self.time == 2 else 1)


@pytest.mark.parametrize("env", [Blurs(WON), Script([WON[0], (1, [0, np.inf, 0], "", ""), *WON])])
def test_a_number_that_is_not_finite_ends_its_game(env):
    _, steps = played(env, 4)
    assert steps["faulty"].tolist() == steps["truncated"].tolist() == [False, True] * 2
    assert steps["obs"]["observation"][:, 0].tolist() == [1, 0] * 2


def changed(**members):
    return type("Odd", (Script,), members)(WON)


def pays_only_in_last(self):
    for agent, reward in self.rewards.items():
        self._cumulative_rewards[agent] += reward
    self._clear_rewards()


def ends_at_once(self):
    self.terminations = dict.fromkeys(NAMES, True)
    return 0


LONG = [(i % 3, [0, 0, 0], "", "") for i in range(9)]
ONE_OUT = [(0, [0, 0, 0], "b", ""), (1, [0, 0, 0], "", "")]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (changed(_accumulate_rewards=pays_only_in_last), "pays 'b' 2, but its rewards add up to 0"),
        (changed(_accumulate_rewards=lambda _: None), "pays 'b' 0, but its rewards add up to 2"),
        (Lingers(ONE_OUT), "'b' has ended, but stays in its agents"),
        (Script(ONE_OUT, deads_first=False), "agent_selection is 'b', which is not among"),
        (changed(begin=ends_at_once), "over before the first move"),
        (Script(LONG, possible_agents=["a"]), "needs two or more"),
        (Script([(0, [[1, 2], 0, 0], "", "")], _accumulate_rewards=list), "must be one number"),
        (changed(observe=lambda *_: np.zeros(3)), r"observation of b has shape \(3,\)"),
        (changed(observation_space=lambda *_: spaces.Dict({"player": VECTOR})), "jppo adds itself"),
        (
            changed(action_space=lambda _, a: spaces.Box(0, 1, (1 + NAMES.index(a),))),
            "must be alike, or all Discrete",
        ),
        (
            with_method(lambda self: [1, 0] if self.time > 6 else None)(LONG),
            "gives an action_mask now, but gave none",
        ),
    ],
)
def test_what_can_not_be_served_is_refused(env, message):
    with pytest.raises(ValueError, match=f"Environment game: .*{message}"):
        played(env, 8)
