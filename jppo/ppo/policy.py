"""`Policy`: a trained agent, apart from its training."""

import jax
import numpy as np
from flax import struct

from jppo.core.trees import take
from jppo.core.types import PyTree
from jppo.networks.actions import draw_noises
from jppo.ppo import acting
from jppo.ppo.arguments import check_key
from jppo.ppo.context import Context
from jppo.ppo.intake import as_observations
from jppo.ppo.rollout import History
from jppo.ppo.state import Learner


class Policy(struct.PyTreeNode, kw_only=True):
    """A network with its weights, its observation normalizer and its memory. It is a pytree."""

    learner: Learner
    ctx: Context = struct.field(pytree_node=False, repr=False)

    @classmethod
    def of(cls, ctx: Context, learner: Learner) -> "Policy":
        """The policy of `learner`, without what only training needs."""
        statistics = learner.statistics.replace(returns=None, advantages=None)
        unneeded = dict.fromkeys(("opt_state", "steps", "lr_scale", "key"))
        return cls(ctx=ctx, learner=learner.replace(statistics=statistics, **unneeded))

    @property
    def params(self) -> PyTree:
        """The network's parameters."""
        return self.learner.params

    def act(
        self, obs: PyTree, history: History | None = None, *, key: jax.Array | None = None
    ) -> tuple[PyTree, History]:
        """The action for the environment, and the history for the next step.

        Args:
            obs: One raw observation, or a batch of them `[B, ...]`.
            history: What the step before returned, or None at the start of an episode. With
                `memory_feedback`, or when only some episodes of a batch end, first call its
                `observe(reward=..., ended=...)`.
            key: A random key to sample with. Without one, the likeliest action is taken.
        """
        leading = self._batch_shape(obs)
        obs = as_observations(self.ctx, obs, "obs", leading)
        if history is not None and history.episode_start.shape != (leading or (1,)):
            raise ValueError(
                f"history is that of {history.episode_start.size} environments, but obs is that "
                f"of {leading[0] if leading else 1}."
            )
        key = None if key is None else check_key(key)
        decision = decide(self, obs if leading else take(obs, None), history, key)
        return decision.env_action if leading else take(decision.env_action, 0), decision.history

    def _batch_shape(self, obs: PyTree) -> tuple[int, ...]:
        space = self.ctx.env.observation_space
        while isinstance(space, dict | tuple):
            name = next(iter(space)) if isinstance(space, dict) else 0
            try:
                obs = getattr(obs, str(name)) if hasattr(obs, "_fields") else obs[name]
            except (AttributeError, IndexError, KeyError, TypeError):
                return ()  # `as_observations` says what is wrong with it
            space = space[name]
        return np.shape(obs)[:1] if np.ndim(obs) > len(space.shape) else ()


@jax.jit
def decide(
    policy: Policy, obs: PyTree, history: History | None, key: jax.Array | None
) -> acting.Decision:
    """The decision for B checked observations: sampled with `key`, or without one the likeliest."""
    ctx, batch = policy.ctx, len(jax.tree.leaves(obs)[0])
    noise = draw_noises(ctx.env.action_space, key, batch)
    return acting.act(ctx, policy.learner, obs, history or acting.first_history(ctx, batch), noise)
