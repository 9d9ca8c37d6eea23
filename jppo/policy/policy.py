"""`Policy`: a trained agent, apart from its training."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.nodes import Node, describe
from jppo.base.types import PyTree, Scalar
from jppo.envs import spaces
from jppo.envs.arrange import as_observations
from jppo.envs.boundary import is_unusable
from jppo.envs.masks import has_no_legal_action
from jppo.envs.spaces import ACTION_MASK, OBSERVATION
from jppo.envs.team import AGENT_ID, WORLD_STATE, Joint, Team
from jppo.math.randomness import check_key
from jppo.math.statistics import Counter
from jppo.math.trees import take
from jppo.policy.acting import History, decide
from jppo.policy.learner import Learner
from jppo.policy.model import Model


class Policy(Node):
    """A network with its weights, its observation normalizer and its memory. It is a pytree.

    Attributes:
        params: The network's parameters.
        steps: How many steps it has learned from. In a sweep this has an axis of runs too.
        env_params: The environment's parameters, or None for its defaults.
    """

    model: Model = struct.field(pytree_node=False)
    params: PyTree
    steps: Counter
    obs_moments: PyTree = None
    obs_clip: Scalar | None = None
    env_params: PyTree = None
    # In training, `(params, predictions) -> values` may stand in for the critic's own.
    _critic: jax.tree_util.Partial | None = None

    def __init_subclass__(cls) -> None:
        if "act" in vars(cls):
            raise InputError(
                f"{cls.__name__}.act would be left out of evaluations, videos and exports, which "
                "run the network itself. Write a class of your own that holds a Policy, or change "
                "the actions in the network or in the environment."
            )
        super().__init_subclass__()

    @classmethod
    def of(cls, model: Model, learner: Learner, obs_clip: Scalar | None) -> "Policy":
        """The policy of `learner`, without what only training needs."""
        return cls(
            model=model,
            params=learner.params if learner.eval_params is None else learner.eval_params,
            steps=learner.steps,
            obs_moments=learner.statistics.obs,
            obs_clip=obs_clip,
            env_params=learner.env_params,
        )

    def __repr__(self) -> str:
        return f"Policy(env={self.model.env.name!r}, params={describe(self.params)})"

    def __getitem__(self, name: str) -> "Policy":
        """Where each side has a policy of its own, that of this `name`."""
        if not self.model.policies:
            raise InputError(
                f"This is one policy for all its agents, so it has none called {name!r}."
            )
        if name not in self.model.policies:
            raise unknown("policy", name, self.model.policies)
        model = self.model.of_agents(self.model.policies[name])
        return self.params[name].replace(model=model, steps=self.steps, env_params=self.env_params)

    __iter__ = None

    def of_agent(self, agent: int) -> "Policy":
        """The one policy that acts for the agent with this index."""
        if agent not in self.model.agents:
            assert self.model.env.team is not None
            names = self.model.env.team.names
            raise InputError(
                f"The policy acts for {[names[i] for i in self.model.agents]}, and not for "
                f"{names[agent]}."
            )
        return next((self[k] for k, own in self.model.policies.items() if agent in own), self)

    @property
    def env_params_in_use(self) -> PyTree:
        return self.model.env.params if self.env_params is None else self.env_params

    def act(
        self, obs: PyTree, history: History | None = None, *, key: jax.Array | None = None
    ) -> tuple[PyTree, History]:
        """The action for the environment, and the history for the next step.

        The action is made of JAX's arrays if `obs` is, and otherwise of NumPy's. Except under
        `jit`, an `obs` raises an error if it holds NaN or an infinity that is not clipped, or if
        its mask allows nothing.

        Args:
            obs: One raw observation, or a batch of them `[B, ...]`. A Sequence may be as the
                environment gives it, or padded. For agents that act at once, also a dict of each
                one's own observation, which gives a dict of their actions.
            history: What the step before returned, or None at the start of an episode. With
                `memory_feedback`, or when only some episodes of a batch end, first call its
                `observe(reward=..., ended=...)`.
            key: A random key to sample with. Without one, the likeliest action is taken.
        """
        if team := self.model.env.team:
            own = (
                {k: x for k, x in obs.items() if k != WORLD_STATE}
                if isinstance(obs, Mapping)
                else {}
            )
            if own and all(str(name) in team.names for name in own):
                return self._act_for_each(team, own, history, key)
            if team.central_critic and isinstance(obs, Mapping) and WORLD_STATE not in obs:
                unread = self.model.env.observation_space[WORLD_STATE]
                obs = {**obs, WORLD_STATE: spaces.example(unread, self._batch_shape(obs))}
        leading = self._batch_shape(obs)
        is_jax = any(isinstance(x, jax.Array) for x in jax.tree.leaves(obs))
        obs = checked_obs(self.model, obs, leading)
        if history is not None and history.episode_start.shape != (leading or (1,)):
            raise InputError(
                f"history is for {history.episode_start.size} environments, but obs is for "
                f"{leading[0] if leading else 1}."
            )
        key = None if key is None else check_key(key)
        decision = decide(self, obs if leading else take(obs, None), history, key)
        action = decision.env_action
        if not (is_jax or _is_traced(action)):
            action = jax.tree.map(np.array, action)
        return action if leading else take(action, 0), decision.history

    def _act_for_each(
        self, team: Team, obs: Mapping[Any, PyTree], history: History | None, key: jax.Array | None
    ) -> tuple[dict[Any, PyTree], History]:
        """An agent that `obs` lacks is absent, and starts anew when it comes back."""
        given, xp = {str(name): x for name, x in obs.items()}, jnp if _is_traced(obs) else np
        present = np.array([name in given for name in team.names])
        for agent in set(np.flatnonzero(present).tolist()).difference(self.model.agents):
            self.of_agent(agent)  # which raises
        for name, space in zip(team.names, team.observation_spaces, strict=True):
            needs_mask = name in given and isinstance(space, dict) and ACTION_MASK in space
            if needs_mask and not isinstance(given[name], Mapping):
                raise InputError(
                    f"obs[{name!r}] lacks its legal actions. Give each agent a dict, "
                    f"{{{OBSERVATION!r}: ..., {ACTION_MASK!r}: ...}}."
                )
        own = [
            as_observations(given[name], space, f"obs[{name!r}]", (), xp)
            if name in given
            else jax.tree.map(lambda x: np.ones(x.shape, spaces.dtype(x)), space)
            for name, space in zip(team.names, team.observation_spaces, strict=True)
        ]
        joint = Joint(obs=team.stack(own, xp), world=spaces.example(team.world_space))
        rows = take(team.view(take(joint, None), present[None], xp), 0)
        actions, after = self.act(rows, history, key=key)
        if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(obs)):
            actions = jax.device_get(actions)
        each = dict(zip(team.names, team.unstack(actions), strict=True))
        actions = {name: jax.tree.map(lambda x: x[()], each[str(name)]) for name in obs}
        return actions, after.replace(episode_start=after.episode_start | ~present)

    def _batch_shape(self, obs: PyTree) -> tuple[int, ...]:
        """Any array tells it, but no list that has yet to be padded."""
        for path, space in jax.tree.leaves_with_path(self.model.env.observation_space):
            x, names = obs, [key.key if hasattr(key, "key") else key.idx for key in path]
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                for name in names:  # `as_observations` says what is wrong with it
                    x = getattr(x, name) if hasattr(x, "_fields") and name in x._fields else x[name]
                return np.shape(x)[:1] if np.ndim(x) > len(space.shape) else ()
        return ()


def checked_obs(model: Model, obs: PyTree, leading: tuple[int, ...]) -> PyTree:
    """A user's observations in the form of their space, if the policy has an answer to them."""
    env, xp = model.env, jnp if _is_traced(obs) else np
    obs = as_observations(obs, env.observation_space, "obs", leading, xp)
    if xp is jnp:
        return obs
    ids = np.ravel(obs[AGENT_ID]) if model.policies and model.config.agent_id else ()
    if np.any(ids != np.arange(len(ids)) % env.num_agents):
        raise InputError(
            "Each side has a policy of its own, so a batch needs each environment's agents in "
            "their order. Act on a dict by agent, or take one side's policy, as in policy[name]."
        )
    if is_unusable(obs, allows_inf=True):
        raise InputError("obs holds NaN, so the policy has no action for it.")
    if is_unusable(obs, model.allows_inf):
        raise InputError(
            "obs holds an infinity, so the policy has no action for it. Clip it to a finite range, "
            "or train with normalize_obs=True, which does so."
        )
    with jax.core.eval_context():
        if np.any(has_no_legal_action(env.action_space, obs, leading)):
            raise InputError(
                "The action_mask of obs allows no action. If its episode is over, don't act on it, "
                "or in a batch give it a mask of ones."
            )
    return obs


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
