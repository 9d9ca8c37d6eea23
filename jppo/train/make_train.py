"""`make_train`: a whole run, as one `scan` or from a program that later runs reuse."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jppo.base.signatures import checks_keywords
from jppo.base.types import PyTree
from jppo.compile.programs import forget_traces
from jppo.config.config import Config
from jppo.config.hyperparams import Hyperparams
from jppo.config.limits import check_scan_length
from jppo.players.callbacks import own_errors
from jppo.policy.parts import Parts
from jppo.ppo import train as ppo
from jppo.ppo.state import State
from jppo.ppo.trainer import Trainer
from jppo.train.make_ppo import checked_arguments
from jppo.train.program import Functions, Program, can_run_now, repeat
from jppo.train.result import Result, result_of
from jppo.train.sharding import SAME, STATE, compile_for_devices
from jppo.train.trainers import make_trainer


@checks_keywords
def make_train(
    config: Config | Mapping[str, Any],
    *,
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
) -> Callable[..., Result]:
    """A whole run as a pure function, `train(key, hyperparams=None, env_params=None) -> Result`.

    The parts, from `env` to `fixed`, are those of `make_ppo`.

    >>> train = make_train(Config(env="CartPole-v1", total_timesteps=4096))
    >>> jax.jit(train)(jax.random.key(0)).metrics["episode_return"].shape
    (2,)
    """
    trainer = make_trainer(Config.of(config), Parts.among(locals()))
    check_length(trainer)

    def train(
        key: jax.Array, hyperparams: Hyperparams | None = None, env_params: PyTree = None
    ) -> Result:
        forget_traces()
        if not can_run_now(key, hyperparams, env_params):
            return whole_run(trainer, key, hyperparams, env_params)
        program, arguments = program_of(trainer, key, hyperparams, env_params)
        with own_errors():
            state, metrics = program.advance_all(
                program.init(*arguments), trainer.config.num_updates, trainer.length
            )
        return as_result(trainer, state, metrics)

    return train


def check_length(trainer: Trainer) -> None:
    config = trainer.config
    check_scan_length("total_timesteps", config.total_timesteps, config.num_updates, "run")


def whole_run(
    trainer: Trainer, key: jax.Array, hyperparams: Hyperparams | None, env_params: PyTree
) -> Result:
    """`init`, and then `train_step` for every update of the run, in one `scan`."""
    train = compile_for_devices(trainer, ppo.train, SAME, (STATE, SAME))
    state, metrics = train(*checked_arguments(trainer, key, hyperparams, env_params))
    return result_of(state, metrics, trainer.model, trainer.policy)


def as_result(trainer: Trainer, state: PyTree, metrics: PyTree, *runs: int) -> Result:
    """What a `Program` has ended with, as the same run under `jit` would return it."""
    return result_of(state, jax.device_put(metrics), trainer.model, trainer.policy, *runs)


def functions_of(trainer: Trainer) -> Functions:
    """They take the hyperparameters and the length as arguments, so other runs can reuse them.

    `init` takes what `checked_arguments` gives, and may take `weights` to start from.
    """

    def step(state: State, length: jax.Array) -> PyTree:
        known = trainer.with_length(length)
        return compile_for_devices(known, ppo.train_step, (STATE,), (STATE, SAME))(state)

    return Functions(init=compile_for_devices(trainer, ppo.init, SAME, STATE), chunk=repeat(step))


def program_of(
    trainer: Trainer,
    key: jax.Array,
    hyperparams: Hyperparams | None = None,
    env_params: PyTree = None,
) -> tuple[Program, tuple[PyTree, ...]]:
    """The program of one run, and the arguments of its `init`. `advance` takes `trainer.length`."""
    arguments = checked_arguments(trainer, key, hyperparams, env_params)
    program = Program(
        functions_of(trainer),
        arguments,
        (trainer.length,),
        num_devices=trainer.config.num_devices or 1,
        specs=(STATE, SAME),
    )
    return program, arguments
