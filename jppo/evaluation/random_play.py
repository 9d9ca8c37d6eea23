"""The policy that acts at random."""

import jax
import numpy as np

from jppo.config.config import Config
from jppo.envs.base import Env
from jppo.math.statistics import Counter
from jppo.policy.model import make_model
from jppo.policy.parts import Parts
from jppo.policy.policy import Policy


def random_policy(env: Env, /, **fields: object) -> Policy:
    """Its samples are uniform over the legal choices, and Gaussian in a Box.

    `fields` go into the config of its model.
    """
    config = Config(encoder="mlp", hidden_sizes=(), normalize_obs=False).replace(**fields)
    model = make_model(config.model, env, Parts())
    shapes = jax.eval_shape(model.network.init, jax.random.key(0), 1.0)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return Policy(model=model, params=zeros, steps=Counter.of(0))
