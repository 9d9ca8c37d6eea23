"""The built-in actor-critic: one or two torsos, a policy head, and a value head for each reward."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import PyTree, Scalar, float_dtype
from jppo.config.model import ModelConfig
from jppo.envs.spaces import Box, Leaf
from jppo.policy.networks.actions import center_and_scale, first_std, output_size
from jppo.policy.networks.architecture import Architecture
from jppo.policy.networks.base import REWARD, Inputs, Network, Outputs
from jppo.policy.networks.distributions import OwnDistribution
from jppo.policy.networks.initializers import init_params
from jppo.policy.networks.layers import Features, Layer
from jppo.policy.networks.outputs import read_policy_head, read_value_head
from jppo.policy.networks.sets import ItemScores
from jppo.policy.networks.torsos import run_torsos, zero_carry

_LEAST_STD = 0.001  # of one that depends on the state, as in Brax


class ActorCritic(nn.Module):
    spec: Architecture

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs, init_std: Scalar | None = None) -> Outputs:
        spec, own = self.spec, self.spec.own
        carry, actor, critic = run_torsos(spec, carry, inputs)

        parts, tree = jax.tree.flatten_with_path(() if "policy_head" in own else spec.action_space)
        spaces = {jax.tree_util.keystr(path): space for path, space in parts}
        rewards = () if "value_head" in own else (REWARD, *spec.streams)
        policy_heads = [_policy_head(spec.config, actor, *x, init_std) for x in spaces.items()]
        value_heads = [critic.head(1, 1.0, value_head_name(name)) for name in rewards]
        if actor is critic:
            outputs = actor.through(policy_heads + value_heads)
        else:
            outputs = actor.through(policy_heads) + critic.through(value_heads)
        values = {name: x[:, 0] for name, x in zip(rewards, outputs[len(spaces) :], strict=True)}
        for j, items in enumerate(actor.items if spec.config.ordered_items else ()):
            for i, (suffix, space) in enumerate(spaces.items()):
                scores = ItemScores(space, outputs[i].shape[1], name=f"scores_{j}{suffix}")
                outputs[i] += scores(items, actor.array)
        each = [
            self._for_box(suffix, space, x, init_std) if isinstance(space, Box) else x
            for (suffix, space), x in zip(spaces.items(), outputs, strict=False)
        ]

        policy, raw = jax.tree.unflatten(tree, each), values.get(REWARD)
        if head := own.get("policy_head"):
            found = head.call_within(self, "policy", actor.array)
            policy = read_policy_head(spec, found, len(actor.array))
            if spec.config.scale_actions:
                policy = _scaled(spec.action_space, policy)
        if head := own.get("value_head"):
            found = head.call_within(self, "value", critic.array)
            values, raw = read_value_head(spec, found, len(critic.array))
        return Outputs(
            policy=policy,
            values=values,
            carry=carry,
            critic_output=raw,
            features=lambda: (actor.array, critic.array),
        )

    def _for_box(
        self, suffix: str, space: Box, output: jax.Array, init_std: Scalar | None
    ) -> tuple[jax.Array, ...]:
        """From a head's output to `(mean, log_std)`, or to the pair of a beta distribution."""
        config, is_scaled = self.spec.config, bool(self.spec.config.scale_actions)
        if config.action_distribution == "beta":
            return tuple(jnp.split(output, 2, axis=1))
        center, scale = (x.astype(output.dtype)[None] for x in center_and_scale(space))
        if config.state_dependent_std:
            output, spread = jnp.split(output, 2, axis=1)
            std = jax.nn.softplus(spread) + _LEAST_STD
            log_std = jnp.log(scale * std if is_scaled else std)
        else:
            first = first_std(space, init_std, is_scaled)
            log_std = self.param(f"log_std{suffix}", lambda _: jnp.log(first))
        mean = center + scale * output if is_scaled else output
        return mean, jnp.broadcast_to(log_std, mean.shape)


def _scaled(action_space: PyTree, policy: PyTree) -> PyTree:
    """A user's head's output, with each `(mean, log_std)` moved from -1 and 1 to the bounds."""
    if isinstance(policy, OwnDistribution):
        raise InputError("A scalable policy_head must return (mean, log_std), and not an object.")

    def scaled(space: Leaf, part: PyTree) -> PyTree:
        if not isinstance(space, Box):
            return part
        center, scale = (x.astype(part[0].dtype)[None] for x in center_and_scale(space))
        return center + scale * part[0], jnp.log(scale) + part[1]

    return jax.tree.map(scaled, action_space, policy)


def _policy_head(
    config: ModelConfig, actor: Features, suffix: str, space: Leaf, init_std: Scalar | None
) -> Layer:
    """For a beta distribution or a state-dependent std, it has two outputs for each element."""
    name, size, is_beta = (
        f"policy{suffix}",
        output_size(space),
        config.action_distribution == "beta",
    )
    if not (isinstance(space, Box) and (is_beta or config.state_dependent_std)):
        return actor.head(size, 0.01, name)
    if is_beta:
        return actor.head(2 * size, 0.01, name)
    scale = center_and_scale(space)[1].astype(float_dtype()) if config.scale_actions else 1
    first = first_std(space, init_std, bool(config.scale_actions))
    std = jnp.maximum(first / scale - _LEAST_STD, _LEAST_STD / 10)
    spread = std + jnp.log(-jnp.expm1(-std))  # the inverse of softplus
    return actor.head(2 * size, 0.01, name, bias=jnp.concatenate([jnp.zeros(size), spread]))


def value_head_name(stream: str) -> str:
    return "value" if stream == REWARD else f"value_{stream}"


def builtin_network(spec: Architecture) -> Network:
    module = ActorCritic(spec)

    def init(key: jax.Array, init_std: Scalar | None) -> PyTree:
        inputs = None, spec.example_inputs(1), init_std
        return init_params(module, key, *inputs, has_own_layers=spec.has_own_layers)

    def apply(params: PyTree, carry: PyTree, inputs: Inputs) -> Outputs:
        outputs = module.apply({"params": params}, carry, inputs)
        assert isinstance(outputs, Outputs)
        return outputs

    return Network(init=init, initial_carry=functools.partial(zero_carry, spec), apply=apply)
