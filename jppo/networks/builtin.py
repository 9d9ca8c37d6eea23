"""The built-in actor-critic: one or two torsos, a policy head and a value head."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jppo.core.trees import split_leading
from jppo.core.types import PyTree, Scalar, float_dtype
from jppo.envs.spaces import Box, Leaf
from jppo.networks.actions import output_size
from jppo.networks.architecture import Architecture, run_torsos, zero_carry
from jppo.networks.base import Inputs, Network, Outputs
from jppo.networks.layers import Head


class ActorCritic(nn.Module):
    spec: Architecture

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs, init_std: Scalar = 1.0) -> Outputs:
        carry, actor, critic = run_torsos(self.spec, carry, inputs)

        def head(path: tuple[object, ...], space: Leaf) -> PyTree:
            suffix = jax.tree_util.keystr(path)
            output = Head(output_size(space), 0.01, name=f"policy{suffix}")(actor)
            if not isinstance(space, Box):
                return output
            log_std = self.param(
                f"log_std{suffix}",
                lambda _: jnp.full(output.shape[1:], jnp.log(init_std), float_dtype()),
            )
            return output, jnp.broadcast_to(log_std, output.shape)

        policy = jax.tree.map_with_path(head, self.spec.action_space)
        value = Head(1, 1.0, name="value")(critic)[:, 0]
        policy, value = split_leading((policy, value), len(inputs.episode_start))
        return Outputs(policy=policy, value=value, carry=carry)


def builtin_network(spec: Architecture) -> Network:
    module = ActorCritic(spec)

    def init(key: jax.Array, init_std: Scalar) -> PyTree:
        return module.init(key, None, spec.example_inputs(1), init_std)["params"]

    def apply(params: PyTree, carry: PyTree, inputs: Inputs) -> Outputs:
        outputs = module.apply({"params": params}, carry, inputs)
        assert isinstance(outputs, Outputs)
        return outputs

    return Network(init=init, initial_carry=functools.partial(zero_carry, spec), apply=apply)
