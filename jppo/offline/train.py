"""`make_offline`: preprocess once, and then scan a learner's step."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jppo.base.errors import InputError
from jppo.base.signatures import checks_keywords
from jppo.base.types import PyTree, float_dtype
from jppo.config.fields import FIELDS
from jppo.config.hyperparams import scheduled
from jppo.config.limits import check_scan_length
from jppo.config.model import ModelConfig
from jppo.config.offline import OfflineConfig
from jppo.config.schedules import with_annealing
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.envs.sequences import item_flags
from jppo.math.derivatives import one_seed_at_a_time
from jppo.math.randomness import as_key, check_key
from jppo.math.statistics import Moments, moments
from jppo.math.trees import take
from jppo.offline.agent import Batch, OfflineAgent, OfflineAlgorithm, OfflineState
from jppo.offline.checks import with_checks
from jppo.offline.cloning import awr, bc
from jppo.offline.dataset import Dataset, Spaces
from jppo.offline.horizons import look_ahead, starts_of
from jppo.offline.td3bc import td3bc
from jppo.policy.learner import Learner, new_learner
from jppo.policy.model import Model, make_model
from jppo.policy.networks.replay import check_replay
from jppo.policy.normalization import Statistics, can_normalize, empty_obs_moments, without_glitches
from jppo.policy.optimizer import Optimizer
from jppo.policy.parts import NETWORK_PARTS, Parts
from jppo.policy.policy import Policy
from jppo.policy.view import Metrics
from jppo.ppo.metrics import join_metrics, with_schedules
from jppo.train.result import Result, scan_updates

OFFLINE_PARTS = ("algorithm", *NETWORK_PARTS, "optimizer")
_ALGORITHMS = {"bc": bc, "awr": awr, "td3bc": td3bc}


class Prepared(struct.PyTreeNode, kw_only=True):
    """A dataset, and all that follows from it alone."""

    dataset: Dataset
    columns: PyTree
    statistics: Statistics
    first_rows: jax.Array | None


@dataclass(frozen=True, kw_only=True, eq=False)
class OfflineTrainer:
    """One learner on data of one kind, as pure functions."""

    config: OfflineConfig
    model: Model
    optimizer: Optimizer
    algorithm: OfflineAlgorithm

    def prepare(self, dataset: Dataset) -> Prepared:
        dataset = jax.tree.map(jnp.asarray, dataset)
        columns = self.algorithm.preprocess(dataset)
        for path, x in jax.tree.leaves_with_path(columns):
            if jnp.shape(x)[:1] != (len(dataset),):
                raise InputError(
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
            first_rows=first_rows if self.model.has_memory else None,
        )

    def init(self, key: jax.Array, data: Prepared) -> OfflineState:
        key, own_key = jax.random.split(check_key(key))
        params_key, key, _ = jax.random.split(key, 3)
        hp = jax.tree.map(lambda x: jnp.asarray(x, float_dtype()), self.config.hyperparams)
        params = one_seed_at_a_time(self.model.network.init, params_key, hp.init_std)
        learner = new_learner(params, self.optimizer, key, hp, data.statistics)
        extras = self.algorithm.init(self.agent(OfflineState(learner=learner), data), own_key)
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
            agent, steps = self.agent(state, data), state.learner.steps
            state, metrics = self.algorithm.step(agent, state, batch, key)
            rate = {"learning_rate": jnp.asarray(agent.hyperparams.learning_rate)}
            metrics = with_schedules(agent, config.schedules, join_metrics(metrics, rate))
            return state.replace(learner=state.learner.replace(steps=steps.add(1))), metrics

        state, each = jax.lax.scan(step, state, (rows, jax.random.split(steps_key, len(rows))))
        skipped = each.pop("skipped_updates", jnp.zeros(1)).sum().astype(jnp.int32)
        metrics = {name: jnp.nanmean(x.astype(float_dtype())) for name, x in each.items()}
        state = state.replace(learner=state.learner.replace(key=jax.random.key_data(key)))
        return state, metrics | {"skipped_updates": skipped}

    def policy(self, learner: Learner) -> Policy:
        return Policy.of(self.model, learner, learner.hyperparams.obs_clip)

    def agent(self, state: OfflineState, data: Prepared) -> OfflineAgent:
        config, learner = self.config, state.learner
        progress = learner.progress(1 / (config.num_updates * config.steps_per_update))
        schedules = with_annealing(config.schedules, config.anneal_lr)
        return OfflineAgent(
            config=config,
            dataset=data.dataset,
            extras=state.extras,
            hyperparams=scheduled(learner.hyperparams, schedules, progress),
            progress=progress,
            _weights=self.policy(learner).replace(model=self.model.fast),
            _optimizer=self.optimizer,
            _shape=(config.batch_size,),
            _count=config.batch_size,
            _first_rows=data.first_rows,
        )

    def _obs_moments(
        self, x: jax.Array, empty: Moments | None, is_item: jax.Array | None
    ) -> Moments | None:
        if empty is None:
            return None
        over = functools.partial(moments, sample_axes=x.ndim - empty.mean.ndim, mask=is_item)
        return over(without_glitches(x, empty, lambda x: over(x).mean, self.model.allows_inf))

    def _statistics(self, dataset: Dataset) -> Statistics:
        """What PPO's normalizers would hold after these steps, so that it can go on from them."""
        obs = returns = None
        if self.model.config.normalize_obs:
            empty = empty_obs_moments(self.model.env.observation_space, self.model.config)
            obs = jax.tree.map(self._obs_moments, dataset.obs, empty, item_flags(dataset.obs))
        if self.config.algorithm == "awr":
            starts = starts_of(dataset.ended)[::-1]
            so_far = look_ahead(dataset.rewards[::-1], starts, starts, self.config.gamma)
            returns = moments(so_far.rewards)
        return Statistics(obs=obs, returns=returns)


