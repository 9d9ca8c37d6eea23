"""Which policies a `Perceptron` can compute, and their weights in the form that it takes."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.masks import mask_in
from jppo.envs.sequences import maxima
from jppo.envs.spaces import Box, Discrete, Leaf
from jppo.hosted.actors.perceptron import ACTIVATIONS, Perceptron
from jppo.math.statistics import Moments
from jppo.policy.model import Model
from jppo.policy.networks.actions import center_and_scale
from jppo.policy.normalization import obs_factor
from jppo.policy.policy import Policy

# With more weights than this, or more products in one step, XLA's whole blocks are faster.
_MOST_WEIGHTS, _MOST_PRODUCTS = 2**17, 2**21


def as_perceptron(model: Model, envs: int) -> Perceptron | None:
    """None unless it is the built-in MLP, with one Discrete choice or one plain Gaussian."""
    spec, config, actions = model.architecture, model.config, model.env.action_space
    seen, observations = spec.encoded[_role(model)], model.env.observation_space
    is_gaussian = model.box_kind == "Gaussian" and not config.state_dependent_std
    is_plain = not (model.has_memory or spec.own or spec.dtype or config.layer_norm)
    if (
        not (is_plain and config.activation in ACTIVATIONS)
        or not (isinstance(actions, Discrete) or (isinstance(actions, Box) and is_gaussian))
        or any(seen.image_axes)
        or maxima(observations)
        or (seen.sensors is not None and seen.sensors.spans)
    ):
        return None
    leaves, tree = jax.tree.flatten(observations)
    places = jax.tree.unflatten(tree, range(len(leaves)))
    inputs = tuple((i, leaves[i]) for i in jax.tree.leaves(spec.seen_by(_role(model), places)))
    sizes = [sum(spaces.one_hot_size(x) for _, x in inputs), *config.hidden_sizes]
    weights = np.dot(sizes, [*config.hidden_sizes, spaces.one_hot_size(actions)])
    if weights > min(_MOST_WEIGHTS, _MOST_PRODUCTS / (envs * math.prod(model.env.actors))):
        return None
    return Perceptron(
        inputs=inputs,
        mask=next(iter(jax.tree.leaves(mask_in(places))), None),
        is_scaled=bool(config.normalize_obs) or any(spaces.dtype(x) == np.uint8 for _, x in inputs),
        activation=config.activation,
        action_space=actions,
        bounds=spaces.inner_bounds(actions)
        if isinstance(actions, Box) and config.clip_actions
        else None,
    )


def moves_of(program: Perceptron, columns: int) -> PyTree:
    """The shapes of one step's moves."""
    space = program.action_space
    shape, is_box = (columns, *space.shape), isinstance(space, Box)
    action = jax.ShapeDtypeStruct(shape, float_dtype() if is_box else np.int32)
    return action, jax.ShapeDtypeStruct(shape, spaces.dtype(space)) if is_box else None, None, None


def fold(program: Perceptron, policy: Policy, noise: jax.Array) -> tuple[list[jax.Array], PyTree]:
    """Its weights, and what it adds to the head's product at each of `[T, B]` steps."""
    config, params, space = policy.model.config, policy.params, program.action_space
    weights = _scaling(program, policy) if program.is_scaled else []
    for i in range(len(config.hidden_sizes)):
        layer = params["torso" if config.shared_torso else "actor"]["mlp"][f"dense_{i}"]
        weights += layer["kernel"], layer["bias"]
    head, bias = params["policy"]["kernel"], params["policy"]["bias"]
    if isinstance(space, Box):
        noise = jnp.exp(params["log_std"])[None, None] * noise
        if config.scale_actions:
            center, scale = (x.astype(bias.dtype) for x in center_and_scale(space))
            head, bias = scale[:, None] * head, center + scale * bias
    return [*weights, head.T], bias[None, None] + noise


def _scaling(program: Perceptron, policy: Policy) -> list[jax.Array]:
    """For each input, what `normalize_obs` or else `as_vector` does to it."""

    def of_leaf(space: Leaf, moments: Moments | None) -> jax.Array:
        each: PyTree = 0, 1, jnp.inf
        if moments is not None:
            limit = jnp.inf if policy.obs_clip is None else policy.obs_clip
            both = moments.mean, obs_factor(moments.var, policy.model.config)
            each = *(jnp.broadcast_to(x, space.shape).ravel() for x in both), limit
        elif isinstance(space, Box) and space.dtype == np.uint8:
            each = 0, 1 / spaces.byte_scale(space), jnp.inf
        return jnp.stack([jnp.full(spaces.one_hot_size(space), x, float_dtype()) for x in each])

    tree: PyTree = jax.tree.structure(policy.model.env.observation_space)
    moments = [None] * tree.num_leaves
    if policy.obs_moments is not None:
        moments = tree.flatten_up_to(policy.obs_moments)
    return [*jnp.concatenate([of_leaf(x, moments[i]) for i, x in program.inputs], axis=1)]


def _role(model: Model) -> str:
    return "critic" if model.config.shared_torso else "actor"
