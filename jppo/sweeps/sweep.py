"""`make_sweep`: `make_train` under a `vmap`, in batches, spread over devices."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jppo.base.errors import InputError
from jppo.base.signatures import checks_keywords
from jppo.base.types import PyTree
from jppo.checks.hyperparams import check_hyperparams
from jppo.compile import footprint
from jppo.compile.programs import Jit, forget_traces
from jppo.config.config import Config
from jppo.config.hyperparams import Hyperparams
from jppo.config.parsers import optional, parse_argument, whole
from jppo.envs.parameters import effective_params
from jppo.math.randomness import is_typed_key
from jppo.policy.parts import Parts
from jppo.ppo.trainer import Trainer
from jppo.sweeps.layout import Layout, lay_out
from jppo.train import sharding
from jppo.train.make_train import as_result, check_length, functions_of, whole_run
from jppo.train.program import CAPACITY, Functions, Program, can_run_now
from jppo.train.result import Result
from jppo.train.trainers import make_trainer


@checks_keywords
def make_sweep(
    config: Config | Mapping[str, Any],
    *,
    runs_per_batch: int | None = None,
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
    """Many runs as a pure function, `sweep(keys, hyperparams=None, env_params=None) -> Result`.

    `keys` and every array of the result have a leading axis of runs. A leaf of `hyperparams` or
    `env_params` either has one too, or is shared by all runs. `config.num_devices` splits the
    runs, whatever their number, and each run stays on one device. The parts, from `env` to
    `fixed`, are those of `make_ppo`, and every run has the same ones.

    A run in a sweep equals the same run trained alone up to rounding, which training amplifies. The
    results of all runs must fit in memory together.

    Args:
        config: A `Config`, or a mapping of its fields.
        runs_per_batch: How many runs each device does at once; further ones wait their turn. By
            default, as many as fit its memory, or a CPU's cache.

    Returns:
        The function `sweep`. `plan_sweep` makes its arguments from settings and seeds.

    >>> sweep = make_sweep(Config(env="CartPole-v1", total_timesteps=4096))
    >>> jax.eval_shape(sweep, jax.random.split(jax.random.key(0), 3)).metrics["entropy"].shape
    (3, 2)
    """
    runs = Sweep(Config.of(config), Parts.among(locals()), runs_per_batch)
    trainer, updates = runs.trainer, runs.trainer.config.num_updates
    check_length(trainer)

    def train_all(arguments: Arguments) -> Result:
        layout = runs.lay_out(arguments, updates)
        run_all = layout.spread(lambda row: whole_run(trainer, *arguments.of_run(row)))
        return layout.cut(run_all(layout.pad(arguments.rows)))

    def sweep(
        keys: jax.Array, hyperparams: Hyperparams | None = None, env_params: PyTree = None
    ) -> Result:
        runs.trace_anew()
        env_params = effective_params(trainer.model.env, env_params)
        arguments = split_arguments(trainer, keys, hyperparams, env_params)
        if not can_run_now(arguments):
            return Jit(train_all)(arguments)
        layout = runs.lay_out(arguments, updates)
        program, padded = runs.program(arguments, layout)
        state, metrics = program.advance_all(program.init(padded), updates, trainer.length)
        return as_result(trainer, without_padding(state, layout), layout.cut(metrics), layout.runs)

    return sweep


class Arguments(struct.PyTreeNode):
    """The leaves of `train`'s arguments, by their index. `shared` ones stay out of the `vmap`."""

    rows: dict[int, jax.Array]
    shared: dict[int, Any]
    tree: Any = struct.field(pytree_node=False)

    def of_run(self, row: dict[int, jax.Array]) -> PyTree:
        leaves = self.shared | row
        return jax.tree.unflatten(self.tree, [leaves[i] for i in range(len(leaves))])


