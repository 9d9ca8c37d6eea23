"""`make_ppo`: the parts of a run, as pure functions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.signatures import checks_keywords
from jppo.base.types import AxisName, PyTree
from jppo.checks.hyperparams import check_hyperparams, default_hyperparams
from jppo.checks.rollouts import check_rollout
from jppo.config.config import Config
from jppo.config.hyperparams import Hyperparams
from jppo.envs.parameters import effective_params
from jppo.math.collectives import axis_size
from jppo.math.randomness import check_key
from jppo.policy.acting import Decision, History, decide
from jppo.policy.parts import Parts
from jppo.policy.policy import Policy, checked_obs
from jppo.policy.view import Metrics
from jppo.ppo import train as ppo
from jppo.ppo.rollout import Rollout
from jppo.ppo.state import State
from jppo.ppo.trainer import Trainer
from jppo.train import sharding
from jppo.train.sharding import ROLLOUT, SAME, STATE, compile_for_devices
from jppo.train.trainers import make_trainer


class PPO:
    """The algorithm as pure functions, each of which works under `jit` and `vmap`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._init = compile_for_devices(trainer, ppo.init, SAME, STATE)
        self._collect = compile_for_devices(
            trainer, trainer.source.collect, (STATE,), (STATE, ROLLOUT)
        )
        self._learn = compile_for_devices(
            trainer, trainer.source.learn, (STATE, ROLLOUT), (STATE, SAME)
        )
        self._train_step = compile_for_devices(trainer, ppo.train_step, (STATE,), (STATE, SAME))
        unsplit = dataclasses.replace(trainer, axis_name=None)
        self._init_unsplit = compile_for_devices(unsplit, ppo.init, SAME, STATE)
        self._learn_unsplit = compile_for_devices(unsplit, trainer.source.learn, None, None)

    @property
    def config(self) -> Config:
        """The config, with jppo's choices in place of each None that leaves a choice to it."""
        return self._trainer.config

    @property
    def hyperparams(self) -> Hyperparams:
        """The config's hyperparameters and the algorithm's, to `replace` some and pass them on."""
        return default_hyperparams(self.config, self._trainer.algorithm)

    @property
    def env_params(self) -> PyTree:
        """The environment's default parameters, or None if it has none."""
        return self._trainer.model.env.params

    def __repr__(self) -> str:
        return f"PPO({self.config!r}, algorithm={self._trainer.algorithm!r})"

    def init(
        self, key: jax.Array, hyperparams: Hyperparams | None = None, env_params: PyTree = None
    ) -> State:
        """A new agent and fresh environments. The state keeps `hyperparams` and `env_params`."""
        args = checked_arguments(self._trainer, key, hyperparams, env_params)
        if self._trainer.axis_name not in (None, sharding.AXIS) and self._callers_devices() is None:
            return self._init_unsplit(*args)  # the whole state, for the caller to split
        return self._init(*args)

    def train_step(self, state: State) -> tuple[State, Metrics]:
        """`collect`, and then `learn`."""
        self._shards()
        return self._train_step(state)

    def collect(self, state: State) -> tuple[State, Rollout]:
        """Step every environment `num_steps` times. Only `state.collector` changes."""
        self._shards()
        return self._collect(state)

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        """Run the epochs on a rollout of any size that divides into the minibatches.

        If your own rollout begins within an episode, give it the `history` from before its first
        step. A step that is not `valid` breaks the sequence: the one before it bootstraps, and a
        memory starts afresh. Changed `rewards` don't reach `memory_feedback` or `episode_return`.
        """
        if not isinstance(rollout, Rollout):
            raise InputError(f"learn takes a jppo.Rollout; got {type(rollout).__name__}.")
        # Devices that jppo chose suit the config's rollout. They are no reason to refuse another.
        columns = self.config.num_envs * self._trainer.model.env.num_agents
        own_size = np.shape(rollout.rewards) == (self.config.num_steps, columns)
        if self._trainer.chose_to_split and not own_size:
            return self._learn_unsplit(state, check_rollout(self._trainer, rollout, 1, False))
        return self._learn(state, check_rollout(self._trainer, rollout, *self._shards()))

    def act(
        self, state: State, obs: PyTree, key: jax.Array, history: History | None = None
    ) -> Decision:
        """Sample actions for raw observations `[B, ...]`, to gather a `Rollout` of your own.

        No `history` starts an episode. The result has the sampled `action`, its `log_prob`, the
        `env_action` within the bounds, the `value`, any `stream_values`, and the next `history`.
        It samples from the policy that is being trained, and never runs the stage `act`.
        """
        first = jax.tree.leaves(obs, is_leaf=lambda x: isinstance(x, list))[0]
        obs = checked_obs(self._trainer.model, obs, np.shape(first)[:1] or (1,))
        trainer = self._trainer
        policy = trainer.policy(state.learner.replace(eval_params=None))
        if trainer.algorithm.values is not None:
            policy = trainer.agent(state)._policy.replace(model=trainer.model)
        return decide(policy, obs, history, check_key(key))

    def policy(self, state: State) -> Policy:
        """The agent of `state`, with its normalizer and memory, for use and for evaluation."""
        return self._trainer.policy(state.learner)

    def _callers_devices(self) -> int | None:
        """The size of the caller's own axis, if we are inside it."""
        try:
            size = axis_size(self._trainer.axis_name)
        except NameError:
            return None
        if self.config.num_devices not in (None, size):
            raise InputError(
                f"num_devices={self.config.num_devices}, but the axis {self._trainer.axis_name!r} "
                f"has {size} devices. Leave num_devices out."
            )
        sharding.sizes_on(self.config, size).check()
        return size

    def _shards(self) -> tuple[int, bool]:
        """The number of devices, and whether our arguments are already one device's shard."""
        if self._trainer.axis_name in (None, sharding.AXIS):
            return self.config.num_devices or 1, False
        if (size := self._callers_devices()) is None:
            raise InputError(
                f"make_ppo was given axis_name={self._trainer.axis_name!r}, so call this inside a "
                "shard_map over that axis."
            )
        return size, True


