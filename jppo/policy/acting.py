"""Running a policy: one step at a time to act, and over stored steps to learn."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jppo.base.nodes import Node
from jppo.base.types import PyTree, float_dtype
from jppo.compile import programs
from jppo.envs import spaces
from jppo.envs.masks import read_masks
from jppo.envs.team import AGENT_ID
from jppo.math.randomness import check_key
from jppo.math.trees import merge_leading, select, take
from jppo.policy.model import Model
from jppo.policy.networks.actions import as_samples, to_env_action
from jppo.policy.networks.base import REWARD, Inputs, Outputs, Values
from jppo.policy.networks.distributions import (
    ActionDistribution,
    Distribution,
    OwnDistribution,
    last_rows,
)
from jppo.policy.normalization import normalize_obs

if TYPE_CHECKING:
    from jppo.policy.policy import Policy


class History(Node):
    """What the policy knows before a step, besides the observation. Leaves are `[B, ...]`.

    `last_action` and `last_reward` are None unless `memory_feedback` is on.
    """

    carry: PyTree
    episode_start: jax.Array
    last_action: PyTree = None
    last_reward: jax.Array | None = None

    def observe(self, *, reward: ArrayLike, ended: ArrayLike) -> "History":
        """This history, once the step's `reward` and whether it `ended` the episode are known."""
        shape = self.episode_start.shape
        history = self.replace(episode_start=jnp.asarray(ended, bool).reshape(shape))
        if self.last_reward is None:
            return history
        return history.replace(last_reward=jnp.asarray(reward, float_dtype()).reshape(shape))


def first_history(model: Model, batch: int) -> History:
    """The history of `batch` environments at the start of an episode."""
    history = History(carry=model.network.initial_carry(batch), episode_start=jnp.ones(batch, bool))
    if not model.config.memory_feedback:
        return history
    space = model.env.action_space
    return history.replace(
        last_action=as_samples(space, spaces.example(space, (batch,))),
        last_reward=jnp.zeros(batch, float_dtype()),
    )


class Decision(Node):
    """The policy's answer to B observations. Every array is `[B, ...]`.

    Attributes:
        action: The sample, for `Rollout.actions`.
        env_action: The sample within the action space's bounds, for the environment.
        stream_values: The critic's value for each of the algorithm's further reward streams.
        history: For the next step, after `history.observe(reward=..., ended=...)`.
        extras: In training, what the stage `act` gave for `Rollout.extras`.
    """

    action: PyTree
    env_action: PyTree
    log_prob: jax.Array
    value: jax.Array
    stream_values: dict[str, jax.Array]
    history: History
    extras: PyTree = None


class Predictions(Node):
    """What some parameters make of a batch of steps. It unpacks as `(distribution, values)`.

    Attributes:
        distribution: The policy, with action masks applied.
        policy: The network's raw output: logits, `(mean, log_std)`, the pair of a beta head, or
            your distribution object.
        log_probs: Those of the actions that were taken. None in the stages `act` and `values`.
        entropy: That of the distribution.
        values: The critic's values for the environment's reward.
        stream_values: The critic's values for each of the algorithm's further reward streams.
        aux: The third output of your network, if it has one. Where the actor and the critic are
            separate calls, it is the actor's, and in the stage `value_loss` the critic's.
        critic_aux: That output of the call which gave the `values`.
        critic_output: What a `value_head=` returned beside the value, and otherwise the values.
        actor_features: `[..., size]`, what the policy's head is given. None with a `network=`.
        critic_features: The same for the value's head.
    """

    distribution: Distribution
    policy: PyTree
    log_probs: Any
    entropy: jax.Array
    values: jax.Array
    stream_values: dict[str, jax.Array]
    aux: PyTree
    critic_aux: PyTree = None
    critic_output: PyTree = None
    actor_features: jax.Array | None = None
    critic_features: jax.Array | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.distribution, self.values))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]


def split_values(values: Values) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The values of the environment's reward, and those of the further streams."""
    return values[REWARD], {name: x for name, x in values.items() if name != REWARD}


def forward(
    policy: "Policy", carry: PyTree, inputs: Inputs
) -> tuple[ActionDistribution | OwnDistribution, Outputs]:
    """The distribution and the outputs, as a flat batch, for `[T, B]` raw observations."""
    model, space = policy.model, policy.model.env.action_space
    obs = normalize_obs(inputs.obs, policy)
    with model.precision():
        outputs = model.network.apply(policy.params, carry, inputs.replace(obs=obs))
    distribution: ActionDistribution | OwnDistribution
    if isinstance(outputs.policy, OwnDistribution):
        distribution = dataclasses.replace(outputs.policy, mask=_own_elements(model, inputs))
    else:
        masks = masks_of(model, inputs)
        distribution = ActionDistribution(space, outputs.policy, masks, model.box_kind)
    if policy._critic is not None:
        own = as_predictions(distribution, outputs, None, (inputs.episode_start.size,), True)
        outputs = dataclasses.replace(outputs, values=policy._critic(policy.params, own))
    return distribution, outputs


class _OfAgents(Inputs, kw_only=True):
    """With the index of each step's agent, which its column tells only until they are shuffled."""

    agents: jax.Array


def with_agents(model: Model, inputs: Inputs) -> Inputs:
    """`inputs` in a form that may be shuffled, even if the action depends on whose step it is."""
    team = model.env.team
    if team is None or team.own_elements is None or isinstance(inputs, _OfAgents):
        return inputs
    shape = inputs.episode_start.shape
    by_column = jnp.broadcast_to(np.resize(model.env.plays or range(len(team)), shape[1]), shape)
    return _OfAgents(**vars(inputs), agents=inputs.obs[AGENT_ID] if team.agent_id else by_column)


