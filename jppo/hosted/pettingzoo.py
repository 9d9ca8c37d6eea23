"""The adapter for PettingZoo's parallel environments: a name, a function that makes one, or one."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.signatures import accepts
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.arguments import as_meant
from jppo.envs.arrange import as_number, as_observations, unpack
from jppo.envs.base import detached
from jppo.envs.boundary import check_action_space
from jppo.envs.masks import MaskForm, can_mask, has_mask, mask_in, with_mask
from jppo.envs.suites.parts import refuse_kwargs
from jppo.envs.team import Joint, Team
from jppo.hosted.base import HostEnvs, HostStep, as_declared, checked_obs, faulty_steps
from jppo.hosted.randomness import give_streams
from jppo.math.trees import merge_leading, split_leading, take

_IN_TURNS = (
    "its agents take turns, and of PettingZoo jppo steps only the parallel API. For board and card "
    "games, see `jppo envs pgx`"
)
_OF_A_STEP = ("observations", "rewards", "terminations", "truncations", "infos")
# The resets in which two agents may show that they get the same observation.
_PROBED_RESETS = 4
# The Atari games in which one player's gain need not be another's loss.
_NOT_OPPOSED = ("entombed_cooperative", "joust", "mario_bros", "space_invaders", "wizard_of_wor")


def names() -> list[str]:
    return sorted(_specs())


def obstacle(name: str) -> str | None:
    spec = _specs()[name]
    if spec is None:
        return _IN_TURNS
    try:
        if isinstance(spec.entry_point, str):
            importlib.import_module(spec.entry_point.partition(":")[0])
    except ImportError as error:
        return f"needs the package {error.name}"
    return None


def maker(name: str, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """The family before a name, as in `mpe/simple_spread_v4`, may be left out."""
    specs, full_name = _specs(), f"pettingzoo/{name}"
    if not (found := [own for own in specs if name in (own, own.partition("/")[2])]):
        raise unknown("environment", full_name, [f"pettingzoo/{own}" for own in specs])
    if (spec := specs[found[0]]) is None:
        raise InputError(f"Environment {full_name}: {_IN_TURNS}.")
    if any(isinstance(x, str) for key, x in kwargs.items() if key != "render_mode"):
        with contextlib.closing(_make(full_name, spec, {})) as plain:  # only it shows its class
            game = plain.unwrapped
            kwargs = as_meant(kwargs, type(game), type(getattr(game, "env", game)))
    return functools.partial(_make, full_name, spec, kwargs)


def _make(name: str, spec: Any, kwargs: Mapping[str, Any]) -> Any:
    import pettingzoo

    try:
        return pettingzoo.make("parallel", spec, **kwargs)
    except (ImportError, pettingzoo.env_registry.exceptions.FailedToImport) as error:
        raise InputError(f"Environment {name} could not be made: {error}") from error
    except (TypeError, AssertionError, KeyError, ValueError) as error:
        raise InputError(f"Environment {name} refused {dict(kwargs)}: {error}") from error


def name_of(env: Any) -> str:
    return getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__


def of_envs(name: str, envs: list[Any], info_keys: Sequence[str], *, is_ours: bool) -> HostEnvs:
    if hasattr(envs[0], "agent_iter"):
        raise InputError(f"Environment {name}: {_IN_TURNS}. If it has a parallel_env, give that.")
    return _Envs(name, envs, info_keys, is_ours=is_ours)


def adapt(env: Any, kwargs: Mapping[str, Any], info_keys: Sequence[str]) -> HostEnvs:
    """One ready-made environment."""
    refuse_kwargs(kwargs)
    return of_envs(name_of(env), [env], info_keys, is_ours=False)


def _specs() -> dict[str, Any]:
    """By name, each parallel environment, and None for each that has only the API of turns."""
    import pettingzoo

    with contextlib.suppress(ModuleNotFoundError), contextlib.redirect_stdout(sys.stderr):
        importlib.import_module("mpe2")
    specs = dict.fromkeys(pettingzoo.aec_registry) | pettingzoo.parallel_registry
    return {"_v".join(name.rsplit("-v", 1)): spec for name, spec in specs.items()}


class _Envs(HostEnvs):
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
            self._spaces = {a: spaces.from_gym(env.observation_space(a)) for a in agents}
            self._declared = {a: env.action_space(a) for a in agents}
            actions = {a: spaces.from_gym(space) for a, space in self._declared.items()}
            for space in actions.values():
                check_action_space(space)
            self._find_masks(actions, first[1], reads_all=read_masks)
            observed = self._spaces | {
                a: with_mask(self._spaces[a], form.space) for a, form in self._forms.items()
            }
            world = getattr(env, "state_space", None)
            team = Team.of(observed, actions, None if world is None else spaces.from_gym(world))
            team = team.with_sides(_sides_of(env, agents)).replace(pays_absent=True)
            self.spec = detached(self.name, team.observation_space, team.action_space, team=team)
            self._blanks = [jax.device_get(spaces.example(space)) for space in observed.values()]
            self._own = [self._blanks] * self.num_envs
            if len(team) > 1 and not team.needs_ids:
                starts = _stack([self._restart_one(0, seed) for seed in range(_PROBED_RESETS)])
                self.spec = self.spec.replace(team=team.starting_with(starts.obs, starts.present))
        if getattr(env, "render_mode", None) == "rgb_array":
            self.spec = self.spec.replace(steps_per_second=env.metadata.get("render_fps"))

    def reset(self, seed: int) -> PyTree:
        with self._reporting():
            give_streams(self._envs, seed)
            self._own = [self._blanks] * self.num_envs
            joints = [self._restart_one(i, seed + i) for i in range(self.num_envs)]
            self._present = np.array([joint.present for joint in joints])
            self._obs, self.absent = self._view(joints, self._present), ~self._present.ravel()
            return self._obs

    def step(self, action: PyTree, allows_inf: bool) -> HostStep:
        with self._reporting():
            present, (envs, agents) = self._present, self._present.shape
            steps = [self._step_one(i, take(split_leading(action, envs), i)) for i in range(envs)]
            joints, numbers, info = zip(*steps, strict=True)
            reward, *flags = np.swapaxes(numbers, 0, 1)
            terminated, truncated = (x != 0 for x in flags)
            stays = np.array([joint.present for joint in joints]) & ~(terminated | truncated)
            terminated = present & (terminated | ~(stays | truncated))
            final_obs = self._view(joints, stays | (truncated & ~terminated))

            reward, terminated = reward.ravel(), terminated.ravel()
            is_bad = faulty_steps(self._obs, reward, terminated, final_obs, allows_inf)
            is_spoiled = (present & is_bad.reshape(present.shape)).any(axis=1, keepdims=True)
            over, self._obs = is_spoiled[:, 0] | ~stays.any(axis=1), final_obs
            if over.any():
                following = [self._restart_one(i) if over[i] else x for i, x in enumerate(joints)]
                stays[over] = [following[i].present for i in np.flatnonzero(over)]
                self._obs = self._view(following, stays)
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
        env = self._envs[0]
        return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None

    @property
    def _team(self) -> Team:
        assert self.spec.team is not None
        return self.spec.team

    def _find_masks(self, actions: dict[Any, PyTree], info: Any, *, reads_all: bool) -> None:
        """Unless it `reads_all`, only masks that the info has from the reset on count."""
        env, maskable = self._envs[0], [a for a, space in actions.items() if can_mask(space)]
        beside = [a for a in maskable if not has_mask(self._spaces[a])]
        if reads_all:
            found = _masks_of(env, info, [a for a in beside if a in env.agents])
        else:
            found = {a: mask_in(info.get(a)) for a in beside}
        if reads_all and beside and beside == maskable and all(x is None for x in found.values()):
            zeros = {a: jax.device_get(spaces.example(actions[a])) for a in env.agents}
            given = {
                a: _as_action(self._declared[a], spaces.clip(actions[a], x))
                for a, x in zeros.items()
            }
            found = _masks_of(env, unpack(env.step(given), "step", _OF_A_STEP)[-1], [*zeros])
        # Agents with the same actions get the same form, even those that have had no mask yet.
        firsts = {str(actions[a]): x for a, x in found.items() if x is not None and a in beside}
        self._forms = {
            a: MaskForm.of(actions[a], firsts.get(str(actions[a]))) for a in beside if firsts
        }
        self._masked = beside if reads_all or firsts else []

    def _restart_one(self, i: int, seed: int | None = None) -> Joint:
        outputs = _reset(self._envs[i], seed)
        if not self._envs[i].agents:
            raise InputError("it has no agents after a reset.")
        self._ended[i], self._took_part[i] = set(), set()
        return self._observe_one(i, *outputs)

    def _step_one(self, i: int, actions: PyTree) -> tuple[Joint, list[list[Any]], dict[str, Any]]:
        """The observation, the agents' rewards and two flags, and their entries of the info."""
        env = self._envs[i]
        each = zip(self._agents, self._team.unstack(actions), self._present[i], strict=True)
        given = {a: _as_action(self._declared[a], x) for a, x, is_present in each if is_present}
        obs, *results, info = unpack(env.step(given), "step", _OF_A_STEP)
        rewards, terminated, truncated = (
            {a: float(as_number(what, x.get(a, 0), np)) for a in given}
            for what, x in zip(("reward", "terminated", "truncated"), results, strict=True)
        )
        for a in self._took_part[i] - given.keys():
            if (pay := results[0].get(a)) is not None and np.isfinite(pay).all() and pay:
                rewards[a], self.has_paid_absent = float(as_number("reward", pay, np)), True
        self._took_part[i] |= given.keys()
        ended = {a for a in given if terminated[a] or truncated[a]}
        self._ended[i] = (self._ended[i] | ended) & set(env.agents)
        numbers = [[x.get(a, 0.0) for a in self._agents] for x in (rewards, terminated, truncated)]
        entries = self.entries.of_agents([info.get(a) for a in self._agents], self._present[i])
        return self._observe_one(i, obs, info), numbers, entries

    def _observe_one(self, i: int, obs: Mapping[Any, Any], info: Mapping[Any, Any]) -> Joint:
        """An agent that has just ended may get no observation. It then keeps its last one."""
        env, team, own = self._envs[i], self._team, list(self._own[i])
        acting = [a for a in env.agents if a not in self._ended[i]]
        if strangers := [a for a in acting if a not in self._spaces or a not in obs]:
            raise InputError(
                f"its agent {strangers[0]!r} has no observation, or is not among possible_agents."
            )
        masks = _masks_of(env, info, [a for a in self._masked if a in acting])
        if not self._forms and any(x is not None for x in masks.values()):
            raise InputError(
                "it gives an action_mask now, but gave none at its reset or its first step, so "
                "the policy has no place for one. Give one from the reset on."
            )
        for j, (a, space) in enumerate(self._spaces.items()):
            if a in obs:
                own[j] = checked_obs(obs[a], space, what=f"the observation of {a}")
                if a in self._forms:
                    mask = masks.get(a, mask_in(info.get(a)))
                    own[j] = with_mask(own[j], self._forms[a].read(mask))
        self._own[i], world = own, None
        if team.central_critic and team.world_space is not None:
            world = as_observations(env.state(), team.world_space, "its state()", (), np)
        present: Any = np.array([a in acting for a in self._agents])
        return Joint(obs=team.stack(own, np), world=world, present=present)

    def _view(self, joints: Sequence[Joint], visible: np.ndarray) -> PyTree:
        return merge_leading(self._team.view(_stack(joints), visible, np))


