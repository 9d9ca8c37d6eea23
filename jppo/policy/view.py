"""`BaseAgent`: what the stages of PPO and the step of an offline learner are both given."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import AxisName, PyTree, Scalar, as_float
from jppo.config.hyperparams import Hyperparams
from jppo.envs import spaces
from jppo.envs.sequences import cleared
from jppo.math.collectives import axis_size, psum, varying
from jppo.math.statistics import Moments, count_samples, moments, part_of_mean
from jppo.policy.networks.actions import as_samples
from jppo.policy.networks.torsos import as_vector
from jppo.policy.optimizer import Optimizer
from jppo.policy.policy import Policy

Metrics = dict[str, jax.Array]
STATIC = {"static": True}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class BaseAgent:
    """A read-only view of the learner. Its methods pool over devices, and leave padding out.

    Attributes:
        hyperparams: PPO's and the algorithm's, with their schedules applied.
        progress: The part of the run that is done, from 0 to 1.
    """

    hyperparams: Hyperparams
    progress: jax.Array
    _weights: Policy
    _optimizer: Optimizer = field(metadata=STATIC)
    _axis_name: AxisName = field(default=None, metadata=STATIC)
    # The shape of the steps that this stage sees, which are real, and how many on all devices.
    _shape: tuple[int, ...] | None = field(default=None, metadata=STATIC)
    _valid: jax.Array | None = None
    _count: int | jax.Array = 0

    @property
    def params(self) -> PyTree:
        """The network's parameters. In a loss, they are those that are being differentiated."""
        return self._weights.params

    @property
    def example_obs(self) -> PyTree:
        """A batch of one observation of zeros, to initialize further networks with."""
        return spaces.example(self._weights.model.env.observation_space, (1,))

    @property
    def example_actions(self) -> PyTree:
        """The same for an action."""
        space = self._weights.model.env.action_space
        return as_samples(space, spaces.example(space, (1,)))

    def flatten_obs(self, obs: PyTree) -> jax.Array:
        """Observations of any structure as `[..., features]`: choices one-hot, and no mask."""
        spec = self._weights.model.architecture

        def flatten(space: spaces.Leaf, x: jax.Array) -> jax.Array:
            leading = x.shape[: x.ndim - len(space.shape)]
            return as_vector(space, x.reshape(-1, *space.shape)).reshape(*leading, -1)

        seen = (spec.seen_by("critic", tree) for tree in (spec.observation_space, cleared(obs)))
        return jnp.concatenate(jax.tree.leaves(jax.tree.map(flatten, *seen)), axis=-1)

    def mean(self, x: jax.Array) -> jax.Array:
        """The mean over the valid steps of all devices. Any axes after the steps' are kept."""
        x, shape = as_float(x), self._shape
        if shape is None:
            raise InputError("agent.mean needs steps to average over, and this stage sees none.")
        if x.shape[: len(shape)] != shape:
            raise InputError(
                f"agent.mean takes an array that starts with this stage's steps, {list(shape)}; "
                f"got the shape {list(x.shape)}."
            )
        part = part_of_mean(x, axes=tuple(range(len(shape))), mask=self._valid, count=self._count)
        return psum(part, self._axis_name)

    def optimizer_state(self, params: PyTree) -> PyTree:
        """The first `opt_state` that `minimize` needs for further parameters."""
        return self._optimizer.init(params, self.hyperparams)

    def minimize(
        self,
        loss: Callable[[PyTree], Any],
        params: PyTree,
        opt_state: PyTree,
        *,
        learning_rate: Scalar | None = None,
    ) -> tuple[PyTree, PyTree, Metrics]:
        """One step of the run's optimizer on any `params`.

        It is skipped if it is not finite, or if none of the stage's steps is valid.

        Args:
            loss: Maps `params` to a loss, or to `(loss, metrics)`. Each is one number, or one for
                each step, which is averaged as `mean` does.
            learning_rate: By default, the current one of the run.

        Returns:
            The new parameters, the new `opt_state`, and the metrics with `grad_norm` and
            `skipped_updates` added.
        """
        packed, unpack = self._optimizer.pack(params)

        def objective(packed: PyTree) -> tuple[jax.Array, dict[str, Any]]:
            value, metrics = split_metrics(loss(unpack(packed)))
            if jnp.shape(value) not in ((), self._shape):
                raise InputError(
                    "The loss of agent.minimize must be one number, or one for each step, "
                    f"{list(self._shape or ())}; got the shape {list(jnp.shape(value))}."
                )
            if taken := metrics.keys() & {"grad_norm", "skipped_updates"}:
                raise InputError(
                    f"The loss of agent.minimize returns a metric {min(taken)!r}, but minimize "
                    "reports one of that name itself. Rename it."
                )
            report = jax.tree.map(self._part_of_mean, {"loss": value, "metrics": metrics})
            return report["loss"], report

        def gradient(packed: PyTree) -> PyTree:
            own = jax.grad(objective, has_aux=True)(varying(packed, self._axis_name))
            return psum(own, self._axis_name)

        hyperparams = self.hyperparams
        if learning_rate is not None:
            hyperparams = dataclasses.replace(hyperparams, learning_rate=learning_rate)
        has_steps = self._valid is None or self._count > 0  # momentum would move them even so
        step = self._optimizer.guarded_step(
            gradient, packed, opt_state, hyperparams, lambda _: has_steps
        )
        own = {"grad_norm": step.grad_norm, "skipped_updates": (~step.is_finite).astype(jnp.int32)}
        return unpack(step.packed), step.opt_state, step.report["metrics"] | own

    def _moments(self, x: jax.Array) -> Moments:
        """The mean and the variance over the same steps as `mean`."""
        axes, axis_name = len(self._shape or ()), self._axis_name
        return moments(
            x, sample_axes=axes, mask=self._valid, axis_name=axis_name, count=self._count
        )

    def _over_items(self, is_item: jax.Array | None) -> Self:
        """With the flags of a padded list, a view whose means are over the valid steps' items."""
        if is_item is None:
            return self
        valid = is_item if self._valid is None else is_item & self._valid[..., None]
        count = count_samples(valid.shape, valid, self._axis_name)
        return dataclasses.replace(self, _shape=valid.shape, _valid=valid, _count=count)

    def _part_of_mean(self, x: jax.Array) -> jax.Array:
        """Summed over the devices, this gives the mean of `x`, and so does its gradient."""
        x = self.mean(x) if jnp.shape(x) == self._shape else as_float(x)
        return varying(x, self._axis_name) / axis_size(self._axis_name)


def split_metrics(result: Any) -> tuple[Any, Any]:
    """A loss and its metrics, from `loss` or `(loss, metrics)`."""
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0], dict(result[1])
    return result, {}