def model_config(config: OfflineConfig, known: Spaces, has_own_network: bool) -> ModelConfig:
    """`config.model`, without the defaults that the data or the user's network leave unused."""
    model = config.model
    if not can_normalize(known.observation, model):
        model = model.replace(normalize_obs=False)
    if has_own_network and config.algorithm == "td3bc":  # these are then the critics' alone
        model = model.replace(**{n: FIELDS[n].default for n in ("hidden_sizes", "activation")})
    return model


def make_offline_trainer(config: OfflineConfig, dataset: Dataset, parts: Parts) -> OfflineTrainer:
    if not isinstance(dataset, Dataset):
        raise InputError(f"dataset must come from jppo.load_dataset; got {type(dataset)}.")
    if not isinstance(parts.algorithm, OfflineAlgorithm | None):
        raise InputError(
            f"algorithm= takes a jppo.OfflineAlgorithm; got {parts.algorithm!r}. The name of a "
            "built-in one goes in the config."
        )
    known, is_td3bc = dataset.spaces, config.algorithm == "td3bc"
    if is_td3bc and not all(isinstance(x, spaces.Box) for x in jax.tree.leaves(known.action)):
        raise InputError(
            f"td3bc needs continuous actions, but the column 'actions' is discrete from row 0 on: "
            f"{spaces.outline(known.action)}. Use algorithm='awr' or 'bc'."
        )
    env = detached(config.env or "the dataset's environment", known.observation, known.action)
    model = make_model(model_config(config, known, parts.network is not None), env, parts)
    check_replay(model.architecture, model.network)
    if is_td3bc and model.network.has_own_distribution:
        raise InputError("td3bc needs a policy of (mean, log_std), not a distribution object.")
    of_critics = ("hidden_sizes", "critic_hidden_sizes", "layer_norm", "activation")
    still_used = ("normalize_obs", "obs_clip", *(of_critics if is_td3bc else ()))
    config.refuse_changed({k: need for k, need in model.unused.items() if k not in still_used})
    return OfflineTrainer(
        config=config,
        model=model,
        optimizer=Optimizer(parts.optimizer),
        algorithm=with_checks(parts.algorithm) if parts.algorithm else offline_algorithm(config),
    )


def offline_algorithm(config: OfflineConfig | Mapping[str, Any]) -> OfflineAlgorithm:
    """The built-in learner that `config` names, to build on.

    - `bc` minimizes `-log pi(a | s)`.
    - `awr` weights that by `min(exp(A / temperature), max_weight)`, and adds `(V - R)**2 / 2`. R is
      the discounted return, bootstrapped where an episode was truncated, and A is `R - V`,
      standardized over the minibatch. Rewards are scaled as in PPO.
    - `td3bc` trains twin critics on `n_step` returns. On every `policy_delay`-th step its actor
      minimizes `(pi(s) - a)**2 - alpha * Q / mean(|Q|)`, with actions mapped to -1 to 1.
    """
    config = OfflineConfig.of(config)
    return _ALGORITHMS[config.algorithm](config)


@checks_keywords
def make_offline(
    config: OfflineConfig | Mapping[str, Any],
    *,
    algorithm: OfflineAlgorithm | None = None,
    network: Any = None,
    encoder: Any = None,
    memory_cell: Any = None,
    policy_head: Any = None,
    value_head: Any = None,
    optimizer: Any = None,
) -> Callable[[jax.Array, Dataset], Result]:
    """A whole offline run as a pure function, `train(key, dataset) -> Result`.

    Under `jax.vmap(train, in_axes=(0, None))` all seeds share one preprocessing.

    Args:
        algorithm: An `OfflineAlgorithm` of your own, in place of `config.algorithm`. The other
            parts are those of `make_ppo`.
    """
    given = Parts.among(locals())
    checked = OfflineConfig.of(config)
    check_scan_length("gradient_steps", checked.gradient_steps, checked.num_updates, "run_offline")

    def train(key: jax.Array, dataset: Dataset) -> Result:
        trainer = make_offline_trainer(checked, dataset, given)
        data = trainer.prepare(dataset)
        return scan_updates(
            trainer.update,
            trainer.init(key, data),
            data,
            length=checked.num_updates,
            model=trainer.model,
            policy_of=trainer.policy,
        )

    return train
