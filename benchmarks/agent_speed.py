"""Agent-steps a second of several agents, over those of one with the same batch and network.

The environments cost almost nothing: an agent sees 32 numbers that rotate, and has 6 actions. The
three runs take turns. The exit status is 1 if a ratio is below 0.8.
"""

import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table, ratio
from benchmarks.workloads import PINNED

TABLE = Table(
    "agent_speed",
    "Batch | 4 agents at once | 2 players in turns",
    "Agent-steps a second over those of one agent, in environments that cost almost nothing, as "
    "medians of alternating turns.",
)
SEEN, ACTIONS, AGENTS, LENGTH = spaces.Box(-9, 9, (32,)), spaces.Discrete(6), 4, 25
# The columns that act at once, their steps, the minibatches, the updates, and further fields.
WORKLOADS = {
    "small": (16, 128, 8, 100, {}),
    "wide": (1024, 32, 8, 12, {}),
    "gru": (64, 128, 4, 8, {"memory": "gru"}),
}


class One:
    observation_space, action_space, max_episode_steps = SEEN, ACTIONS, LENGTH

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = jax.random.uniform(key) * jnp.linspace(-1, 1, 32)
        return state, state

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        state = jnp.roll(state, 1)
        return state, state, state[0] * action, False, False, {}


class Team:
    observation_spaces = dict.fromkeys(range(AGENTS), SEEN)
    action_spaces, max_episode_steps = dict.fromkeys(range(AGENTS), ACTIONS), LENGTH

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        _, state = One().reset(key)
        return {i: state + i for i in range(AGENTS)}, state

    def step(self, key: jax.Array, state: Any, actions: Any) -> tuple[Any, ...]:
        _, state, *rest = One().step(key, state, sum(actions.values()))
        return {i: state + i for i in range(AGENTS)}, state, *rest


class Game(One):
    num_players = 2

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = One().reset(key)
        return obs, (state, jnp.int32(0))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        obs, after, reward, *rest = One().step(key, state[0], action)
        return obs, (after, 1 - state[1]), reward * jnp.array([1, -1]), *rest

    def seat_to_move(self, state: Any) -> jax.Array:
        return state[1]


def measure(name: str, repeats: int, scale: float) -> bool:
    columns, steps, minibatches, updates, fields = WORKLOADS[name]
    updates, trains = max(1, int(scale * updates)), {}
    for env in (One(), Team(), Game()):
        envs = columns // AGENTS if isinstance(env, Team) else columns
        sizes = {"num_envs": envs, "num_steps": steps, "num_minibatches": minibatches}
        config = jppo.Config(total_timesteps=updates * envs * steps, **sizes, **PINNED | fields)
        trains[type(env).__name__] = jax.jit(jppo.make_train(config, env=env))
    seconds: dict[str, list[float]] = {kind: [] for kind in trains}
    for _ in range(1 + repeats):  # the first compiles
        for kind, train in trains.items():
            start = time.perf_counter()
            jax.block_until_ready(train(jax.random.key(0)))
            seconds[kind].append(time.perf_counter() - start)
    alone, team, game = (found[1:] for found in seconds.values())
    ratios = ratio(alone, team), ratio(alone, game)
    TABLE.add(f"{columns:,} columns of {steps} steps{', with a GRU' * bool(fields)}", *ratios)
    return min(x["value"] for x in ratios) >= 0.8


def main() -> int:
    parser = make_parser(__doc__, WORKLOADS, repeats=9)
    parser.add_argument("--scale", type=float, default=1, help="of the steps")
    args = parser.parse_args()
    jppo.setup()
    met = [measure(name, args.repeats, args.scale) for name in args.names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
