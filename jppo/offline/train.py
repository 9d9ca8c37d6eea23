"""`make_offline`: preprocess once, and then scan a learner's step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jppo.core.moments import moments
from jppo.core.trees import take
from jppo.core.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.offline.agent import Agent, Batch, Metrics, OfflineAlgorithm, OfflineState
from jppo.offline.cloning import awr, bc
from jppo.offline.config import OfflineConfig, as_offline_config
from jppo.offline.dataset import Dataset, Spaces
from jppo.offline.horizons import look_ahead, starts_of
from jppo.offline.td3bc import td3bc
from jppo.ppo import algorithm as ppo
from jppo.ppo.arguments import check_hyperparams, check_key
from jppo.ppo.assemble import assemble
from jppo.ppo.config import Config
from jppo.ppo.context import Context
from jppo.ppo.normalizers import empty_obs_moments, empty_statistics
from jppo.ppo.optimizer import MakeOptimizer
from jppo.ppo.options import FIELDS
from jppo.ppo.state import Learner, Result, Statistics, as_key, as_words

_ALGORITHMS = {"bc": bc, "awr": awr, "td3bc": td3bc}


class Prepared(struct.PyTreeNode, kw_only=True):
    """A dataset, and all that follows from it alone."""

    dataset: Dataset
    columns: PyTree
    statistics: Statistics
    first_rows: jax.Array | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Trainer:
    """One learner on data of one kind, as pure functions."""

    config: OfflineConfig
    ctx: Context
    algorithm: OfflineAlgorithm

    def prepare(self, dataset: Dataset) -> Prepared:
        dataset = jax.tree.map(jnp.asarray, dataset)
        columns = self.algorithm.preprocess(dataset)
        for path, x in jax.tree.leaves_with_path(columns):
            if jnp.shape(x)[:1] != (len(dataset),):
                raise ValueError(
                    f"preprocess(dataset){jax.tree_util.keystr(path)} has shape {jnp.shape(x)}, "
                    f"but needs a row for each of the dataset's {len(dataset)}."
                )
        first_rows = jax.lax.cummax(
            jnp.where(starts_of(dataset.ended), jnp.arange(len(dataset)), 0)
        )
        return Prepared(
            dataset=dataset,
            columns=columns,
            statistics=self._statistics(dataset),
            first_rows=first_rows if self.ctx.has_memory else None,
        )

    def init(self, key: jax.Array, data: Prepared) -> OfflineState:
        key, own_key = jax.random.split(check_key(key))
        learner = ppo.init(self.ctx, key, check_hyperparams(self.ctx, None), None).learner
        learner = learner.replace(statistics=data.statistics)
        extras = self.algorithm.init(self._agent(learner, data), own_key)
        return OfflineState(learner=learner, extras=extras)

    def update(self, state: OfflineState, data: Prepared) -> tuple[OfflineState, Metrics]:
        """`steps_per_update` gradient steps, and the mean of each metric where it is a number."""
        config, size = self.config, len(data.dataset)
        key, rows_key, steps_key = jax.random.split(as_key(state.learner.key), 3)
        rows = jax.random.randint(rows_key, (config.steps_per_update, config.batch_size), 0, size)

        def step(state: OfflineState, draws: PyTree) -> tuple[OfflineState, Metrics]:
            rows, key = draws
            batch = Batch(
                rows=rows, data=take(data.dataset, rows), columns=take(data.columns, rows)
            )
            agent = self._agent(state.learner, data)
            state, metrics = self.algorithm.step(agent, state, batch, key)
            learner = state.learner.replace(steps=agent.learner.steps.add(1))
            return state.replace(learner=learner), {"learning_rate": agent.learning_rate} | metrics

        state, each = jax.lax.scan(step, state, (rows, jax.random.split(steps_key, len(rows))))
        skipped = each.pop("skipped_updates", jnp.zeros(1)).sum().astype(jnp.int32)
        metrics = {name: jnp.nanmean(x.astype(float_dtype())) for name, x in each.items()}
        state = state.replace(learner=state.learner.replace(key=as_words(key)))
        return state, metrics | {"skipped_updates": skipped}

    def _agent(self, learner: Learner, data: Prepared) -> Agent:
        return Agent(
            config=self.config,
            dataset=data.dataset,
            ctx=self.ctx,
            learner=learner,
            first_rows=data.first_rows,
        )

    def _statistics(self, dataset: Dataset) -> Statistics:
        """What PPO's normalizers would hold after these steps, so that it can go on from them."""
        statistics = empty_statistics(self.ctx)
        if statistics.obs is not None:
            obs = jax.tree.map(
                lambda x, empty: empty and moments(x, sample_axes=1), dataset.obs, statistics.obs
            )
            statistics = statistics.replace(obs=obs)
        if statistics.returns is not None:
            starts = starts_of(dataset.ended)[::-1]
            so_far = look_ahead(dataset.rewards[::-1], starts, starts, self.config.gamma)
            statistics = statistics.replace(returns=moments(so_far.rewards))
        return statistics


