"""`make_sweep`: `make_train` under a `vmap`, in batches, spread over devices."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.ppo import devices
from jppo.ppo.arguments import check_env_params, check_hyperparams
from jppo.ppo.assemble import assemble
from jppo.ppo.config import Config, as_config
from jppo.ppo.context import Context
from jppo.ppo.entry import PPO, scan_updates
from jppo.ppo.hyperparams import Hyperparams
from jppo.ppo.optimizer import MakeOptimizer
from jppo.ppo.parsers import parse_argument, whole
from jppo.ppo.state import Result
from jppo.sweeps.layout import lay_out


def make_sweep(
    config: Config | Mapping[str, Any],
    *,
    env: Any = None,
    network: Any = None,
    optimizer: MakeOptimizer | None = None,
    memory_cell: Callable[[int], Any] | None = None,
    extra_loss: Callable[..., jax.Array] | None = None,
    runs_per_batch: int | None = None,
) -> Callable[..., Result]:
    """Many runs as a pure function, `sweep(keys, hyperparams=None, env_params=None) -> Result`.

    `keys` and every array of the result have a leading axis of runs. A leaf of `hyperparams` or
    `env_params` either has one too, or is shared by all runs. `config.num_devices` splits the
    runs, whatever their number, and each run stays on one device.

    Args:
        runs_per_batch: How many runs each device does at once; further ones wait their turn. By
            default, as many as fit its memory. The other arguments are those of `make_ppo`.

    >>> sweep = make_sweep(Config(env="CartPole-v1", total_timesteps=4096))
    >>> jax.eval_shape(sweep, jax.random.split(jax.random.key(0), 3)).metrics["entropy"].shape
    (3, 2)
    """
    config = as_config(config)
    devices.check_exist(config.num_devices)
    if runs_per_batch is not None:
        runs_per_batch = parse_argument("runs_per_batch", whole(), runs_per_batch)
    ctx = assemble(
        config.replace(num_devices=1),
        env=env,
        network=network,
        optimizer=optimizer,
        memory_cell=memory_cell,
        extra_loss=extra_loss,
        axis_name=None,
    )
    train = scan_updates(PPO(ctx))

    def sweep(
        keys: jax.Array, hyperparams: Hyperparams | None = None, env_params: PyTree = None
    ) -> Result:
        runs, own, arguments_of = split_arguments(ctx, keys, hyperparams, env_params)

        def one(own: PyTree) -> Result:
            return train(*arguments_of(own))

        layout = lay_out(
            lambda: jax.make_jaxpr(one)(take(own, 0)), runs, config.num_devices, runs_per_batch
        )
        return jax.jit(lambda own: layout.cut(layout.spread(one)(own)))(layout.pad(own))

    return sweep


def split_arguments(
    ctx: Context, keys: jax.Array, hyperparams: Hyperparams | None, env_params: PyTree
) -> tuple[int, dict[int, jax.Array], Callable[[PyTree], PyTree]]:
    """The number of runs, the leaves with an axis of runs, and from one row of those to a run's
    arguments. Shared leaves stay out of the `vmap`."""
    is_typed = jax.dtypes.issubdtype(getattr(keys, "dtype", int), jax.dtypes.prng_key)
    if not hasattr(keys, "shape") or keys.ndim != 2 - is_typed or not len(keys):
        raise ValueError(
            "keys must be an array with one key for each run, such as "
            f"jax.random.split(jax.random.key(0), 8); got shape {getattr(keys, 'shape', ())}."
        )
    hyperparams = check_hyperparams(ctx, hyperparams, runs=len(keys))
    env_params = check_env_params(ctx, env_params)
    leaves, tree = jax.tree.flatten((keys, hyperparams, env_params))
    differs = [True, *(x.ndim == 1 for x in jax.tree.leaves(hyperparams))]
    if env_params is not None:
        defaults = dict(jax.tree.leaves_with_path(ctx.env.params))
        for path, x in jax.tree.leaves_with_path(env_params):
            shape, one = jnp.shape(x), jnp.shape(defaults.get(path, 0))
            if len(shape) != len(one) and shape[:1] != (len(keys),):
                raise ValueError(
                    f"env_params{jax.tree_util.keystr(path)} has shape {shape}, but must have "
                    f"{one} for all runs or {(len(keys), *one)} for each."
                )
            differs.append(len(shape) > len(one))

    def arguments_of(own: dict[int, jax.Array]) -> PyTree:
        return jax.tree.unflatten(tree, [own.get(i, x) for i, x in enumerate(leaves)])

    return len(keys), {i: jnp.asarray(x) for i, x in enumerate(leaves) if differs[i]}, arguments_of
