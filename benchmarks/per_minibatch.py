"""An offline learner that does its preprocessing again for every minibatch, as many trainers do."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jppo


def per_minibatch(algorithm: jppo.OfflineAlgorithm, span: int) -> jppo.OfflineAlgorithm:
    """Each sampled row is preprocessed with just the `span` rows from it on, which is all it needs."""

    def step(agent: Any, state: Any, batch: Any, key: jax.Array) -> Any:
        def columns_of(row: jax.Array) -> Any:
            rows = jnp.minimum(row + jnp.arange(span), len(agent.dataset) - 1)
            piece = jax.tree.map(lambda x: x[rows], agent.dataset)
            piece = piece.replace(truncated=piece.truncated.at[-1].set(True))
            return jax.tree.map(lambda x: x[0], algorithm.preprocess(piece))

        # Without the barrier XLA would fuse the two halves, and so round differently.
        columns = jax.lax.optimization_barrier(jax.vmap(columns_of)(batch.rows))
        return algorithm.step(agent, state, batch.replace(columns=columns), key)

    return dataclasses.replace(algorithm, preprocess=lambda dataset: {}, step=step)
