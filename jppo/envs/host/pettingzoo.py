"""The adapter for PettingZoo's parallel environments: a name, a function that makes one, or one."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jppo.core.errors import InputError
from jppo.core.names import unknown
from jppo.core.trees import merge_leading, split_leading, take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import faults, spaces
from jppo.envs.arrange import as_number, as_observations, unpack
from jppo.envs.base import detached
from jppo.envs.boundary import check_action_space
from jppo.envs.host import infos
from jppo.envs.host.vector import HostEnvs, HostStep, as_declared, declared_part
from jppo.envs.spaces import ACTION_MASK
from jppo.envs.suites.parts import refuse_kwargs
from jppo.envs.team import Joint, Team

_IN_TURNS = (
    "its agents take turns, and of PettingZoo jppo steps only the parallel API. For board and card "
    "games, see `jppo envs pgx`"
)
_OF_A_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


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


def by_name(name: str, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    """The family before a name, as in `mpe/simple_spread_v4`, may be left out."""
    import pettingzoo

    specs, full_name = _specs(), f"pettingzoo/{name}"
    if not (found := [own for own in specs if name in (own, own.partition("/")[2])]):
        raise unknown("environment", full_name, [f"pettingzoo/{own}" for own in specs])
    if (spec := specs[found[0]]) is None:
        raise InputError(f"Environment {full_name}: {_IN_TURNS}.")
    make = functools.partial(pettingzoo.make, "parallel", spec, **kwargs)
    try:
        return _Envs(full_name, [make() for _ in range(count)], info_keys, is_ours=True)
    except (ImportError, pettingzoo.env_registry.exceptions.FailedToImport) as error:
        raise InputError(f"Environment {full_name} could not be made: {error}") from error
    except (TypeError, AssertionError, KeyError, ValueError) as error:
        raise InputError(f"Environment {full_name} refused {dict(kwargs)}: {error}") from error


def adapt(env: Any, kwargs: Mapping[str, Any], count: int, info_keys: Sequence[str]) -> HostEnvs:
    is_maker = isinstance(env, type) or not hasattr(env, "reset")
    if not is_maker:
        refuse_kwargs(kwargs)
    envs = [env(**kwargs) for _ in range(count)] if is_maker else [env]
    name = getattr(envs[0], "metadata", {}).get("name") or type(envs[0].unwrapped).__name__
    if hasattr(envs[0], "agent_iter"):
        raise InputError(f"Environment {name}: {_IN_TURNS}. If it has a parallel_env, give that.")
    return _Envs(name, envs, info_keys, is_ours=is_maker)


def _specs() -> dict[str, Any]:
    """By name, each parallel environment, and None for each that has only the API of turns."""
    import pettingzoo

    with contextlib.suppress(ModuleNotFoundError), contextlib.redirect_stdout(sys.stderr):
        importlib.import_module("mpe2")
    specs = dict.fromkeys(pettingzoo.aec_registry) | pettingzoo.parallel_registry
    return {"_v".join(name.rsplit("-v", 1)): spec for name, spec in specs.items()}


class _Envs(HostEnvs):
    """Its steps have a column for each agent of each environment, and `valid` marks the present."""

    resets_late = False

    def __init__(
        self, name: str, envs: list[Any], info_keys: Sequence[str], *, is_ours: bool
    ) -> None:
        self.name, self.num_envs = name, len(envs)
        self._envs, self._info_keys, self._is_ours = envs, info_keys, is_ours
        self._has_failed = False

    def inspect(self, conventions: int) -> None:
        env = self._envs[0]
        with self._reporting():
            if not hasattr(env, "possible_agents"):
                raise InputError("it needs possible_agents, since each agent gets a column.")
            self._agents = agents = list(env.possible_agents)
            self._spaces = {a: spaces.from_gym(env.observation_space(a)) for a in agents}
            self._declared = {a: env.action_space(a) for a in agents}
            actions = {a: spaces.from_gym(space) for a, space in self._declared.items()}
            for space in actions.values():
                check_action_space(space)
            _, info = unpack(env.reset(seed=0), "reset", ("observations", "infos"))
            observed, self._mask_sizes = dict(self._spaces), {}
            if any(ACTION_MASK in (info.get(a) or {}) for a in agents):
                for a, space in self._spaces.items():
                    if not (isinstance(space, dict) and ACTION_MASK in space):
                        size = self._mask_sizes[a] = infos.num_flags(actions[a])
                        observed[a] = infos.with_mask(space, spaces.MultiBinary((size,)))
            world = getattr(env, "state_space", None)
            team = Team.of(observed, actions, None if world is None else spaces.from_gym(world))
            self.spec = detached(self.name, team.observation_space, team.action_space, team=team)
        self._blanks = [jax.device_get(spaces.example(space)) for space in observed.values()]
        if getattr(env, "render_mode", None) == "rgb_array":
            self.spec = self.spec.replace(steps_per_second=env.metadata.get("render_fps"))

    def reset(self, seed: int) -> PyTree:
        with self._reporting():
            self._own = [self._blanks] * self.num_envs
            joints = [self._restart_one(i, seed + i) for i in range(self.num_envs)]
            self._present = np.array([joint.present for joint in joints])
            self._obs = self._view(joints, self._present)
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

            with np.errstate(over="ignore"):  # a rollout holds it in this type
                stored = reward.astype(float_dtype()).ravel()
            is_faulty = faults.is_faulty(
                self._obs, stored, terminated.ravel(), final_obs, allows_inf
            )
            is_spoiled = (present & is_faulty.reshape(present.shape)).any(axis=1, keepdims=True)
            over, self._obs = is_spoiled[:, 0] | ~stays.any(axis=1), final_obs
            if over.any():
                following = [self._restart_one(i) if over[i] else x for i, x in enumerate(joints)]
                stays[over] = [following[i].present for i in np.flatnonzero(over)]
                self._obs = self._view(following, stays)
            self._present, faulty = stays, present & is_spoiled
            return HostStep(
                obs=self._obs,
                final_obs=final_obs,
                reward=reward.ravel(),
                terminated=terminated.ravel(),
                truncated=(truncated | faulty).ravel(),
                valid=present.ravel(),
                faulty=faulty.ravel(),
                info={key: np.ravel([each[key] for each in info]) for key in self._info_keys},
                score=reward.ravel(),
                game_over=np.repeat(over, agents),
            )

    def draw(self) -> np.ndarray:
        if getattr(self._envs[0], "render_mode", None) != "rgb_array":
            raise InputError(f"{self.name} can't draw itself: it needs render_mode='rgb_array'.")
        with self._reporting():
            return np.array(self._envs[0].render())

    def close(self) -> None:
        for env in self._envs if self._is_ours else ():
            env.close()

    @property
    def _team(self) -> Team:
        assert self.spec.team is not None
        return self.spec.team

    def _restart_one(self, i: int, seed: int | None = None) -> Joint:
        outputs = unpack(self._envs[i].reset(seed=seed), "reset", ("observations", "infos"))
        if not self._envs[i].agents:
            raise InputError("it has no agents after a reset.")
        return self._observe_one(i, *outputs)

    def _step_one(self, i: int, actions: PyTree) -> tuple[Joint, list[list[Any]], dict[str, Any]]:
        """The observation, the agents' rewards and two flags, and their entries of the info."""
        each = zip(self._agents, self._team.unstack(actions), self._present[i], strict=True)
        given = {a: _as_action(self._declared[a], x) for a, x, is_present in each if is_present}
        obs, *results, info = unpack(self._envs[i].step(given), "step", _OF_A_STEP)
        named = dict(zip(("reward", "terminated", "truncated"), results, strict=True))
        numbers = [
            [float(as_number(what, x.get(a, 0) if a in given else 0, np)) for a in self._agents]
            for what, x in named.items()
        ]
        entries = {
            k: [infos.read_one(info.get(a), k) for a in self._agents] for k in self._info_keys
        }
        return self._observe_one(i, obs, info), numbers, entries

    def _observe_one(self, i: int, obs: Mapping[Any, Any], info: Mapping[Any, Any]) -> Joint:
        """An agent that has just ended may get no observation. It then keeps its last one."""
        env, team, own = self._envs[i], self._team, list(self._own[i])
        if strangers := [a for a in env.agents if a not in self._spaces or a not in obs]:
            raise InputError(
                f"its agent {strangers[0]!r} has no observation, or is not among possible_agents."
            )
        for j, (a, space) in enumerate(self._spaces.items()):
            if a in obs:
                what = f"the observation of {a}"
                own[j] = as_observations(declared_part(obs[a], space), space, what, (), np)
                if a in self._mask_sizes:
                    own[j] = infos.with_mask(
                        own[j], infos.mask_of(info.get(a), self._mask_sizes[a])
                    )
        self._own[i], world = own, None
        if team.central_critic and team.world_space is not None:
            world = as_observations(env.state(), team.world_space, "its state()", (), np)
        present: Any = np.array([a in env.agents for a in self._agents])
        return Joint(obs=team.stack(own, np), world=world, present=present)

    def _view(self, joints: Sequence[Joint], visible: np.ndarray) -> PyTree:
        batch = jax.tree.map(lambda *column: np.stack(column), *joints)
        return merge_leading(self._team.view(batch, visible, np))


def _as_action(space: Any, action: PyTree) -> Any:
    """Environments often use a discrete action as an index or a key, so it must be a scalar."""
    return jax.tree.map(lambda x: x[()], as_declared(space, action, clip=True))
