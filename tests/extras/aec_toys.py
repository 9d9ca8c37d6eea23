"""AEC games with known answers. Worker processes import this, so it avoids JAX."""

import numpy as np
import pettingzoo
from gymnasium import spaces

NAMES, TWO, VECTOR = ("a", "b", "c"), spaces.Discrete(2), spaces.Box(-99.0, 99.0, (2,))


class Table(pettingzoo.AECEnv):
    """It keeps the protocol's books. A subclass has `begin`, `play` and `observe`.

    `play` returns the next seat and each seat's pay, and sets the flags of those that end.
    """

    metadata = {"render_fps": 2}  # noqa: RUF012
    possible_agents, render_mode, deads_first, clears_sums = NAMES, None, True, True

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, x) for x in (0, 0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.possible_agents[self.begin()]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self.leave(action)
            return
        assert self.action_space(agent).contains(action)
        self.time += 1
        following, pay = self.play(self.possible_agents.index(agent), action)
        self.agent_selection = self.possible_agents[following]
        self._cumulative_rewards[agent] *= not self.clears_sums
        self.rewards = {a: pay[self.possible_agents.index(a)] for a in self.agents}
        self._accumulate_rewards()
        if self.deads_first:
            self._deads_step_first()

    def leave(self, action):
        self._was_dead_step(action)

    def render(self):
        return np.full((4, 6, 3), 40 * self.time, np.uint8)


class Script(Table):
    """Nothing depends on the moves, each of which is `(seat, pay, terminated, truncated)`.

    The last two are strings of the names that end. A player sees the time and its seat.
    """

    def __init__(self, moves, upcoming=0, **attributes):
        self._moves, self._seats = moves, [*(move[0] for move in moves), upcoming]
        vars(self).update(attributes)

    def begin(self):
        self._seen = np.zeros(2)
        return self._seats[0]

    def play(self, seat, action):
        _, pay, terminated, truncated = self._moves[self.time - 1]
        self.terminations |= dict.fromkeys(terminated, True)
        self.truncations |= dict.fromkeys(truncated, True)
        self.infos[NAMES[seat]]["cost"] = 10.0**seat
        return self._seats[self.time], pay

    def observe(self, agent):
        self._seen[:] = self.time, NAMES.index(agent)
        return self._seen


RACE_LIMIT = 6
RACE_SPACE = spaces.Dict({"observation": VECTOR, "action_mask": spaces.MultiBinary(3)})


def race_move(total, seat, action, xp):
    """Add 0, 1 or 2 to a total, which ends the game at 6. After a 1 the same player moves again."""
    total, seats = total + action, xp.arange(3)
    pay = xp.where(seats == seat, 0.5 * action + 3 * (total >= 6), -0.25 * seats * action)
    return total, (seat + (action != 1)) % 3, pay, total >= 6


def race_view(total, time, xp):
    mask = xp.array([True, time != 1, total != 2])
    return {"observation": xp.array([total / 4, time / 4]), "action_mask": mask}


class HostRace(Table):
    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return RACE_SPACE

    def action_space(self, agent):
        return spaces.Discrete(3)

    def begin(self):
        self._total = 0
        return 0

    def play(self, seat, action):
        assert race_view(self._total, self.time - 1, np)["action_mask"][action]
        self._total, following, pay, is_over = race_move(self._total, seat, action, np)
        self.terminations = dict.fromkeys(self.agents, bool(is_over))
        self.truncations = dict.fromkeys(self.agents, self.time == RACE_LIMIT)
        self.infos[NAMES[seat]] = {"cost": float(self._total)}
        return following, pay

    def observe(self, agent):
        return race_view(self._total, self.time, np)
