"""Small environments of several agents, with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

VECTOR, TWO = spaces.Box(-9.0, 9.0, (2,)), spaces.Discrete(2)


class Crew:
    """`early` dies in step 2, `late` joins after step 1, and `steady` stays to the limit of 4.

    They are paid 1, 10 and 100 a step. An absent agent gets `junk` as its observation and reward.
    """

    names = ("early", "late", "steady")
    observation_spaces, action_spaces = dict.fromkeys(names, VECTOR), dict.fromkeys(names, TWO)
    max_episode_steps = 4

    def __init__(self, junk=0.0):
        self._junk = junk

    def reset(self, key):
        state = jnp.array([0.0, jax.random.uniform(key)])
        return self._where_present(state, [state + i for i in range(3)]), state

    def step(self, key, before, actions):
        state = before.at[0].add(1)
        obs = self._where_present(state, [state + i for i in range(3)])
        rewards = self._where_present(before, [1.0, 10.0, 100.0])
        terminated = {"early": state[0] >= 2, "late": False, "steady": False}
        info = {"time": state[0], "pay": rewards, "late": {"chose": actions["late"]}}
        return obs, state, rewards, terminated, False, info

    def present(self, state):
        return {"early": state[0] < 2, "late": state[0] >= 1, "steady": True}

    def render(self, state):
        return np.full((4, 6, 3), 40 * state[0], np.uint8)

    def _where_present(self, state, values):
        each = zip(self.present(state).items(), values, strict=True)
        return {name: jnp.where(is_there, x, self._junk) for (name, is_there), x in each}


class Alone:
    """A one-agent environment in jppo's own protocol, as a team of one."""

    def __init__(self, env):
        self._env, self.max_episode_steps = env, env.max_episode_steps
        self.observation_spaces = {"me": env.observation_space}
        self.action_spaces = {"me": env.action_space}

    def reset(self, key):
        obs, state = self._env.reset(key)
        return {"me": obs}, state

    def step(self, key, state, actions):
        obs, *rest = self._env.step(key, state, actions["me"])
        return {"me": obs}, *rest


class Unlike:
    """In one step, `small` and `large` are each paid 1 for their last action, and see a coin."""

    observation_spaces = {"small": spaces.Discrete(2), "large": spaces.Box(-9.0, 9.0, (3,))}  # noqa: RUF012

    def __init__(self, small=TWO, large=spaces.Discrete(4)):  # noqa: B008
        self.action_spaces = {"small": small, "large": large}

    def reset(self, key):
        coin = jax.random.bernoulli(key).astype(jnp.int32)
        return {"small": coin, "large": jnp.array([5.0, 6.0, coin])}, coin

    def step(self, key, coin, actions):
        rewards = {
            name: actions[name] == space.n - 1 if hasattr(space, "n") else actions[name].sum()
            for name, space in self.action_spaces.items()
        }
        return self.reset(key)[0], coin, rewards, True, False, {"action": actions}


class Scripted:
    """A game of turns in which nothing depends on the moves. Each game is one of `scripts`.

    A script lists the moves as `(seat, [reward of each seat])`. A player sees the script's index
    and the time.
    """

    observation_space, action_space = VECTOR, TWO

    def __init__(self, *scripts, limit=None):
        self.scripts, self.num_players, self.max_episode_steps = (
            scripts,
            len(scripts[0][0][1]),
            limit,
        )
        longest = 1 + max(map(len, scripts))
        padded = [[*x, *[(0, [0] * self.num_players)] * (longest - len(x))] for x in scripts]
        self._seats, self._rewards = (
            jnp.array([[m[i] for m in x] for x in padded]) for i in (0, 1)
        )
        self._lengths = jnp.array([*map(len, scripts)])

    def reset(self, key):
        state = jnp.array([jax.random.randint(key, (), 0, len(self.scripts)), 0])
        return state.astype(float), state

    def step(self, key, before, action):
        state = before.at[1].add(1)
        is_over = state[1] == self._lengths[state[0]]
        return state.astype(float), state, self._rewards[*before], is_over, False, {"one": 1.0}

    def seat_to_move(self, state):
        return self._seats[*state]


def random_scripts(players, count=6):
    rng = np.random.default_rng(players)
    return [
        [(int(rng.integers(players)), rng.integers(-3, 4, players).tolist()) for _ in range(length)]
        for length in rng.integers(1, 10, count)
    ]


class Nim:
    """Take 1 or 2 of 4 or 5 stones. Whoever takes the last wins, which the first player can."""

    observation_space = spaces.Dict(
        {"stones": spaces.Discrete(6), "action_mask": spaces.MultiBinary(2)}
    )
    action_space, num_players = TWO, 2

    def reset(self, key):
        state = jax.random.randint(key, (), 4, 6), jnp.int32(0)
        return self._observe(state[0]), state

    def step(self, key, state, action):
        stones, seat = state[0] - 1 - action, state[1]
        rewards = (stones == 0) * jnp.where(jnp.arange(2) == seat, 1, -1)
        return self._observe(stones), (stones, 1 - seat), rewards, stones == 0, False, {}

    def seat_to_move(self, state):
        return state[1]

    def render(self, state):
        return np.full((4, 6, 3), 40 * state[0], np.uint8)

    def _observe(self, stones):
        return {"stones": stones, "action_mask": jnp.array([stones >= 1, stones >= 2])}
