"""The record that every environment is adapted to."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import struct

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.team import Joint, Team

# The `steps_per_reset` of an environment that resets itself, unless it blows up.
RESETS_ITSELF = sys.maxsize


class Step(struct.PyTreeNode, kw_only=True):
    """What one action led to, in one environment.

    `obs` is the observation that the action really led to, also at the end of an episode. A raw
    environment leaves `reset_obs` as None, and jppo resets it. One that can't be kept from
    resetting itself returns the new episode's `state`, and its first observation as `reset_obs`.

    With a `Team`, `obs` is a `Joint`, and the reward, the flags and the info have a leading axis of
    agents. In a game of turns, only the reward has one, of seats.
    """

    obs: PyTree
    state: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: PyTree
    reset_obs: PyTree = None


@dataclass(frozen=True, kw_only=True)
class Env:
    """One environment as pure functions.

    Attributes:
        reset: `(key, params) -> (obs, state)`.
        step: `(key, state, action, params) -> Step`.
        action_space_for: `params -> space`, since bounds may depend on traced parameters.
        params: The parameters to use when the caller gives none. The two spaces are theirs.
        finite_horizon: Whether the time limit is part of the task, so that nothing follows it.
        steps_per_reset: If resets are costly, the length of a short episode. Each rollout then
            prepares one first state for that many steps, and draws more only if they run out.
        shortest_episode: `params -> steps`, a length that no episode can fall short of.
        carry_over: `(last state, first state) -> first state`, if something outlasts an episode.
        render: `(states, params) -> RGB images`, if the environment has pictures.
        uses_opengl: Whether MuJoCo renders it.
        steps_per_second: The rate at which a video shows it in real time, if that is known.
        randomizer: The suite's own function for domain randomization, if it has one.
        reward_terms: The entries of its info that are terms of the reward.
        sparse_info: The entries of its info that start like this are 0 before an episode's end.
        privileged: The entries of a dict observation that only a critic may see.
        team: Its agents, if they act at once. The two spaces are then those of one agent's row.
        players: The number of seats, if it is a game of turns.
        seats: If Python steps that game, each seat's own spaces.
        plays: In the model of a policy for only some of a team's agents, their indices.
        adds_mask: Whether the observation's mask is none of the environment's own observation.
        is_detached: Only the spaces are real. See `detached`.
        is_stored: It is known from a run's folder, whose names must not lead to an import.
        stored_values: If it is, the parameters that the run had in place of the defaults.
        varied_by: If it is, which of "randomize" and "curriculum" varied them in training.
        raw_info: If Python steps it, an example of each entry of its info that is kept raw.
        num_agents: How many columns of a rollout each environment fills.
        actors: The leading shape of one step's actions and flags.
    """

    name: str
    reset: Callable[[jax.Array, PyTree], tuple[PyTree, PyTree]]
    step: Callable[[jax.Array, PyTree, PyTree, PyTree], Step]
    observation_space: PyTree
    action_space: PyTree
    action_space_for: Callable[[PyTree], PyTree]
    params: PyTree
    finite_horizon: bool = False
    steps_per_reset: int | None = None
    shortest_episode: Callable[[PyTree], int] | None = None
    carry_over: Callable[[PyTree, PyTree], PyTree] | None = None
    render: Callable[[Sequence[PyTree], PyTree], Iterable[np.ndarray]] | None = None
    uses_opengl: bool = False
    steps_per_second: float | None = None
    randomizer: Callable[..., PyTree] | None = None
    reward_terms: tuple[str, ...] = ()
    sparse_info: tuple[str, ...] = ()
    privileged: tuple[str, ...] = ()
    team: Team | None = None
    players: int = 1
    seats: Team | None = None
    plays: tuple[int, ...] | None = None
    adds_mask: bool = False
    is_detached: bool = False
    is_stored: bool = False
    stored_values: Mapping[str, Any] | None = None
    varied_by: tuple[str, ...] = ()
    raw_info: Mapping[str, np.ndarray] = field(default_factory=dict)
    in_turns: bool = field(init=False)
    num_agents: int = field(init=False)
    actors: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "in_turns", self.players > 1)
        object.__setattr__(self, "num_agents", len(self.plays or self.team or range(self.players)))
        object.__setattr__(self, "actors", (len(self.team),) if self.team else ())

    def example_action(self) -> PyTree:
        return spaces.example(self.action_space, self.actors)

    def replace(self, **changes: Any) -> "Env":
        return dataclasses.replace(self, **changes)


def detached(name: str, observation_space: PyTree, action_space: PyTree, **agents: Any) -> Env:
    """The spaces of an environment that JAX does not step: a host's, or one known from a file.

    `agents` are its `team` or its `players`.
    """

    def reset(*_: object) -> tuple[PyTree, PyTree]:
        if (team := agents.get("team")) is None:
            return spaces.example(observation_space), ()
        obs = spaces.example(team.stacked_space, (len(team),))
        return Joint(obs=obs, world=spaces.example(team.world_space)), ()

    def step(*_: object) -> Step:
        raise InputError(f"{name} can't be stepped here, since only its spaces are known.")

    return Env(
        name=name,
        reset=reset,
        step=step,
        observation_space=observation_space,
        action_space=action_space,
        action_space_for=lambda params: action_space,
        params=None,
        is_detached=True,
        **agents,
    )
