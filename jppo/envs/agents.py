"""The `Env` of several agents, out of functions that speak of each agent by its name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.compile.programs import Jit
from jppo.config.model import ModelConfig
from jppo.envs import spaces
from jppo.envs.arrange import as_number, as_observations
from jppo.envs.base import Env, Step
from jppo.envs.boundary import numeric
from jppo.envs.spaces import OBSERVATION, PLAYER, Discrete, is_padded
from jppo.envs.team import WORLD_STATE, Joint, Team

# The resets in which two agents may show that they get the same observation.
_PROBED_RESETS = 16


def at_once(
    env: Env,
    *,
    world_state: Callable[[PyTree, PyTree], PyTree] | None = None,
    present: Callable[[PyTree], Mapping[Any, Any]] | None = None,
    lineup: Callable[[PyTree], tuple[Mapping[Any, Any], Any]] | None = None,
    sides: Any = None,
    pays_absent: bool | None = None,
    shares_reward: bool | None = None,
    can_return: bool = True,
) -> Env:
    """`env` has its spaces, observations and actions in dicts by agent.

    Its rewards and flags may be such dicts too, or one value for all. `world_state` is a function
    of the state and the observations, and `present` one of the state. In its place, `lineup` finds
    in the observations who is present, and whether the episode goes on even if nobody is. `sides`
    is as in `Team.with_sides`. `pays_absent` and `shares_reward` are the team's. By default both
    hold if the reward is one value for all, and the first only if an agent can be out. Unless
    agents `can_return`, `present` counts only at a reset.
    """
    agents = list(env.observation_space)

    def first_world() -> PyTree:
        obs, state = env.reset(jax.random.key(0), env.params)
        return world_state and world_state(state, obs)

    def first_step() -> PyTree:
        key, actions = jax.random.key(0), spaces.example(env.action_space)
        raw = env.step(key, env.reset(key, env.params)[1], actions, env.params)
        return numeric((raw.reward, raw.terminated))

    def observe(obs: Any, state: PyTree) -> Joint:
        own = zip(agents, _by_agent("observations", obs, agents), strict=True)
        checked = [
            as_observations(x, env.observation_space[agent], f"the observation of {agent}", ())
            for agent, x in own
        ]
        flags, goes_on = lineup(obs) if lineup else (present and present(state), None)
        return Joint(
            obs=team.stack(checked),
            world=world_state and jax.tree.map(jnp.asarray, world_state(state, obs)),
            present=None if flags is None else _numbers("present", flags, agents).astype(bool),
            goes_on=goes_on,
        )

    def reset(key: jax.Array, params: PyTree) -> tuple[Joint, PyTree]:
        obs, state = env.reset(key, params)
        return observe(obs, state), state

    def step(key: jax.Array, state: PyTree, actions: PyTree, params: PyTree) -> Step:
        raw = env.step(key, state, dict(zip(agents, team.unstack(actions), strict=True)), params)
        names = ("reward", "terminated", "truncated")
        joint = observe(raw.obs, raw.state)
        return raw.replace(
            obs=joint if can_return else joint.replace(present=None),
            info=_for_each(raw.info, agents),
            **{name: _numbers(name, getattr(raw, name), agents) for name in names},
        )

    try:
        world = spaces.unbounded_like(jax.eval_shape(first_world))
        team = Team.of(env.observation_space, env.action_space, world).with_sides(sides)
        if shares_reward is None:
            reward, terminated = jax.eval_shape(first_step)
            shares_reward = not isinstance(reward, Mapping)
            if pays_absent is None:
                pays_absent = shares_reward and bool(present or isinstance(terminated, Mapping))
        team = team.replace(pays_absent=bool(pays_absent), shares_reward=shares_reward)
        space = team.observation_space
    except InputError as error:
        raise InputError(f"Environment {env.name}: {error}") from error
    return env.replace(
        reset=reset,
        step=step,
        observation_space=space,
        action_space=team.action_space,
        action_space_for=lambda _: team.action_space,
        team=team,
    )


def in_turns(env: Env, players: int, seat_to_move: Callable[[PyTree], Any]) -> Env:
    """`env` gives the observation of the player to move, and a reward for each seat."""
    space = env.observation_space
    if isinstance(space, dict) and PLAYER in space:
        raise InputError(
            f"Environment {env.name}: its observation has an entry {PLAYER!r}, which jppo adds "
            "itself. Give it another name."
        )

    def with_seat(obs: PyTree, seat: Any) -> PyTree:
        is_flat = isinstance(space, dict) and not is_padded(space) and isinstance(obs, Mapping)
        return {**(obs if is_flat else {OBSERVATION: obs}), PLAYER: seat}

    def reset(key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = env.reset(key, params)
        return with_seat(obs, seat_to_move(state)), state

    def step(key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Step:
        raw = env.step(key, state, action, params)
        if isinstance(raw.reward, Mapping) or jnp.asarray(raw.reward).shape != (players,):
            raise InputError(
                f"its reward must be an array with a number for each of its {players} seats; got "
                f"the shape {jax.tree.map(jnp.shape, raw.reward)}."
            )
        seat = seat_to_move(raw.state)
        return raw.replace(obs=with_seat(raw.obs, seat), reward=jnp.asarray(raw.reward))

    return env.replace(
        reset=reset,
        step=step,
        observation_space=with_seat(space, Discrete(players)),
        players=players,
    )


def as_seen(env: Env, config: ModelConfig) -> Env:
    """`env` with the observation space that its team's policy has under `config`."""
    if env.team is None:
        return env
    if not config.clip_actions:
        raise InputError(
            f"clip_actions=False is for one agent, but {env.name} has several, and each one's part "
            "of their shared action is clipped to its own bounds. Leave clip_actions out."
        )
    agent_id = _needs_ids(env, env.team) if config.agent_id is None else config.agent_id
    team = env.team.replace(agent_id=agent_id, central_critic=config.central_critic)
    privileged = (WORLD_STATE,) if config.central_critic else ()
    return env.replace(team=team, observation_space=team.observation_space, privileged=privileged)


