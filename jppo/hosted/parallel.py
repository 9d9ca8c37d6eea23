"""PettingZoo's parallel environments, whose agents act at once."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.signatures import accepts
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.arrange import unpack
from jppo.envs.base import detached
from jppo.envs.boundary import check_action_space
from jppo.envs.masks import MaskForm, can_mask, has_mask, mask_in, with_mask
from jppo.envs.sequences import padded_space
from jppo.envs.team import WORLD_STATE, Joint, Team
from jppo.hosted.base import HostEnvs, HostStep, checked_obs, faulty_steps
from jppo.hosted.randomness import give_streams
from jppo.hosted.rows import (
    as_float,
    as_rows,
    batch_of,
    member,
    picture_of,
    zero_action,
    zeros,
)
from jppo.math.trees import merge_leading, split_leading

_OF_A_STEP = ("observations", "rewards", "terminations", "truncations", "infos")
# The resets in which two agents may show that they get the same observation.
_PROBED_RESETS = 4
# The Atari games in which one player's gain need not be another's loss.
_NOT_OPPOSED = ("entombed_cooperative", "joust", "mario_bros", "space_invaders", "wizard_of_wor")


class _Seen(NamedTuple):
    """One environment's `Joint`, with its agents' rows still apart."""

    rows: list[PyTree]
    world: PyTree
    present: list[bool]


class Teams(HostEnvs):
    """Its steps have a column for each agent of each environment, and `valid` marks the present."""

    def __init__(
        self, name: str, envs: list[Any], info_keys: Sequence[str], *, is_ours: bool
    ) -> None:
        super().__init__(name, len(envs), info_keys)
        self._envs, self._is_ours = envs, is_ours
        # In each episode: those that have ended but stay in `agents`, and those that have acted.
        self._ended, self._took_part = ([set[Any]() for _ in envs] for _ in range(2))

    def inspect(self, read_masks: bool) -> None:
        env = self._envs[0]
        with self._reporting():
            first = _reset(env, 0)  # before which there may be no spaces
            if not hasattr(env, "possible_agents"):
                raise InputError("it needs possible_agents, since each agent gets a column.")
            self._agents = agents = list(env.possible_agents)
            self._spaces = {
                a: padded_space(env.observation_space(a), self.max_items) for a in agents
            }
            self._declared = {a: env.action_space(a) for a in agents}
            actions = {a: spaces.from_gym(space) for a, space in self._declared.items()}
            for space in actions.values():
                check_action_space(space)
            self._find_masks(actions, first[1], reads_all=read_masks)
            observed = self._spaces | {
                a: with_mask(self._spaces[a], form.space) for a, form in self._forms.items()
            }
            world = getattr(env, "state_space", None)
            world = None if world is None else padded_space(world, self.max_items, WORLD_STATE)
            team = Team.of(observed, actions, world)
            team = team.with_sides(_sides_of(env, agents)).replace(pays_absent=True)
            self.spec = detached(self.name, team.observation_space, team.action_space, team=team)
            self.spec = self.spec.replace(adds_mask=bool(self._forms))
            self._blanks = [team.row(j, zeros(x), np) for j, x in enumerate(observed.values())]
            self._own = [self._blanks] * self.num_envs
            if len(team) > 1 and not team.needs_ids:
                starts = self._joint([self._restart_one(0, seed) for seed in range(_PROBED_RESETS)])
                self.spec = self.spec.replace(team=team.starting_with(starts.obs, starts.present))
        if getattr(env, "render_mode", None) == "rgb_array":
            self.spec = self.spec.replace(steps_per_second=env.metadata.get("render_fps"))

    def reset(self, seed: int) -> PyTree:
        with self._reporting():
            give_streams(self._envs, seed)
            self._own = [self._blanks] * self.num_envs
            seen = [self._restart_one(i, seed + i) for i in range(self.num_envs)]
            self._present = np.array([x.present for x in seen])
            self._obs, self.absent = self._view(seen, self._present), ~self._present.ravel()
            return self._obs

    def step(self, action: PyTree, allows_inf: bool) -> HostStep:
        with self._reporting():
            present, agents = self._present, len(self._agents)
            steps = [self._step_one(i, own) for i, own in enumerate(self._by_env(action))]
            seen, numbers, info = zip(*steps, strict=True)
            reward, *flags = np.array(numbers).swapaxes(0, 1)
            terminated, truncated = (x != 0 for x in flags)
            stays = np.array([x.present for x in seen]) & ~(terminated | truncated)
            terminated = present & (terminated | ~(stays | truncated))
            final_obs = self._view(seen, visible := stays | (truncated & ~terminated))

            reward, terminated = reward.ravel(), terminated.ravel()
            is_bad = faulty_steps(self._obs, reward, terminated, final_obs, allows_inf)
            is_spoiled = (present & is_bad.reshape(present.shape)).any(axis=1, keepdims=True)
            over, self._obs = is_spoiled[:, 0] | ~stays.any(axis=1), final_obs
            if over.any():
                following = [self._restart_one(i) if over[i] else x for i, x in enumerate(seen)]
                stays[over] = [following[i].present for i in np.flatnonzero(over)]
                self._obs = self._view(following, np.where(over[:, None], stays, visible))
            self._present, self.absent, faulty = stays, ~stays.ravel(), present & is_spoiled
            return HostStep(
                obs=self._obs,
                final_obs=final_obs,
                reward=reward,
                terminated=terminated,
                truncated=(truncated | faulty).ravel(),
                valid=present.ravel(),
                faulty=faulty.ravel(),
                info={k: np.concatenate([each[k] for each in info]) for k in self.entries.names},
                score=reward,
                game_over=np.repeat(over, agents),
            )

    def close(self) -> None:
        for env in self._envs if self._is_ours else ():
            env.close()

    def _picture(self) -> Any:
        return picture_of(self._envs[0])

    @property
    def _team(self) -> Team:
        assert self.spec.team is not None
        return self.spec.team

    def _find_masks(self, actions: dict[Any, PyTree], info: Any, *, reads_all: bool) -> None:
        """Unless it `reads_all`, only masks that the info has from the reset on count."""
        env, maskable = self._envs[0], [a for a, space in actions.items() if can_mask(space)]
        beside = [a for a in maskable if not has_mask(self._spaces[a])]
        method = member(env, "action_masks")
        self._mask_arguments = int(accepts(method, 1)) if callable(method) else None
        if reads_all:
            found = self._masks_of(env, info, [a for a in beside if a in env.agents])
        else:
            found = {a: mask_in(info.get(a)) for a in beside}
        if reads_all and beside and beside == maskable and all(x is None for x in found.values()):
            given = {a: zero_action(self._declared[a], actions[a]) for a in env.agents}
            found = self._masks_of(env, unpack(env.step(given), "step", _OF_A_STEP)[-1], [*given])
        # Agents with the same actions get the same form, even those that have had no mask yet.
        firsts = {str(actions[a]): x for a, x in found.items() if x is not None and a in beside}
        self._forms = {
            a: MaskForm.of(actions[a], firsts.get(str(actions[a]))) for a in beside if firsts
        }
        self._masked = beside if reads_all or firsts else []

    def _masks_of(self, env: Any, info: Mapping[Any, Any], agents: Sequence[Any]) -> dict[Any, Any]:
        """The masks that `env` now gives `agents`, by `action_masks` or else in their `info`."""
        given: Any = None
        if self._mask_arguments is not None and agents:
            method = member(env, "action_masks")
            with contextlib.suppress(NotImplementedError):  # a stub
                given = {a: method(a) for a in agents} if self._mask_arguments else method()
        if not isinstance(given := {} if given is None else given, Mapping):
            raise InputError(
                "its action_masks() must return a dict by agent, or take the agent as an argument; "
                f"got {given!r:.100}."
            )
        return {a: mask_in(info.get(a)) if given.get(a) is None else given[a] for a in agents}

    def _by_env(self, action: PyTree) -> Iterator[tuple[Any, ...]]:
        """For each environment, each agent's action as a member of its own space."""
        count, team = self.num_envs, self._team
        if isinstance(team.action_space, spaces.Discrete):
            each = [action[j :: len(team)] for j in range(len(team))]
        else:
            by_agent = jax.tree.map(lambda x: x.swapaxes(0, 1), split_leading(action, count))
            each = team.unstack(by_agent, (count,))
        return zip(*map(as_rows, self._declared.values(), each), strict=True)

    def _restart_one(self, i: int, seed: int | None = None) -> _Seen:
        outputs = _reset(self._envs[i], seed)
        if not self._envs[i].agents:
            raise InputError("it has no agents after a reset.")
        self._ended[i], self._took_part[i] = set(), set()
        return self._observe_one(i, *outputs)

    def _step_one(self, i: int, actions: Sequence[Any]) -> tuple[_Seen, list[list[float]], Any]:
        """The observation, the agents' rewards and two flags, and their entries of the info."""
        env, entries = self._envs[i], None
        each = zip(self._agents, actions, self._present[i].tolist(), strict=True)
        given = {a: x for a, x, is_present in each if is_present}
        obs, *results, info = unpack(env.step(given), "step", _OF_A_STEP)
        rewards, terminated, truncated = (
            {a: as_float(what, x.get(a, 0)) for a in given}
            for what, x in zip(("reward", "terminated", "truncated"), results, strict=True)
        )
        for a in self._took_part[i] - given.keys():
            if (pay := results[0].get(a)) is not None and np.isfinite(pay).all() and pay:
                rewards[a], self.has_paid_absent = as_float("reward", pay), True
        self._took_part[i] |= given.keys()
        ended = {a for a in given if terminated[a] or truncated[a]}
        self._ended[i] = (self._ended[i] | ended) & set(env.agents)
        numbers = [[x.get(a, 0.0) for a in self._agents] for x in (rewards, terminated, truncated)]
        if self.entries.names:
            entries = self.entries.of_agents([info.get(a) for a in self._agents], self._present[i])
        return self._observe_one(i, obs, info), numbers, entries

    def _observe_one(self, i: int, obs: Mapping[Any, Any], info: Mapping[Any, Any]) -> _Seen:
        """An agent that has just ended may get no observation. It then keeps its last one."""
        env, team, own = self._envs[i], self._team, list(self._own[i])
        acting = [a for a in env.agents if a not in self._ended[i]]
        if strangers := [a for a in acting if a not in self._spaces or a not in obs]:
            raise InputError(
                f"its agent {strangers[0]!r} has no observation, or is not among possible_agents."
            )
        masks = self._masks_of(env, info, [a for a in self._masked if a in acting])
        if not self._forms and any(x is not None for x in masks.values()):
            raise InputError(
                "it gives an action_mask now, but gave none at its reset or its first step, so "
                "the policy has no place for one. Give one from the reset on."
            )
        for j, (a, space) in enumerate(self._spaces.items()):
            if a in obs:
                row = checked_obs(obs[a], space, what=f"the observation of {a}")
                if a in self._forms:
                    row = with_mask(row, self._forms[a].read(masks.get(a, mask_in(info.get(a)))))
                own[j] = team.row(j, row, np)
        self._own[i], world = own, None
        if team.central_critic and team.world_space is not None:
            world = checked_obs(env.state(), team.world_space, what="its state()")
        return _Seen(own, world, [a in acting for a in self._agents])

    def _joint(self, seen: Sequence[_Seen]) -> Any:
        team, (rows, worlds, present) = self._team, zip(*seen, strict=True)
        obs = batch_of([row for own in rows for row in own], team.stacked_space)
        world = None if worlds[0] is None else batch_of(worlds, team.world_space)
        flags: Any = np.array(present)
        return Joint(obs=split_leading(obs, len(seen)), world=world, present=flags)

    def _view(self, seen: Sequence[_Seen], visible: np.ndarray) -> PyTree:
        return merge_leading(self._team.view(self._joint(seen), visible, np))


