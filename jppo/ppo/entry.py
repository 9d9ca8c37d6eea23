"""The entry points: `make_train`, and `make_ppo` for its parts."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jppo.core.collectives import axis_size
from jppo.core.types import AxisName, PyTree
from jppo.ppo import acting, algorithm, devices
from jppo.ppo.algorithm import Metrics
from jppo.ppo.arguments import check_env_params, check_hyperparams, check_key
from jppo.ppo.assemble import assemble
from jppo.ppo.collect import collect
from jppo.ppo.config import Config, as_config
from jppo.ppo.context import Context
from jppo.ppo.devices import ROLLOUT, SAME, STATE
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.intake import as_observations, check_rollout
from jppo.ppo.optimizer import MakeOptimizer
from jppo.ppo.policy import Policy, decide
from jppo.ppo.rollout import History, Rollout
from jppo.ppo.state import Result, State


class PPO:
    """The algorithm as pure functions, each of which works under `jit` and `vmap`."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._unsplit = ctx, dataclasses.replace(ctx, axis_name=None)
        self._init = self._compile(algorithm.init, (SAME, SAME, SAME), STATE)
        self._collect = self._compile(collect, (STATE,), (STATE, ROLLOUT))
        self._learn = self._compile(algorithm.learn, (STATE, ROLLOUT), (STATE, SAME))
        self._train_step = self._compile(algorithm.train_step, (STATE,), (STATE, SAME))
        self._init_unsplit = jax.jit(functools.partial(algorithm.init, self._unsplit))
        self._learn_unsplit = jax.jit(functools.partial(algorithm.learn, self._unsplit))

    @property
    def config(self) -> Config:
        """The config, with `num_devices`, `finite_horizon` and `chunk_length` resolved."""
        return self._ctx.config

    def init(
        self, key: jax.Array, hyperparams: Hyperparams | None = None, env_params: PyTree = None
    ) -> State:
        """A new agent and fresh environments. The state keeps `hyperparams` and `env_params`."""
        ctx = self._ctx
        args = (
            check_key(key),
            check_hyperparams(ctx, hyperparams),
            check_env_params(ctx, env_params),
        )
        if ctx.axis_name not in (None, devices.AXIS) and self._callers_devices() is None:
            return self._init_unsplit(*args)  # the whole state, for the caller to split
        return self._init(*args)

    def train_step(self, state: State) -> tuple[State, Metrics]:
        """`collect`, and then `learn`."""
        self._shares()
        return self._train_step(state)

    def collect(self, state: State) -> tuple[State, Rollout]:
        """Step every environment `num_steps` times. Only `state.collector` changes."""
        self._shares()
        return self._collect(state)

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        """Run the epochs on a rollout of any size that divides. Only `state.learner` changes."""
        if not isinstance(rollout, Rollout):
            raise ValueError(f"learn takes a jppo.Rollout; got {type(rollout).__name__}.")
        # Devices that jppo chose suit the config's rollout. They are no reason to refuse another.
        own_size = np.shape(rollout.rewards) == (self.config.num_steps, self.config.num_envs)
        if self._ctx.chose_devices and not own_size:
            return self._learn_unsplit(state, check_rollout(self._ctx, rollout, 1, False))
        return self._learn(state, check_rollout(self._ctx, rollout, *self._shares()))

    def act(
        self, state: State, obs: PyTree, key: jax.Array, history: History | None = None
    ) -> acting.Decision:
        """Sample actions for raw observations `[B, ...]`. No `history` starts an episode."""
        first = jax.tree.leaves(obs, is_leaf=lambda x: isinstance(x, list))[0]
        obs = as_observations(self._ctx, obs, "obs", np.shape(first)[:1] or (1,))
        return decide(self.policy(state), obs, history, check_key(key))

    def policy(self, state: State) -> Policy:
        """The agent of `state`, with its normalizer and memory, for use and for evaluation."""
        return Policy.of(self._unsplit, state.learner)

    def _compile(self, function: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        bound = functools.partial(function, self._ctx)
        if self._ctx.axis_name != devices.AXIS:
            return jax.jit(bound)
        sharded = devices.shard(bound, self.config.num_devices or 1, ins, outs)

        def call(*args: Any) -> Any:
            if self._ctx.chose_devices and devices.inside_shard_map():  # the caller's come first
                return function(self._unsplit, *args)
            return sharded(*args)

        return jax.jit(call)

    def _callers_devices(self) -> int | None:
        """The size of the caller's own axis, if we are inside it."""
        try:
            size = axis_size(self._ctx.axis_name)
        except NameError:
            return None
        if self.config.num_devices not in (None, size):
            raise ValueError(
                f"num_devices={self.config.num_devices}, but the axis {self._ctx.axis_name!r} "
                f"has {size} devices. Leave num_devices out."
            )
        devices.sizes_on(self.config, size).check()
        return size

    def _shares(self) -> tuple[int, bool]:
        """The number of devices, and whether our arguments are already one device's share."""
        if self._ctx.axis_name in (None, devices.AXIS):
            return self.config.num_devices or 1, False
        if (size := self._callers_devices()) is None:
            raise ValueError(
                f"make_ppo was given axis_name={self._ctx.axis_name!r}, so call this inside a "
                "shard_map over that axis."
            )
        return size, True


def make_ppo(
    config: Config | Mapping[str, Any],
    *,
    env: Any = None,
    network: Any = None,
    optimizer: MakeOptimizer | None = None,
    memory_cell: Callable[[int], Any] | None = None,
    extra_loss: Callable[..., jax.Array] | None = None,
    axis_name: AxisName = None,
) -> PPO:
    """PPO as its parts: `init`, `train_step`, `collect`, `learn`, `act` and `policy`.

    Args:
        config: A `Config`, or a mapping of its fields.
        env: A JAX environment object, in place of `config.env`.
        network: A linen module, a function from `nnx.Rngs` to an NNX module, or a pair of
            functions `(init, apply)`. It maps observations to `(policy, value)`.
        optimizer: A function from a learning rate to an optax transformation. Adam by default.
        memory_cell: With `memory="custom"`, a function from a size to a linen recurrent cell.
        extra_loss: `(params, minibatch, predictions) -> loss`, added to PPO's own.
        axis_name: The axis of the caller's own `shard_map`, over which the envs are split.
    """
    ctx = assemble(
        as_config(config),
        env=env,
        network=network,
        optimizer=optimizer,
        memory_cell=memory_cell,
        extra_loss=extra_loss,
        axis_name=axis_name,
    )
    return PPO(ctx)


def make_train(
    config: Config | Mapping[str, Any],
    *,
    env: Any = None,
    network: Any = None,
    optimizer: MakeOptimizer | None = None,
    memory_cell: Callable[[int], Any] | None = None,
    extra_loss: Callable[..., jax.Array] | None = None,
) -> Callable[..., Result]:
    """A whole run as a pure function, `train(key, hyperparams=None, env_params=None) -> Result`.

    The arguments are those of `make_ppo`.

    >>> train = make_train(Config(env="CartPole-v1", total_timesteps=4096))
    >>> jax.jit(train)(jax.random.key(0)).metrics["episode_return"].shape
    (2,)
    """
    ppo = make_ppo(
        config,
        env=env,
        network=network,
        optimizer=optimizer,
        memory_cell=memory_cell,
        extra_loss=extra_loss,
    )
    return scan_updates(ppo)


def scan_updates(ppo: PPO) -> Callable[..., Result]:
    """`init`, and then `train_step` for every update of the run."""

    def step(state: State, _: None) -> tuple[State, Metrics]:
        return ppo.train_step(state)

    def train(
        key: jax.Array, hyperparams: Hyperparams | None = None, env_params: PyTree = None
    ) -> Result:
        # Folding the start's constants into the loop would round differently from `jppo.run`.
        state = jax.lax.optimization_barrier(ppo.init(key, hyperparams, env_params))
        state, metrics = jax.lax.scan(step, state, length=ppo.config.num_updates)
        return Result(state=state, metrics=metrics)

    return train