def masks_of(model: Model, inputs: Inputs) -> PyTree:
    """Those of an `ActionDistribution` for the flat batch of these steps."""
    if (own := _own_elements(model, inputs)) is not None or not model.has_mask:
        return own
    env, leading = model.env, inputs.episode_start.shape
    return merge_leading(read_masks(env.action_space, inputs.obs, leading, env.observation_space))


def _own_elements(model: Model, inputs: Inputs) -> jax.Array | None:
    """If agents share a Box that some have only a part of, that part for each step."""
    inputs, team = with_agents(model, inputs), model.env.team
    if team is None or not isinstance(inputs, _OfAgents):
        return None
    return jnp.asarray(team.own_elements)[inputs.agents.ravel()]


def predict(
    policy: "Policy",
    carry: PyTree,
    inputs: Inputs,
    actions: PyTree,
    shape: tuple[int, ...],
    in_full: bool = False,
) -> Predictions:
    """The predictions for the last steps of `inputs`, as many as fill `shape`, in that shape."""
    return as_predictions(*forward(policy, carry, inputs), actions, shape, in_full)


def as_predictions(
    distribution: ActionDistribution | OwnDistribution,
    outputs: Outputs,
    actions: PyTree,
    shape: tuple[int, ...],
    in_full: bool,
) -> Predictions:
    """Only those `in_full` have the features, which the kernel computes in a call of their own."""
    distribution, steps = distribution.last(shape), len(outputs.values[REWARD])
    is_own = isinstance(distribution, OwnDistribution)
    if isinstance(distribution, OwnDistribution) and actions is not None:
        distribution.check_mask(actions)

    def reshape(x: Any) -> Any:
        return last_rows(x, shape) if getattr(x, "shape", ())[:1] == (steps,) else x

    fields = {"aux": outputs.aux, "critic_aux": outputs.critic_aux}
    fields["values"], fields["stream_values"] = split_values(outputs.values)
    if in_full:
        fields["actor_features"], fields["critic_features"] = outputs.features()
        fields["critic_output"] = outputs.critic_output
    return Predictions(
        distribution=distribution,
        policy=getattr(distribution, "own" if is_own else "outputs"),
        log_probs=None if actions is None else distribution.log_prob(actions),
        entropy=distribution.entropy(),
        **jax.tree.map(reshape, fields),
    )


def act(policy: "Policy", obs: PyTree, history: History, noise: PyTree) -> Decision:
    """An action for each of B observations: sampled with `noise`, or for None the likeliest."""
    distribution, outputs = forward(policy, history.carry, step_inputs(obs, history))
    action = distribution.mode() if noise is None else distribution.from_noise(noise)
    return as_decision(policy, history, outputs, action, distribution.log_prob(action))


def as_decision(
    policy: "Policy", history: History, outputs: Outputs, action: PyTree, log_prob: jax.Array
) -> Decision:
    config = policy.model.config
    history = history.replace(
        carry=outputs.carry, episode_start=jnp.zeros_like(history.episode_start)
    )
    if config.memory_feedback:
        history = history.replace(last_action=action)
    value, stream_values = split_values(outputs.values)
    return Decision(
        action=action,
        env_action=to_env_action(
            bounds_of(policy), action, policy.model.is_squashed, config.clip_actions
        ),
        log_prob=log_prob,
        value=value,
        stream_values=stream_values,
        history=history,
    )


@programs.jit()
def decide(
    policy: "Policy", obs: PyTree, history: History | None, key: jax.Array | None
) -> Decision:
    """The decision for B checked observations: sampled with `key`, or without one the likeliest."""
    model, batch = policy.model, len(jax.tree.leaves(obs)[0])
    keys = None if key is None else jax.random.split(check_key(key), batch)
    noise = None if keys is None else jax.vmap(model.draw_noise)(keys)
    return act(policy, obs, history or first_history(model, batch), noise)


def values_of(policy: "Policy", obs: PyTree, history: History) -> Values:
    """The critic's values of B observations. The history does not advance."""
    return forward(policy, history.carry, step_inputs(obs, history))[1].values


def replay_until(
    policy: "Policy", history: History, *taken: PyTree, ended: jax.Array, waiting: jax.Array
) -> History:
    """The history after `[T, B]` observations, actions and rewards, less the rows of `waiting`."""

    def step(history: History, now: PyTree) -> tuple[History, None]:
        obs, action, reward, ended, waiting = now
        carry = forward(policy, history.carry, step_inputs(obs, history))[1].carry
        carry = jax.tree.map(jnp.nan_to_num, carry)
        last_action = None if history.last_action is None else action
        acted = history.replace(carry=carry, last_action=last_action)
        return select(waiting, history, acted.observe(reward=reward, ended=ended)), None

    return jax.lax.scan(step, history, (*taken, ended, waiting))[0]


def step_inputs(obs: PyTree, history: History) -> Inputs:
    """B observations as the network's inputs of one step."""
    inputs = Inputs(
        obs=obs,
        episode_start=history.episode_start,
        last_action=history.last_action,
        last_reward=history.last_reward,
    )
    return take(inputs, None)


def bounds_of(policy: "Policy") -> PyTree:
    """The action space under the caller's environment parameters, which may move a Box's bounds."""
    env = policy.model.env
    if policy.env_params is None or not spaces.has_box(env.action_space):
        return env.action_space
    return env.action_space_for(policy.env_params)
