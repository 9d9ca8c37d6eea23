"""`Team`: agents that act at once, and how their spaces become those of one shared policy.

Each agent is a row: an observation of the shared space, and an action in the shared space. The
methods take `xp`, which is JAX's NumPy or the real one.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jppo.base.errors import InputError
from jppo.base.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.masks import mask_in, with_mask, without_mask
from jppo.envs.spaces import ACTION_MASK, Box, Discrete, Leaf, MultiBinary

# Entries of the shared policy's observation, beside the agent's own.
AGENT_ID, WORLD_STATE = "agent_id", "world_state"
# A team without sides reports each agent's return, unless it has more agents than this.
_MOST_REPORTED = 8


class Joint(struct.PyTreeNode, kw_only=True):
    """What an environment of A agents gives as its observation.

    Attributes:
        obs: Their observations as `Team.stack` makes them, `[A, ...]`.
        world: The state of the world, if the environment has one.
        present: Which of them act next, `[A]`. If it is None, all do until they have ended.
        goes_on: Whether the episode lasts even if nobody is present. None means that it doesn't.
    """

    obs: PyTree
    world: PyTree = None
    present: jax.Array | None = None
    goes_on: jax.Array | None = None


@dataclass(frozen=True, kw_only=True)
class Team:
    """Each agent's name and own spaces. `agent_id` and `central_critic` are the config's.

    Attributes:
        sides: If the agents oppose each other, the indices of those on each side, by its name.
            The mean of their returns is then no score.
        pays_absent: Whether the reward of an agent that is out of the game counts.
        shares_reward: Whether those on one side are known to get the same reward at every step.
        look_alike: Whether two agents have been seen to get the same observation.
    """

    names: tuple[str, ...]
    observation_spaces: tuple[PyTree, ...]
    action_spaces: tuple[PyTree, ...]
    world_space: PyTree = None
    agent_id: bool = False
    central_critic: bool = False
    sides: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    pays_absent: bool = False
    shares_reward: bool = False
    look_alike: bool = False

    @classmethod
    def of(
        cls, observations: Mapping[Any, PyTree], actions: Mapping[Any, PyTree], world: PyTree = None
    ) -> "Team":
        """From the spaces by agent, if one policy can serve them all."""
        names = tuple(map(str, observations))
        if not names or len(set(names)) < len(names) or set(observations) != set(actions):
            raise InputError(
                f"it has observation spaces for the agents {list(observations)}, and action spaces "
                f"for {list(actions)}. Each agent needs one of each, and a name of its own."
            )
        for name, space in observations.items():
            if taken := {AGENT_ID, WORLD_STATE} & set(space if isinstance(space, dict) else ()):
                raise InputError(
                    f"the observation of {name} has an entry {min(taken)!r}, which jppo adds "
                    "itself. Give it another name."
                )
        team = cls(
            names=names,
            observation_spaces=tuple(observations.values()),
            action_spaces=tuple(actions[name] for name in observations),
            world_space=world,
        )
        team.action_space  # noqa: B018, which raises if there is none
        return team

    def __len__(self) -> int:
        return len(self.names)

    def replace(self, **changes: Any) -> "Team":
        return dataclasses.replace(self, **changes)

    def with_sides(self, declared: Any) -> "Team":
        """From an environment's `agent_sides`: the names of each side's agents, or None."""
        if declared is None:
            return self
        is_lists = isinstance(declared, Mapping) and all(
            isinstance(x, list | tuple | set | frozenset) and x for x in declared.values()
        )
        sides = {str(k): [*map(str, x)] for k, x in declared.items()} if is_lists else {}
        if len(sides) < 2 or sorted(x for own in sides.values() for x in own) != sorted(self.names):
            raise InputError(
                f"its agent_sides is {declared!r:.200}, but must be a dict from the names of two "
                f"or more sides to lists of agents, with each of {list(self.names)} in one list."
            )
        return self.replace(
            sides={side: tuple(sorted(map(self.names.index, own))) for side, own in sides.items()}
        )

    @property
    def groups(self) -> dict[str, tuple[int, ...]]:
        """The agents whose return is reported under each name: a side's, or else one agent."""
        if self.sides or not 1 < len(self) <= _MOST_REPORTED:
            return self.sides
        return {name: (i,) for i, name in enumerate(self.names)}

    @property
    def sharing(self) -> list[tuple[int, ...]]:
        """The sets of agents that get one reward."""
        return ([*self.sides.values()] or [tuple(range(len(self)))]) if self.shares_reward else []

    def returns_by_group(self, returns: Any) -> dict[str, Any]:
        """From `[..., A]` to the mean of each of `groups`. NaN stands for not taking part."""
        xp, found = np if isinstance(returns, np.ndarray) else jnp, {}
        for name, agents in self.groups.items():
            own = returns[..., np.array(agents)]
            count = (own == own).sum(axis=-1).astype(own.dtype)
            found[name] = xp.nansum(own, axis=-1) / xp.where(count > 0, count, np.nan)
        return found

    @functools.cached_property
    def sees_alike(self) -> bool:
        return _are_alike([without_mask(space) for space in self.observation_spaces])

    @functools.cached_property
    def acts_alike(self) -> bool:
        return _are_alike(self.action_spaces)

    @functools.cached_property
    def action_space(self) -> PyTree:
        """The shared one: the most choices that any agent has, or a Box around all of theirs."""
        own = self.action_spaces
        if self.acts_alike:
            return jax.tree.map(_around, *own)
        if all(isinstance(space, Discrete) for space in own):
            return Discrete(max(space.n for space in own))
        if all(isinstance(space, Box) for space in own):
            return _around(*own)
        kinds = {name: spaces.outline(x) for name, x in zip(self.names, own, strict=True)}
        raise InputError(
            f"its agents have the action spaces {kinds}. They share one policy, so their spaces "
            "must be alike, or all Discrete, or all Box."
        )

    @functools.cached_property
    def own_elements(self) -> np.ndarray | None:
        """If their Boxes differ in size, which elements of the shared one each has, `[A, size]`."""
        if not isinstance(self.action_space, Box):
            return None
        sizes = np.array([*map(spaces.size, self.action_spaces)])
        return np.arange(sizes.max()) < sizes[:, None] if sizes.min() < sizes.max() else None

    @functools.cached_property
    def stacked_space(self) -> PyTree:
        """That of one row of `stack`."""
        own = [without_mask(space) for space in self.observation_spaces]
        space = jax.tree.map(_around, *own) if self.sees_alike else _vector(max(map(_width, own)))
        masks = [mask_in(space) for space in self.observation_spaces]
        if isinstance(actions := self.action_space, Discrete):
            is_masked = any(masks) or not self.acts_alike
            return with_mask(space, MultiBinary((actions.n,)) if is_masked else None)
        if not _are_alike(masks):
            raise InputError("either all its agents must have an action_mask alike, or none.")
        return with_mask(space, masks[0] or None)

    @functools.cached_property
    def observation_space(self) -> PyTree:
        """That of one row of `view`, which the policy sees."""
        more: dict[str, PyTree] = {AGENT_ID: Discrete(len(self))} if self.agent_id else {}
        if self.central_critic:
            everyone = _vector(len(self) * _width(without_mask(self.stacked_space)))
            more[WORLD_STATE] = everyone if self.world_space is None else self.world_space
        return spaces.with_entries(self.stacked_space, more)

    def stack(self, observations: Sequence[PyTree], xp: ModuleType = jnp) -> PyTree:
        """One observation of each agent's own space, as `[A, ...]`."""
        return jax.tree.map(
            lambda leaf, *column: xp.stack(column).astype(spaces.dtype(leaf)),
            self.stacked_space,
            *(self.row(i, obs, xp) for i, obs in enumerate(observations)),
        )

    def row(self, agent: int, obs: PyTree, xp: ModuleType = jnp) -> PyTree:
        """An observation of the agent's own space, in the shapes of `stacked_space`.

        If the spaces differ, it is flattened, and padded with zeros to the longest.
        """
        shared, actions = self.stacked_space, self.action_spaces[agent]
        row, mask = without_mask(obs), mask_in(obs)
        if not self.sees_alike:
            (width,) = jax.tree.leaves(without_mask(shared))[0].shape
            flat = _flatten(without_mask(self.observation_spaces[agent]), row, (), xp)
            row = _pad(flat, width, xp)
        if mask_in(shared) and isinstance(actions, Discrete):
            legal = xp.ones(actions.n, bool) if mask is None else _flags(mask, actions.n)
            mask = _pad(legal.astype(np.int32), self.action_space.n, xp)
        return with_mask(row, mask)

    def view(self, joint: Joint, visible: Any, xp: ModuleType = jnp) -> PyTree:
        """The policy's observations `[B, A, ...]`. An agent that is not `visible` sees zeros."""

        def hide(x: Any) -> Any:
            flags = visible.reshape(visible.shape + (1,) * (x.ndim - 2))
            return xp.where(flags, x, xp.zeros((), x.dtype))

        def for_each(x: Any) -> Any:
            return xp.broadcast_to(x[:, None], visible.shape + x.shape[1:])

        own, mask = jax.tree.map(hide, without_mask(joint.obs)), mask_in(joint.obs)
        more = {} if mask is None else {ACTION_MASK: mask}
        if self.agent_id:
            more[AGENT_ID] = xp.broadcast_to(xp.arange(len(self), dtype=np.int32), visible.shape)
        if self.central_critic:
            world = joint.world
            if self.world_space is None:
                space = without_mask(self.stacked_space)
                world = hide(_flatten(space, own, visible.shape, xp)).reshape(len(visible), -1)
            more[WORLD_STATE] = jax.tree.map(lambda x: hide(for_each(x)), world)
        return spaces.with_entries(own, more)

    def own_part(self, rows: PyTree) -> PyTree:
        """Rows of any `view` of these agents, as those of `stack`."""
        if not isinstance(rows, dict) or not rows.keys() & {AGENT_ID, WORLD_STATE}:
            return rows
        space = self.stacked_space
        has_entries = isinstance(space, dict) and not spaces.is_padded(space)
        return {name: rows[name] for name in space} if has_entries else rows[spaces.OBSERVATION]

    def unstack(self, actions: PyTree, batch: tuple[int, ...] = ()) -> list[PyTree]:
        """The shared policy's actions `[A, *batch, ...]`, each within its agent's own space."""

        def fit(space: Leaf, x: Any) -> Any:
            if isinstance(space, Box):
                x = x.reshape(*batch, -1)[..., : spaces.size(space)].reshape(batch + space.shape)
            return spaces.as_action(space, x)

        rows = (jax.tree.map(lambda x, i=i: x[i, ...], actions) for i in range(len(self)))
        return [
            spaces.clip(space, jax.tree.map(fit, space, row))
            for space, row in zip(self.action_spaces, rows, strict=True)
        ]

    def to_plain(self) -> dict[str, Any]:
        return {
            "names": list(self.names),
            "observation_spaces": [*map(spaces.to_plain, self.observation_spaces)],
            "action_spaces": [*map(spaces.to_plain, self.action_spaces)],
            "world_space": self.world_space and spaces.to_plain(self.world_space),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Team":
        observations, actions = (
            dict(zip(plain["names"], map(spaces.from_plain, plain[side]), strict=True))
            for side in ("observation_spaces", "action_spaces")
        )
        world = plain["world_space"]
        return cls.of(observations, actions, world and spaces.from_plain(world))

    @property
    def needs_ids(self) -> bool:
        """Whether the shared policy has to be told which agent it acts for."""
        return self.look_alike or bool(self.sides) or not (self.sees_alike and self.acts_alike)

    def starting_with(self, obs: PyTree, present: np.ndarray | None) -> "Team":
        """With `look_alike` found from the stacked observations of N resets, `[N, A, ...]`."""
        leaves, owners = jax.tree.leaves(without_mask(obs)), dict[bytes, int]()
        is_there = np.ones(leaves[0].shape[:2], bool) if present is None else present
        for episode, agent in np.argwhere(is_there):
            seen = b"".join(x[episode, agent].tobytes() for x in leaves)
            if owners.setdefault(seen, agent) != agent:
                return self.replace(look_alike=True)
        return self


def _are_alike(own: Sequence[PyTree]) -> bool:
    return all(spaces.outline(space) == spaces.outline(own[0]) for space in own)


def _around(*own: Leaf) -> Leaf:
    """The first of some spaces that are alike, or for Boxes one that holds them all."""
    boxes = [space for space in own if isinstance(space, Box)]
    if not boxes or all(spaces.to_plain(box) == spaces.to_plain(boxes[0]) for box in boxes):
        return own[0]
    size = max(map(spaces.size, boxes))
    shape = boxes[0].shape if _are_alike(boxes) else (size,)
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    for box in boxes:
        part = slice(spaces.size(box))
        low[part] = np.minimum(low[part], np.broadcast_to(box.low, box.shape).ravel())
        high[part] = np.maximum(high[part], np.broadcast_to(box.high, box.shape).ravel())
    dtype = jnp.result_type(*(box.dtype for box in boxes))
    return Box(low.reshape(shape), high.reshape(shape), shape, dtype)


def _flags(mask: Any, count: int) -> Any:
    if getattr(mask, "size", None) != count:
        raise InputError(f"an agent with {count} actions needs an action_mask of {count} flags.")
    return mask.ravel() != 0


def _vector(width: int) -> Box:
    return Box(-np.inf, np.inf, (width,), np.dtype(float_dtype()))


def _width(space: PyTree) -> int:
    return sum(map(spaces.one_hot_size, jax.tree.leaves(space)))


def _flatten(space: PyTree, obs: PyTree, leading: tuple[int, ...], xp: ModuleType) -> Any:
    """As the built-in encoder does it: choices one-hot, and uint8 within [0, 1]."""
    parts = []
    for leaf, x in zip(jax.tree.leaves(space), jax.tree.leaves(obs), strict=True):
        x = x.reshape(math.prod(leading), -1)
        if sizes := spaces.choices(leaf):
            parts += [x[:, i, None] == xp.arange(n)[None] for i, n in enumerate(sizes)]
        else:
            parts.append(x / spaces.byte_scale(leaf) if x.dtype == np.uint8 else x)
    return xp.concatenate([x.astype(float_dtype()) for x in parts], axis=1).reshape(*leading, -1)


def _pad(vector: Any, width: int, xp: ModuleType) -> Any:
    return xp.concatenate([vector, xp.zeros(width - len(vector), vector.dtype)])