def checked_arguments(
    trainer: Trainer, key: jax.Array, hyperparams: Hyperparams | None, env_params: PyTree
) -> tuple[jax.Array, Hyperparams, PyTree]:
    """Those of a run's `init`."""
    return (
        check_key(key),
        check_hyperparams(trainer, hyperparams),
        effective_params(trainer.model.env, env_params),
    )


@checks_keywords
def make_ppo(
    config: Config | Mapping[str, Any],
    *,
    axis_name: AxisName = None,
    env: Any = None,
    randomize: Any = None,
    algorithm: Any = None,
    network: Any = None,
    encoder: Any = None,
    memory_cell: Any = None,
    policy_head: Any = None,
    value_head: Any = None,
    optimizer: Any = None,
    extra_loss: Any = None,
    fixed: Mapping[str, Any] | None = None,
) -> PPO:
    """PPO as its functions: `init`, `train_step`, `collect`, `learn`, `act` and `policy`.

    Args:
        config: A `Config`, or a mapping of its fields.
        axis_name: The axis of the caller's own `shard_map`, over which the envs are split. Called
            outside it, `init` gives the whole state, and inside it this device's part.
        env: A JAX environment object, in place of `config.env`.
        randomize: `(key, params, progress) -> params` draws the environment's parameters for each
            episode. Also a function in Playground's convention, or True for the task's own.
        algorithm: An `Algorithm`, whose stages replace PPO's own. It adds to `config.algorithm`.
        network: A module that maps observations to `(policy, value)`: a linen or Equinox module,
            a function that builds an NNX or Equinox one, or functions `(init, apply)`.
        encoder: A module that maps observations to features, before jppo's memory and MLP.
        memory_cell: With `memory="custom"`, a function from a size to a linen recurrent cell.
        policy_head: A module that maps the actor's features to a distribution of your own.
        value_head: A module that maps the critic's features to values `[N]`, or to a pair
            `(values, raw)`, where `raw` becomes `predictions.critic_output`.
        optimizer: A function from a learning rate to an optax transformation. Adam by default. If
            it has a parameter called `hyperparams`, it gets the current ones too.
        extra_loss: `(params, minibatch, predictions) -> loss`, added to PPO's own. It is one
            number, or one for each sample, and is reported as the metric `extra_loss`.
        fixed: Among agents that act at once, those that don't learn. It maps the name of a side, an
            agent or a policy to what plays for it: a function, a `Policy` or a result. `run`
            also takes a run's folder.
    """
    return PPO(make_trainer(Config.of(config), Parts.among(locals()), axis_name))
