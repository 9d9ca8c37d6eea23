"""An offline learner that does its preprocessing again for every minibatch, as many trainers do."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jppo


def columns_for(
    algorithm: jppo.OfflineAlgorithm, dataset: jppo.Dataset, rows: jax.Array, span: int
) -> Any:
    """Each of `rows`, preprocessed with just the `span` rows from it on, which is all it needs."""

    def columns_of(row: jax.Array) -> Any:
        ahead = jnp.minimum(row + jnp.arange(span), len(dataset) - 1)
        piece = jax.tree.map(lambda x: x[ahead], dataset)
        piece = piece.replace(truncated=piece.truncated.at[-1].set(True))
        return jax.tree.map(lambda x: x[0], algorithm.preprocess(piece))

    return jax.vmap(columns_of)(rows)


def per_minibatch(algorithm: jppo.OfflineAlgorithm, span: int) -> jppo.OfflineAlgorithm:
    def step(agent: Any, state: Any, batch: Any, key: jax.Array) -> Any:
        columns = columns_for(algorithm, agent.dataset, batch.rows, span)
        return algorithm.step(agent, state, batch.replace(columns=columns), key)

    return dataclasses.replace(algorithm, preprocess=lambda dataset: {}, step=step)
