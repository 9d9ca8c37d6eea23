"""`Agent`: the first argument of every stage of an `Algorithm`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.types import PyTree, Scalar
from jppo.config.config import Config
from jppo.math.collectives import axis_index, axis_size
from jppo.math.statistics import Moments, count_samples
from jppo.math.trees import shapes_of, take
from jppo.policy import acting
from jppo.policy.acting import Predictions
from jppo.policy.networks.base import Inputs, Values
from jppo.policy.normalization import normalize_obs, reward_scale
from jppo.policy.policy import Policy
from jppo.policy.view import STATIC, BaseAgent
from jppo.ppo.rollout import Rollout, empty_rollout, replay_inputs

if TYPE_CHECKING:
    from jppo.ppo.stages import Stages


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Agent(BaseAgent):
    """The learner, as a stage sees it. It is a pytree, so it can pass through `cond` and `scan`.

    Its methods are right on any number of devices, with a memory and with padding.

    Attributes:
        hyperparams: PPO's and the algorithm's, with their schedules applied.
        progress: The part of the run that is done, from 0 to 1.
        config: The run's config. Read hyperparameters from `hyperparams`, since sweeps and
            schedules change only those.
        opt_state: The optimizer's state for `params`, as `minimize` takes it. The default Adam
            keeps its moments as one flat vector, in the order of `jax.flatten_util.ravel_pytree`.
        stream: In `advantages`, `values` and `value_loss`, the name of the further reward stream
            that the stage is running for, or None for the environment's reward.
        obs: In `act`, the observations that are acted on, not normalized.
        episode_start: In `act`, whether each of them is the first of its episode.
    """

    config: Config = field(metadata=STATIC)
    opt_state: PyTree
    stream: str | None = field(default=None, metadata=STATIC)
    obs: PyTree = None
    episode_start: jax.Array | None = None
    _stages: "Stages" = field(metadata=STATIC)
    _extras: PyTree
    _local: PyTree
    _returns: Moments | None = None
    # Under `combine`, the indices that lead to this algorithm's own `_extras` and `_local`.
    _member: tuple[int, ...] = field(default=(), metadata=STATIC)
    _env_index: jax.Array | None = None
    # In a loss, each sample's column.
    _columns: jax.Array | None = None
    # The stage's steps as the network is given them: the first carry, the inputs and the actions.
    _replay: tuple[PyTree, Inputs, PyTree] | None = None
    _sees_normalized: bool = field(default=False, metadata=STATIC)

    def __repr__(self) -> str:
        return f"Agent(stream={self.stream!r}, hyperparams={self.hyperparams!r})"

    @property
    def extras(self) -> PyTree:
        """The algorithm's own state, which is the same on every device."""
        return _part(self._extras, self._member)

    @property
    def local(self) -> PyTree:
        """Its state for this device's columns, with a row for each entry of `env_index`."""
        local = _part(self._local, self._member)
        return local if self._columns is None else take(local, self._columns)

    @property
    def env_index(self) -> jax.Array:
        """For each column, the index of its environment among those of all devices.

        In a loss there is one for each sample, and in `curriculum` it is one number.
        """
        if self._env_index is not None:
            return self._env_index if self._columns is None else self._env_index[self._columns]
        each, envs = self._weights.model.env.num_agents, self.config.num_envs
        columns = self._shape[1] if self._shape else each * envs // axis_size(self._axis_name)
        return (axis_index(self._axis_name) * columns + jnp.arange(columns)) // each

    @property
    def reward_unit(self) -> Scalar:
        """The environment's reward that a scaled reward of 1 stands for. It moves between updates.

        Values and targets are in this unit too. From `advantages` on, it is that of the rollout.
        """
        factor = self.hyperparams.reward_scale
        return reward_scale(self._returns) / (1 if factor is None else factor)

    @property
    def example_rollout(self) -> Rollout:
        """A compact rollout of this device's size in which no step is valid, to fill a buffer."""
        return empty_rollout(self._weights.model, self.config.num_steps, len(self.env_index))

    def replace(self, **changes: PyTree) -> "Agent":
        """A copy with other `params`, `opt_state`, `extras` or `local`, as `update` returns it."""
        fields: dict[str, Any] = {}
        for name, x in changes.items():
            if name not in (known := ("params", "opt_state", "extras", "local")):
                raise unknown("argument of agent.replace", name, known)
            if name == "params":
                fields["_weights"] = self._weights.replace(params=x)
            elif name == "opt_state":
                fields[name] = x
            else:
                fields[f"_{name}"] = _with_part(getattr(self, f"_{name}"), self._member, x)
        return dataclasses.replace(self, **fields)

    def with_steps(self, rollout: Rollout) -> "Agent":
        """The agent whose `mean`, `minimize` and `apply` are over the steps of `rollout`."""
        if not isinstance(rollout, Rollout):
            raise InputError(
                "agent.predict, like agent.with_steps, takes a jppo.Rollout; got "
                f"{type(rollout).__name__}. In a loss, use agent.apply(params)."
            )
        carry, inputs = replay_inputs(self._weights.model, rollout, self._axis_name)
        agent = self._over(rollout.rewards.shape, rollout.valid)
        return dataclasses.replace(agent, _replay=(carry, inputs, rollout.actions))

    def with_return_flags(self, rollout: Rollout) -> Rollout:
        """`rollout` with the flags that the stage `advantages` gets, to estimate returns from.

        They account for `finite_horizon` and for padding. The return ends where `terminated`, and
        is bootstrapped from `next_values` where `truncated`, and at the last step.
        """
        return rollout._for_returns(bool(self.config.finite_horizon))

    def predict(self, params: PyTree, rollout: Rollout) -> Predictions:
        """What the network makes of every step of `rollout` under `params`, as `[T, B, ...]`."""
        return self.with_steps(rollout).apply(params)

    def apply(self, params: PyTree, obs: PyTree = None) -> Predictions:
        """The predictions for the stage's own steps under `params`, with the same carries.

        Args:
            params: The network's parameters.
            obs: Other observations for those steps, in the form that the stage has them: in a loss
                like `minibatch.obs`, which is normalized, and otherwise as the environment gives
                them. The `log_probs` stay those of the steps' own actions.
        """
        if self._replay is None or self._shape is None:
            raise InputError("agent.apply needs steps to run on, and this stage sees none.")
        (carry, inputs, actions), policy = self._replay, self.replace(params=params)._policy
        if obs is not None:
            inputs = inputs.replace(obs=_as_inputs(obs, inputs.obs, self._shape))
            policy = policy.replace(obs_moments=None) if self._sees_normalized else policy
        return acting.predict(policy, carry, inputs, actions, self._shape, self._stages.in_full)

    def normalize_obs(self, obs: PyTree) -> PyTree:
        """The environment's observations as the network sees them, and as `minibatch.obs` is."""
        return normalize_obs(obs, self._weights)

    def _over(self, shape: tuple[int, ...], valid: jax.Array | None) -> "Agent":
        is_counted = valid is not None and valid is self._valid  # which saves devices an exchange
        count = self._count if is_counted else count_samples(shape, valid, self._axis_name)
        by_column: Any = {"_env_index": None, "_columns": None, "_sees_normalized": False}
        return dataclasses.replace(self, _shape=shape, _valid=valid, _count=count, **by_column)

    @property
    def _policy(self) -> Policy:
        if self._stages.values is None:
            return self._weights
        stepless = dict.fromkeys(("_shape", "_valid", "_replay", "obs", "episode_start"))
        whole: Any = {"_member": (), "_local": None, "opt_state": None, **stepless}
        critic = jax.tree_util.Partial(_read_values, dataclasses.replace(self, **whole))
        return self._weights.replace(_critic=critic)


def _read_values(agent: Agent, params: PyTree, predictions: Predictions) -> Values:
    assert agent._stages.values is not None
    return agent._stages.values(agent.replace(params=params), predictions)


def _part(whole: PyTree, path: tuple[int, ...]) -> PyTree:
    return whole if whole is None or not path else _part(whole[path[0]], path[1:])


def _with_part(whole: PyTree, path: tuple[int, ...], part: PyTree) -> PyTree:
    if whole is None or not path:
        return part
    return tuple(_with_part(x, path[1:], part) if i == path[0] else x for i, x in enumerate(whole))


def _as_inputs(obs: PyTree, like: PyTree, shape: tuple[int, ...]) -> PyTree:
    expected = jax.tree.map(lambda x: [*shape, *x.shape[2:]], like)
    if shapes_of(obs) != expected:
        raise InputError(
            f"agent.apply takes an observation for each of the stage's {math.prod(shape)} steps, "
            f"of the shape {expected}; got {shapes_of(obs)}."
        )
    return jax.tree.map(lambda x, y: x.reshape(y.shape), obs, like)
