"""A function as a reference policy: its actions at a rollout's steps, as a distribution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import AxisName, PyTree
from jppo.envs import spaces
from jppo.envs.spaces import Box, Leaf
from jppo.math.collectives import varying
from jppo.math.trees import merge_leading, select, take
from jppo.players.base import Turn
from jppo.players.scripts import Script
from jppo.policy.acting import masks_of
from jppo.policy.model import Model
from jppo.policy.networks.actions import center_and_scale, from_env_action
from jppo.policy.networks.base import Inputs
from jppo.policy.networks.distributions import ActionDistribution

# Its Gaussian's standard deviation over half of the range, and the logit of what it chooses.
_SPREAD, _CERTAIN = 0.1, 30.0


class Teacher:
    """For a learner with this `model`. Its choice is certain, and its Box action a Gaussian."""

    def __init__(self, function: Callable[..., Any], model: Model, name: str) -> None:
        if model.network.has_own_distribution or model.box_kind == "beta":
            raise InputError(
                f"With a function as the {name}, the policy must be logits or a Gaussian, and not "
                "a beta distribution or a distribution object."
            )
        self._model, env = model, model.env
        self._scripts = [Script(function, env, i) for i in env.plays or range(env.num_agents)]

    def first_states(self, columns: int) -> list[PyTree]:
        return [script.first_state(columns // len(self._scripts)) for script in self._scripts]

    def follow(
        self, states: list[PyTree] | None, turns: Turn, ends: jax.Array, axis_name: AxisName
    ) -> tuple[ActionDistribution, list[PyTree]]:
        """For `[T, B]` turns: the distribution at each, and the states after the last."""
        shape, count = ends.shape, len(self._scripts)
        first = self.first_states(shape[1])

        def step(states: list[PyTree], now: tuple[Turn, jax.Array]) -> PyTree:
            actions, after = [], []
            for i, script in enumerate(self._scripts):
                turn, ended = take(now, slice(i, None, count))
                action, state = script.act(states[i], turn)
                actions.append(action)
                after.append(select(ended, first[i], state))
            return after, merge_leading(jax.tree.map(lambda *x: jnp.stack(x, 1), *actions))

        start = varying(states or first, axis_name)
        states, actions = jax.lax.scan(step, start, (turns, ends))
        model, space = self._model, self._model.env.action_space
        actions = select(turns.active, actions, spaces.example(space, shape))
        samples = from_env_action(space, merge_leading(actions), model.is_squashed)
        outputs = jax.tree.map(self._output, space, samples)
        masks = masks_of(model, Inputs(obs=turns.obs, episode_start=ends))
        return ActionDistribution(space, outputs, masks, model.box_kind).last(shape), states

    def _output(self, leaf: Leaf, x: jax.Array) -> PyTree:
        x = x.reshape(len(x), -1).astype(float)
        if isinstance(leaf, Box):
            scale = 1 if self._model.is_squashed else center_and_scale(leaf)[1]
            return x, jnp.broadcast_to(jnp.asarray(np.log(_SPREAD * scale), x.dtype), x.shape)
        hot = [jax.nn.one_hot(x[:, i].astype(int), n) for i, n in enumerate(spaces.choices(leaf))]
        return _CERTAIN * (jnp.concatenate(hot, axis=1) if hot else 2 * x - 1)
