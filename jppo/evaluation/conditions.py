"""What an evaluation is made under: the environment's parameters, and an opponent."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree, float_dtype
from jppo.envs import parameters
from jppo.envs.base import Env
from jppo.envs.randomization import as_randomizer, randomized


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The first three are the arguments of `evaluate`. By default they change nothing.

    Attributes:
        players: Who moves in place of the policy: a function, or a dict by side or agent.
        seat: In a game of turns, the one seat that the policy takes.
    """

    env_params: PyTree = None
    randomize: Any = None
    opponent: Any = None
    is_opponent_greedy: bool = False
    players: Any = None
    seat: int | None = None

    def applied_to(self, env: Env) -> Env:
        """`env` under them. A policy keeps its own action bounds, to which it may squash."""
        randomize = as_randomizer(env, self.randomize)
        if self.env_params is None and randomize is None:
            return env
        values = {} if self.env_params is None else parameters.given_values(env, self.env_params)

        def draw(key: jax.Array, params: PyTree) -> PyTree:
            params = parameters.with_values(params, parameters.differing(values, params))
            return randomize(key, params, jnp.ones((), float_dtype())) if randomize else params

        changed = randomized(env, draw)
        _, first = jax.eval_shape(lambda: changed.reset(jax.random.key(0), env.params))
        is_stock = randomize is not None and randomize.is_stock
        parameters.refuse_unread(env, first.params, allow_some=is_stock)
        return changed


NOMINAL = Conditions()