def _reset(env: Any, seed: int | None) -> tuple[Mapping[Any, Any], Mapping[Any, Any]]:
    return unpack(env.reset(seed=seed), "reset", ("observations", "infos"))


def _sides_of(env: Any, agents: Sequence[Any]) -> Any:
    """Its own `agent_sides`, or those of a game that comes with PettingZoo or MPE2, or None."""
    if (declared := member(env, "agent_sides")) is not None:
        return declared
    game = env.unwrapped
    bases = tuple(cls.__module__ for cls in type(game).__mro__)
    if any(module.startswith("mpe2.") for module in bases):
        rivals = [x.name for x in game.world.agents if getattr(x, "adversary", False)]
        sides = {"adversaries": rivals, "agents": [a for a in agents if a not in rivals]}
        return sides if all(sides.values()) else None
    name = getattr(game, "metadata", {}).get("name", "")
    is_atari = any(module.startswith("pettingzoo.atari.") for module in bases)
    is_board = any(module.startswith("pettingzoo.classic.") for module in bases)
    if len(agents) < 2 or not (is_atari or is_board) or name.startswith((*_NOT_OPPOSED, "hanabi")):
        return None
    if is_atari and len(agents) == 4 and not name.startswith("warlords"):  # two against two
        return {"+".join(pair): pair for pair in (agents[::2], agents[1::2])}
    return {a: [a] for a in agents}