def network_config(config: OfflineConfig, known: Spaces, has_own_network: bool) -> Config:
    """`config.for_network()`, without defaults that the data or the user's network make moot."""
    own = config.for_network()
    if not jax.tree.leaves(jax.eval_shape(lambda: empty_obs_moments(known.observation))):
        own = own.replace(normalize_obs=False)
    if has_own_network and config.algorithm == "td3bc":  # these are then the critics' alone
        own = own.replace(**{name: FIELDS[name].default for name in ("hidden_sizes", "activation")})
    return own


def offline_context(config: OfflineConfig, known: Spaces, **parts: Any) -> Context:
    """The network, the normalizer and the optimizer, as PPO would have them."""
    is_continuous = all(isinstance(leaf, spaces.Box) for leaf in jax.tree.leaves(known.action))
    if config.algorithm == "td3bc" and not is_continuous:
        raise ValueError(
            f"td3bc needs continuous actions, but the column 'actions' is discrete from row 0 on: "
            f"{spaces.outline(known.action)}. Use algorithm='awr' or 'bc'."
        )
    own = network_config(config, known, parts.get("network") is not None)
    env = detached(config.env or "the dataset's environment", known.observation, known.action)
    return assemble(own, env=env, **parts)


def make_trainer(
    config: OfflineConfig, dataset: Dataset, algorithm: OfflineAlgorithm | None, **parts: Any
) -> Trainer:
    if not isinstance(dataset, Dataset):
        raise ValueError(f"dataset must come from jppo.load_dataset; got {type(dataset)}.")
    if not isinstance(algorithm, OfflineAlgorithm | None):
        raise ValueError(
            f"algorithm= takes a jppo.OfflineAlgorithm; got {algorithm!r}. A name goes in the "
            "config."
        )
    ctx = offline_context(config, dataset.spaces, **parts)
    return Trainer(config=config, ctx=ctx, algorithm=algorithm or offline_algorithm(config))


def offline_algorithm(config: OfflineConfig | Mapping[str, Any]) -> OfflineAlgorithm:
    """The built-in learner that `config` names, to build on."""
    config = as_offline_config(config)
    return _ALGORITHMS[config.algorithm](config)


def make_offline(
    config: OfflineConfig | Mapping[str, Any],
    *,
    algorithm: OfflineAlgorithm | None = None,
    network: Any = None,
    optimizer: MakeOptimizer | None = None,
    memory_cell: Callable[[int], Any] | None = None,
) -> Callable[[jax.Array, Dataset], Result]:
    """A whole offline run as a pure function, `train(key, dataset) -> Result`.

    Under `jax.vmap(train, in_axes=(0, None))` all seeds share one preprocessing.

    Args:
        algorithm: A learner of your own, in place of `config.algorithm`. The other arguments are
            those of `make_ppo`.
    """
    config = as_offline_config(config)

    def train(key: jax.Array, dataset: Dataset) -> Result:
        trainer = make_trainer(
            config,
            dataset,
            algorithm,
            network=network,
            optimizer=optimizer,
            memory_cell=memory_cell,
        )
        data = trainer.prepare(dataset)
        state, data = jax.lax.optimization_barrier((trainer.init(key, data), data))
        state, metrics = jax.lax.scan(
            lambda state, _: trainer.update(state, data), state, length=config.num_updates
        )
        return Result(state=state, metrics=metrics)

    return train
