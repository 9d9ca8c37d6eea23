"""The learning rate of an update."""

import jax
import jax.numpy as jnp

from jppo.ppo.config import Config
from jppo.ppo.state import Learner

_ADAPT_BY = 1.5
_ADAPT_WITHIN = (0.01, 10.0)


def learning_rate(config: Config, learner: Learner) -> jax.Array:
    """Annealing follows the steps learned from, so a resume or an early stop can't shift it."""
    rate = learner.hyperparams.learning_rate * learner.lr_scale
    if not config.anneal_lr:
        return rate
    return rate * jnp.maximum(1 - learner.steps.as_float() / float(config.actual_timesteps), 0)


def adapt(learner: Learner, kl: jax.Array) -> jax.Array:
    """The next `lr_scale`, after an update whose mean approx_kl was `kl`."""
    target = learner.hyperparams.adaptive_kl
    if target is None:
        return learner.lr_scale
    factor = jnp.where(kl > 2 * target, 1 / _ADAPT_BY, jnp.where(kl < target / 2, _ADAPT_BY, 1))
    return jnp.clip(learner.lr_scale * factor, *_ADAPT_WITHIN)