class Sweep:
    """The `trainer` of one run, and how to lay many of them out."""

    def __init__(self, config: Config, parts: Parts, runs_per_batch: Any) -> None:
        sharding.check_exist(config.num_devices)
        self._num_devices = config.num_devices
        self._runs_per_batch = parse_argument("runs_per_batch", optional(whole()), runs_per_batch)
        self.trainer = make_trainer(config._with_choices(num_devices=1), parts)
        self._one = functions_of(self.trainer)

    def trace_anew(self) -> None:
        """Whatever is laid out from now on sees the code as it then is."""
        forget_traces()
        self._one = functions_of(self.trainer)

    def lay_out(self, arguments: Arguments, updates: int) -> Layout:
        """The layout for keeping the metrics of that many `updates`."""

        def sizes() -> tuple[int, int, int]:
            row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), arguments.rows)
            state = jax.jit(self._one.init).eval_shape(*arguments.of_run(row))
            traced = jax.jit(self._one.chunk).trace(state, np.int32(1), self.trainer.length)
            held, metrics = (footprint.total_bytes(jax.tree.leaves(x)) for x in traced.out_info)
            results = held + metrics // CAPACITY * updates
            return results + footprint.peak_bytes(traced.jaxpr.jaxpr), results, held

        return lay_out(sizes, len(arguments.rows[0]), self._num_devices, self._runs_per_batch)

    def program(self, arguments: Arguments, layout: Layout) -> tuple[Program, Arguments]:
        """The program of all runs, and the argument of its `init`."""
        padded = arguments.replace(rows=layout.pad(arguments.rows))
        program = Program(
            self._spread(layout),
            (padded,),
            (self.trainer.length,),
            num_devices=layout.num_devices,
            specs=(sharding.SPLIT, sharding.SPLIT),
        )
        return program, padded

    def _spread(self, layout: Layout) -> Functions:
        one = self._one

        def init(arguments: Arguments, *weights: PyTree) -> PyTree:
            init_all = layout.spread(lambda row, *same: one.init(*arguments.of_run(row), *same))
            return init_all(arguments.rows, *weights)

        return Functions(init, layout.spread(one.chunk))


@functools.partial(jax.jit, static_argnums=1)
def without_padding(state: PyTree, layout: Layout) -> PyTree:
    return layout.cut(state)


def split_arguments(
    trainer: Trainer, keys: jax.Array, hyperparams: Hyperparams | None, env_params: PyTree
) -> Arguments:
    """A sweep's checked arguments, split into those with an axis of runs and those without.

    `env_params` is None or the environment's whole parameters, of which it reads those that differ.
    """
    if not hasattr(keys, "shape") or keys.ndim != (1 if is_typed_key(keys) else 2) or not len(keys):
        raise InputError(
            "keys must be an array with one key for each run, such as "
            f"jax.random.split(jax.random.key(0), 8); got shape {getattr(keys, 'shape', ())}."
        )
    hyperparams = check_hyperparams(trainer, hyperparams, runs=len(keys))
    leaves, tree = jax.tree.flatten((keys, hyperparams, env_params))
    differs = [True, *(x.ndim == 1 for x in jax.tree.leaves(hyperparams))]
    if env_params is not None:
        defaults = dict(jax.tree.leaves_with_path(trainer.model.env.params))
        for path, x in jax.tree.leaves_with_path(env_params):
            shape, one = jnp.shape(x), jnp.shape(defaults.get(path, 0))
            if len(shape) != len(one) and shape[:1] != (len(keys),):
                raise InputError(
                    f"env_params{jax.tree_util.keystr(path)} has shape {shape}, but must have "
                    f"{one} for all runs or {(len(keys), *one)} for each."
                )
            differs.append(len(shape) > len(one))
    return Arguments(
        rows={i: jnp.asarray(x) for i, x in enumerate(leaves) if differs[i]},
        shared={i: x for i, x in enumerate(leaves) if not differs[i]},
        tree=tree,
    )
