"""One agent's rows of the shared spaces, in the form that its environment gives and takes."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.arrange import arrange
from jppo.envs.base import Env
from jppo.envs.masks import has_mask, read_masks
from jppo.envs.spaces import ACTION_MASK, IS_ITEM, ITEMS, OBSERVATION, PLAYER, Box, Discrete, Leaf
from jppo.envs.team import AGENT_ID, WORLD_STATE
from jppo.math.trees import take


class Form:
    """That of the `agent` with this index in a team, or in this seat.

    Attributes:
        name: The agent's, or in a game the number of its seat.
    """

    def __init__(self, env: Env, agent: int) -> None:
        self._env, team = env, env.team or env.seats
        self.name: Any = env.team.names[agent] if env.team else agent
        space = team.observation_spaces[agent] if team else env.observation_space
        space = _without(space, PLAYER) if env.in_turns and not team else space
        self._space = _without(space, ACTION_MASK) if env.adds_mask else space
        self.actions = team.action_spaces[agent] if team else env.action_space

    def observe(self, rows: PyTree) -> tuple[PyTree, PyTree]:
        """Its own observations of a batch, and for each part of its action the legal choices."""
        env, own, count = self._env, self._space, len(jax.tree.leaves(rows)[0])
        masks = read_masks(env.action_space, rows, (count,), env.observation_space)
        if masks is None or not isinstance(self.actions, Discrete):
            masks = jax.tree.map(lambda _: None, self.actions) if masks is None else masks
        else:
            masks = masks[:, : self.actions.n]
        masks = jax.tree.map(functools.partial(_legal_choices, count), self.actions, masks)

        added = (ACTION_MASK, *[AGENT_ID, WORLD_STATE] * bool(env.team), *[PLAYER] * env.in_turns)
        obs, space, bare = (
            _without(rows, *added),
            _without(env.observation_space, *added),
            _without(own, ACTION_MASK),
        )
        if spaces.outline(space) != spaces.outline(bare):
            obs = _unflattened(bare, obs)
        if has_mask(own):
            is_row = spaces.outline(own[ACTION_MASK]) == spaces.outline(
                env.observation_space[ACTION_MASK]
            )
            mask = (
                rows[ACTION_MASK]
                if is_row
                else masks.reshape(count, *own[ACTION_MASK].shape).astype(int)
            )
            is_wrapped = own.keys() == {OBSERVATION, ACTION_MASK}
            obs = ({OBSERVATION: obs} if is_wrapped else obs) | {ACTION_MASK: mask}
        elif isinstance(own, dict) and own.keys() == {OBSERVATION}:
            obs = {OBSERVATION: obs}
        return obs, masks

    def in_python(self, obs: PyTree) -> PyTree:
        """One of those, with a choice as an `int`, and with each list as long as it is."""

        def plain(space: PyTree, x: PyTree) -> PyTree:
            if not spaces.is_padded(space):
                return int(x) if isinstance(space, Discrete) else np.array(x)
            places = np.flatnonzero(x[IS_ITEM])
            if space[IS_ITEM].stacked:
                return take(x[ITEMS], places)
            return tuple(take(x[ITEMS], i) for i in places)

        return jax.tree.map(plain, self._space, obs, is_leaf=spaces.is_padded)

    @property
    def has_lists(self) -> bool:
        return any(map(spaces.is_padded, jax.tree.leaves(self._space, is_leaf=spaces.is_padded)))

    def checked(self, action: Any, what: str, xp: ModuleType) -> PyTree:
        """One action that a function gave, in the shapes and dtypes of the agent's space."""
        action = arrange(action, self.actions, what, (), xp)
        return jax.tree.map(lambda leaf, x: x.astype(spaces.dtype(leaf)), self.actions, action)

    def as_rows(self, actions: PyTree) -> PyTree:
        """A batch of those, within its bounds and in the shared space."""

        def padded(shared: Leaf, x: jax.Array) -> jax.Array:
            x = x.reshape(len(x), -1)
            x = jnp.pad(x, [(0, 0), (0, spaces.size(shared) - x.shape[1])])
            return spaces.as_action(shared, x.reshape(len(x), *shared.shape))

        return jax.tree.map(padded, self._env.action_space, spaces.clip(self.actions, actions))

    def is_illegal(self, actions: PyTree, masks: PyTree, xp: ModuleType) -> Any:
        """For each of a batch of actions."""

        def of_part(leaf: Leaf, x: Any, legal: Any) -> Any:
            x = x.reshape(len(x), -1)
            if isinstance(leaf, Box):
                return ~xp.isfinite(x).all(axis=1)
            if not (sizes := spaces.choices(leaf)):
                is_forced = legal.shape[1] > x.shape[1]
                sizes = (2,) * x.shape[1]
                legal = (
                    legal if is_forced else xp.stack([legal | True, legal], 2).reshape(len(x), -1)
                )
            counts = np.array([sizes])
            places = xp.clip(x, 0, counts - 1) + counts.cumsum()[None] - counts
            return ((x < 0) | (x >= counts) | ~xp.take_along_axis(legal, places, 1)).any(axis=1)

        flags = jax.tree.leaves(jax.tree.map(of_part, self.actions, actions, masks))
        return functools.reduce(xp.logical_or, flags)

    def refusal(self, who: str, action: PyTree, mask: PyTree) -> InputError:
        """For one action that is illegal."""
        if isinstance(self.actions, Discrete):
            legal = f"the legal ones are {np.flatnonzero(mask).tolist()!s:.200}"
        else:
            is_masked = has_mask(self._env.observation_space)
            legal = f"it must be a finite one of {spaces.outline(self.actions)}"
            legal += f", under the mask {_listed(mask)!s:.200}" * is_masked
        agent = f" for {self.name}" if self._env.team else ""
        advice = " A parameter called mask gets them." * has_mask(self._env.observation_space)
        return InputError(
            f"{who} gave the illegal action {_listed(action)!s:.200}{agent} in {self._env.name}: "
            f"{legal}.{advice}"
        )


def _listed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x).tolist(), tree)


def _without(obs: PyTree, *names: str) -> PyTree:
    """An observation or its space without these entries. What was wrapped beside them is bare."""
    if not isinstance(obs, dict) or spaces.is_padded(obs):
        return obs
    rest = {name: x for name, x in obs.items() if name not in names}
    return rest[OBSERVATION] if rest.keys() == {OBSERVATION} else rest


def _legal_choices(count: int, leaf: Leaf, mask: jax.Array | None) -> jax.Array | None:
    if mask is None and not isinstance(leaf, Box):
        return jnp.ones((count, spaces.one_hot_size(leaf)), bool)
    return mask


def _unflattened(space: PyTree, rows: jax.Array) -> PyTree:
    """The inverse of what `Team.row` does where the agents' spaces differ."""
    leaves, tree = jax.tree.flatten(space)
    parts, found = jnp.split(rows, np.cumsum([*map(spaces.one_hot_size, leaves)]), 1), []
    for leaf, x in zip(leaves, parts, strict=False):
        if sizes := spaces.choices(leaf):
            x = jnp.stack([y.argmax(1) for y in jnp.split(x, np.cumsum(sizes)[:-1], 1)], 1)
        elif isinstance(leaf, Box) and leaf.dtype == np.uint8:
            x = jnp.round(x * spaces.byte_scale(leaf))
        found.append(x.reshape(len(x), *leaf.shape).astype(spaces.dtype(leaf)))
    return jax.tree.unflatten(tree, found)
