"""From a config and the user's own parts to a checked `Context`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jppo.core.names import unknown
from jppo.core.types import AxisName
from jppo.envs.base import Env
from jppo.envs.info import check_info
from jppo.envs.make import make_env
from jppo.envs.spaces import Box
from jppo.networks.architecture import Architecture
from jppo.networks.builtin import builtin_network
from jppo.networks.custom import check_network, custom_network
from jppo.networks.encoders import is_image
from jppo.networks.masks import check_masks
from jppo.networks.memories import Memory
from jppo.ppo import devices
from jppo.ppo.config import Config
from jppo.ppo.context import Context
from jppo.ppo.normalizers import empty_obs_moments
from jppo.ppo.optimizer import MakeOptimizer, Optimizer
from jppo.ppo.options import FIELDS, unused_error, unused_fields


def assemble(
    config: Config,
    *,
    env: Any = None,
    network: Any = None,
    optimizer: MakeOptimizer | None = None,
    memory_cell: Callable[[int], Any] | None = None,
    extra_loss: Callable[..., jax.Array] | None = None,
    axis_name: AxisName = None,
) -> Context:
    """Every mistake that can be seen without running anything raises here."""
    num_devices = devices.choose_devices(config) if axis_name is None else config.num_devices
    sizes = devices.sizes_on(config, num_devices or 1)
    sizes.check()
    if (memory_cell is not None) != (config.memory == "custom"):
        raise ValueError("memory='custom' and the argument memory_cell= go together: give both.")
    if extra_loss is not None and not callable(extra_loss):
        raise ValueError("extra_loss must be a function of (params, minibatch, predictions).")

    env = make_env(config.env, config.env_kwargs, env)
    check_info(env, config.info_keys)
    check_masks(env.action_space, env.observation_space)
    config = _hide_privileged(config, env)
    spec = _architecture(config, env, memory_cell)
    unused = unused_fields(config) | _unused_here(config, spec, network, optimizer)
    for name, need in unused.items():
        if getattr(config, name) != FIELDS[name].default:
            raise unused_error(name, need)
    _check_spaces(config, spec)

    adapted = builtin_network(spec) if network is None else custom_network(spec, network)
    if network is not None or memory_cell is not None:
        check_network(spec, adapted)
    resolved = config.replace(
        num_devices=num_devices,
        finite_horizon=env.finite_horizon
        if config.finite_horizon is None
        else config.finite_horizon,
        chunk_length=None if config.memory == "none" else sizes.chunk_length,
    )
    return Context(
        config=resolved,
        env=env,
        architecture=spec,
        network=adapted,
        optimizer=Optimizer(optimizer),
        extra_loss=extra_loss,
        axis_name=devices.AXIS if axis_name is None and num_devices != 1 else axis_name,
        chose_devices=config.num_devices is None and num_devices not in (None, 1),
        unused=unused,
    )


def _hide_privileged(config: Config, env: Env) -> Config:
    if env.privileged and config.shared_torso:
        raise ValueError(
            f"Only the critic may see {', '.join(env.privileged)} of {env.name}, so it needs a "
            "torso of its own. Set shared_torso=False."
        )
    return config.replace(critic_keys=tuple(dict.fromkeys(config.critic_keys + env.privileged)))


def _architecture(config: Config, env: Env, cell: Callable[[int], Any] | None) -> Architecture:
    memory = Memory(
        kind=config.memory,
        size=config.memory_size,
        layers=config.memory_layers,
        window=config.memory_window,
        heads=config.memory_heads,
        feedback=config.memory_feedback,
        cell=cell,
    )
    return Architecture(
        observation_space=env.observation_space,
        action_space=env.action_space,
        encoder=config.encoder,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        shared_torso=config.shared_torso,
        critic_keys=config.critic_keys,
        memory=None if config.memory == "none" else memory,
        dtype=None if config.compute_dtype == "float32" else config.compute_dtype,
    )


def _unused_here(
    config: Config, spec: Architecture, network: Any, optimizer: MakeOptimizer | None
) -> dict[str, str]:
    """The fields that the environment or the user's own parts leave without effect."""
    unused: dict[str, str] = {}
    if not any(isinstance(leaf, Box) for leaf in jax.tree.leaves(spec.action_space)):
        unused |= dict.fromkeys(("init_std", "squash_actions"), "Box actions")
    if not jax.tree.leaves(jax.eval_shape(lambda: empty_obs_moments(spec.observation_space))):
        unused["normalize_obs"] = "an observation with a Box in it"
    if not isinstance(spec.observation_space, dict):
        unused["critic_keys"] = "a dict observation"
    if optimizer is not None:
        unused["adam_eps"] = "the default optimizer"
    if network is not None:
        names = ["hidden_sizes", "init_std", "compute_dtype"]
        names += [] if config.memory == "stack" and config.memory_layers > 1 else ["activation"]
        names += ["encoder", "shared_torso"] if config.memory == "none" else []
        unused |= dict.fromkeys(names, "the built-in network")
    return unused


def _check_spaces(config: Config, spec: Architecture) -> None:
    for name in config.critic_keys:
        if name not in spec.observation_space:
            raise unknown("entry in critic_keys", name, spec.observation_space)
    if not jax.tree.leaves(spec.seen_by("actor", spec.observation_space)):
        raise ValueError("The observation holds nothing for the actor, bar masks and critic_keys.")
    parts = jax.tree.leaves(spec.seen_by("critic", spec.observation_space))
    if config.encoder == "cnn" and not any(is_image(part, "cnn") for part in parts):
        raise ValueError(
            "encoder='cnn' needs an observation with two or three axes, but the shapes are "
            f"{[part.shape for part in parts]}. Set encoder='mlp'."
        )
    for box in jax.tree.leaves(spec.action_space) if config.squash_actions else ():
        # Some environments write "unbounded" as the largest float.
        if isinstance(box, Box) and max(np.abs(box.low).max(), np.abs(box.high).max()) > 1e30:
            raise ValueError("squash_actions needs finite action bounds. Set it to False.")