def _needs_ids(env: Env, team: Team) -> bool:
    """A host's adapter has looked at its first observations already."""
    if team.needs_ids or env.is_detached or len(team) == 1:
        return team.needs_ids

    def first(key: jax.Array) -> Joint:
        return env.reset(key, env.params)[0].replace(world=None)

    with jax.core.eval_context():
        keys = jax.random.split(jax.random.key(0), _PROBED_RESETS)
        joint = jax.device_get(Jit(jax.vmap(first))(keys))
    return team.starting_with(joint.obs, joint.present).needs_ids


def _by_agent(what: str, values: Any, agents: Sequence[Any]) -> list[Any]:
    if not isinstance(values, Mapping) or not all(agent in values for agent in agents):
        found = f"the keys {list(values)}" if isinstance(values, Mapping) else type(values).__name__
        raise InputError(
            f"its {what} must be a dict with an entry for each of {agents}; got {found}."
        )
    return [values[agent] for agent in agents]


def _numbers(what: str, values: Any, agents: Sequence[Any]) -> jax.Array:
    if isinstance(values, Mapping):
        return jnp.stack([as_number(what, x) for x in _by_agent(what, values, agents)])
    if jnp.asarray(values).size != 1:
        raise InputError(
            f"its {what} has shape {jnp.asarray(values).shape}, but must be a dict by agent, or "
            "one number for all."
        )
    return jnp.broadcast_to(as_number(what, values), len(agents))


def _for_each(info: PyTree, agents: Sequence[Any]) -> PyTree:
    """`info` as `[A, ...]`. A dict by agent gives each its own, and all else is everyone's."""
    if not isinstance(info, Mapping):
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(agents), *x.shape)), numeric(info))
    if all(agent in info for agent in agents):
        own = [numeric(info[agent]) for agent in agents]
        if all(jax.tree.map(jnp.shape, x) == jax.tree.map(jnp.shape, own[0]) for x in own):
            stacked = jax.tree.map(lambda *column: jnp.stack(column), *own)
            if not isinstance(stacked, Mapping):
                return stacked
            return _for_each({k: x for k, x in info.items() if k not in agents}, agents) | stacked
    return {name: _for_each(x, agents) for name, x in info.items()}