def _reset(env: Any, seed: int | None) -> tuple[Mapping[Any, Any], Mapping[Any, Any]]:
    return unpack(env.reset(seed=seed), "reset", ("observations", "infos"))


def _stack(joints: Sequence[Joint]) -> Any:
    return jax.tree.map(lambda *column: np.stack(column), *joints)


def _as_action(space: Any, action: PyTree) -> Any:
    """Environments often use a discrete action as an index or a key, so it must be a scalar."""
    return jax.tree.map(lambda x: x[()], as_declared(space, action, clip=True))


def _masks_of(env: Any, info: Mapping[Any, Any], agents: Sequence[Any]) -> dict[Any, Any]:
    """The masks that `env` now gives `agents`, by `action_masks` or else in their `info`."""
    method, given = _member(env, "action_masks"), None
    if callable(method) and agents:
        with contextlib.suppress(NotImplementedError):  # a stub
            given = {a: method(a) for a in agents} if accepts(method, 1) else method()
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError(
            "its action_masks() must return a dict by agent, or take the agent as an argument; "
            f"got {given!r:.100}."
        )
    return {a: mask_in(info.get(a)) if given.get(a) is None else given[a] for a in agents}


def _sides_of(env: Any, agents: Sequence[Any]) -> Any:
    """Its own `agent_sides`, or those of a game that comes with PettingZoo or MPE2, or None."""
    if (declared := _member(env, "agent_sides")) is not None:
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


def _member(env: Any, name: str) -> Any:
    """Not every wrapper passes attributes on."""
    return getattr(env, name, getattr(env.unwrapped, name, None))
