"""An offline learner's preprocessing, done again for each row alone."""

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
