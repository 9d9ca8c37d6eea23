"""`Model`: a network for one environment's spaces, without its weights."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree, float_dtype
from jppo.compile.kernels import library
from jppo.compile.miscompilation import avoid_miscompilation
from jppo.config.base import unused_error
from jppo.config.model import ANCHORED, ModelConfig
from jppo.config.parsers import FrozenMapping
from jppo.envs.agents import as_seen
from jppo.envs.base import Env
from jppo.envs.masks import check_masks, has_mask
from jppo.envs.sequences import check_padded, maxima
from jppo.envs.spaces import Box, has_box
from jppo.policy.networks import actions
from jppo.policy.networks.architecture import Architecture
from jppo.policy.networks.base import Network
from jppo.policy.networks.builtin import builtin_network
from jppo.policy.networks.custom import custom_network, probed, recurrent_network
from jppo.policy.networks.layers import Operations
from jppo.policy.networks.modules import as_own_module
from jppo.policy.normalization import can_normalize
from jppo.policy.parts import Parts


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """Made by `make_model`. It is compared by identity, so that it can be static under `jit`.

    Attributes:
        config: With the environment's privileged entries in `critic_keys`, and with
            `memory="custom"` for a recurrent network of the user's.
        env: It may be detached, which leaves only its spaces.
        network: In plain JAX, which runs and exports anywhere. That of `fast` is for training.
        kernel: The instruction set of the CPU kernel, if `fast` uses it.
        parts: The names of the user's objects that it is made of.
        unused: The config's fields that have no effect on this model, and what each would need.
        costs: Those that its algorithm limits: each one's name, and its entry in the info.
        policies: If it is made of several, the indices of each one's agents, by its name.
        fixed: By an agent's index, the policy or the function that plays for it without learning.
        streams: The names of the further rewards that the critic has a value for.
        has_mask: Whether the observation says which actions are legal.
        allows_inf: Whether infinite observations, as of a ray that hits nothing, are clipped.
        box_kind: The distribution of Box actions: "Gaussian", "squashed Gaussian" or "beta".
        is_squashed: Whether a sample becomes a Box action by tanh, and not by clipping.
        noise_size: How many random `uint32` one action takes.
    """

    config: ModelConfig
    env: Env
    architecture: Architecture
    network: Network
    kernel: str | None
    parts: tuple[str, ...]
    unused: dict[str, str]
    costs: tuple[tuple[str, str], ...] = ()
    policies: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fixed: dict[int, Any] = field(default_factory=dict)

    streams: tuple[str, ...] = field(init=False)
    has_memory: bool = field(init=False)
    has_mask: bool = field(init=False)
    allows_inf: bool = field(init=False)
    box_kind: str = field(init=False)
    is_squashed: bool = field(init=False)
    noise_size: int = field(init=False)
    _noise_space: PyTree = field(init=False)

    def __post_init__(self) -> None:
        config, is_beta = self.config, self.config.action_distribution == "beta"
        gaussian = "squashed Gaussian" if config.squash_actions else "Gaussian"
        noise_space = actions.noise_space(self.env.action_space, is_beta)
        vars(self).update(
            streams=self.architecture.streams,
            has_memory=config.memory != "none",
            has_mask=has_mask(self.env.observation_space),
            allows_inf=bool(config.normalize_obs) and config.obs_clip is not None,
            box_kind="beta" if is_beta else gaussian,
            is_squashed=_is_squashed(config),
            noise_size=2 if self.network.has_own_distribution else actions.noise_size(noise_space),
            _noise_space=noise_space,
        )

    @functools.cached_property
    def fast(self) -> "Model":
        """The same model, computed by the kernel and by each platform's fastest operations."""
        fastest = Operations(by_platform=True, instruction_set=self.kernel)
        if self.architecture.operations == fastest:
            return self
        return self._rebuilt(dataclasses.replace(self.architecture, operations=fastest))

    @property
    def agents(self) -> tuple[int, ...]:
        """The indices of the agents or the seats that it acts for."""
        own = sorted(agent for agents in self.policies.values() for agent in agents)
        return tuple(own or self.env.plays or range(self.env.num_agents))

    def of_agents(self, agents: tuple[int, ...]) -> "Model":
        """The model of a policy for only these of its team."""
        return self.replace(env=self.env.replace(plays=agents))

    def in_float32(self) -> "Model":
        """The same model without its `compute_dtype`."""
        return self._rebuilt(self.architecture.with_fields(compute_dtype="float32"))

    def _rebuilt(self, spec: Architecture) -> "Model":
        network = dataclasses.replace(self.network, apply=make_network(spec).apply)
        return self.replace(config=spec.config, architecture=spec, network=network)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Products that are traced within this get the config's `matmul_precision`."""
        chosen = self.config.matmul_precision
        return jax.default_matmul_precision(chosen) if chosen else contextlib.nullcontext()

    def draw_noise(self, key: jax.Array) -> PyTree:
        """The randomness for one action, as the policy's `from_noise` takes it."""
        if self.network.has_own_distribution:
            return jax.random.key_data(key)
        return actions.draw_noise(self._noise_space, key)

    def as_noise(self, bits: jax.Array) -> PyTree:
        """What `draw_noise` gives, from random `uint32[..., noise_size]`."""
        is_own = self.network.has_own_distribution
        return bits if is_own else actions.as_noise(self._noise_space, bits)

    def replace(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, **changes)


def make_model(
    config: ModelConfig,
    env: Env,
    parts: Parts,
    streams: tuple[str, ...] = (),
    first_actions: PyTree = None,
) -> Model:
    """`streams` names the further rewards that the critic has a value for.

    `first_actions` is the action space that the network was made for, if the bounds have moved.
    """
    avoid_miscompilation()
    own = {
        name: as_own_module(part, name)
        for name in ("network", "encoder", "policy_head", "value_head")
        if (part := getattr(parts, name)) is not None
    }
    is_recurrent = "network" in own and own["network"].initial_carry is not None
    _check_parts(config, parts, is_recurrent)
    if config.hide_privileged is False:
        env = env.replace(privileged=())
    env = as_seen(env, config)
    if env.team:
        config = config.replace(agent_id=env.team.agent_id)
    check_masks(env.action_space, env.observation_space)
    check_padded(env.observation_space)
    if config.max_items is None and (lengths := maxima(env.observation_space)):
        config = config.replace(max_items=FrozenMapping(lengths))  # as a dataset has them
    config = _hide_privileged(config, env)
    if is_recurrent:
        config = config.replace(memory="custom")
    if parts.env is not None:  # so that the policy is never evaluated by a name that it ignored
        config = config.replace(env=None)

    if config.normalize_obs is None:  # the user's layers may need their inputs as they are
        is_built_in = parts.network is None and parts.encoder is None
        has_numbers = can_normalize(env.observation_space, config)
        config = config.replace(normalize_obs=is_built_in and has_numbers and ANCHORED)
    config = config.replace(scale_actions=_scales_actions(config, env, parts))
    spec = Architecture(
        config=config,
        observation_space=env.observation_space,
        action_space=env.action_space if first_actions is None else first_actions,
        streams=streams,
        own=own,
        memory_cell=parts.memory_cell,
    )
    _check_spaces(config, spec)
    network = make_network(spec)
    if own or parts.memory_cell is not None:
        network = probed(spec, network, is_recurrent=is_recurrent)
    can_serve = "network" not in own and spec.dtype is None and float_dtype() == np.float32
    kernel = library.chosen() if can_serve else None
    return Model(
        config=config,
        env=env,
        architecture=spec,
        network=network,
        kernel=kernel,
        parts=tuple(f"{name}={type(getattr(parts, name)).__name__}" for name in own),
        unused=_unused_fields(config, env, spec, network),
    )


def make_network(spec: Architecture) -> Network:
    if (own := spec.own.get("network")) is None:
        return builtin_network(spec)
    return (custom_network if own.initial_carry is None else recurrent_network)(spec, own)


def _check_parts(config: ModelConfig, parts: Parts, is_recurrent: bool) -> None:
    for name, output in (("policy_head", "policy"), ("value_head", "value")):
        if parts.network is not None and getattr(parts, name) is not None:
            raise InputError(
                f"{name} replaces the built-in network's head, and network= replaces that whole "
                f"network. Leave {name} out, and return the {output} from your network."
            )
    if not is_recurrent and (parts.memory_cell is not None) != (config.memory == "custom"):
        raise InputError(
            "memory='custom' and the argument memory_cell= go together: give both. Or give a "
            "recurrent network=, which is one that has a method initial_carry(batch_size)."
        )
    has_other_memory = config.memory not in ("none", "custom") or parts.memory_cell is not None
    if is_recurrent and (has_other_memory or parts.encoder is not None):
        raise InputError(
            "The network has an initial_carry, so it is recurrent and gets the observations "
            "themselves. Set memory='custom', and leave memory_cell= and encoder= out."
        )


def _hide_privileged(config: ModelConfig, env: Env) -> ModelConfig:
    if config.actor_obs:  # which says all that the actor sees
        return config
    if env.privileged and config.shared_torso:
        raise InputError(
            f"Only the critic may see {', '.join(env.privileged)} of {env.name}, so it needs a "
            "torso of its own. Set shared_torso=False."
        )
    return config.replace(critic_keys=tuple(dict.fromkeys(config.critic_keys + env.privileged)))


def _is_squashed(config: ModelConfig) -> bool:
    return config.squash_actions or config.action_distribution == "beta"


def _scales_actions(config: ModelConfig, env: Env, parts: Parts) -> bool:
    is_built_in = parts.network is None and parts.policy_head is None
    is_scalable = is_built_in or getattr(parts.policy_head, "scalable", False)
    can_scale = is_scalable and not _is_squashed(config) and has_box(env.action_space)
    if config.scale_actions and not can_scale:
        raise unused_error(
            "scale_actions", "Box actions, and the built-in Gaussian policy without squashing"
        )
    if config.scale_actions is not None or _is_squashed(config):
        return bool(config.scale_actions)
    return can_scale and actions.needs_scaling(env.action_space)


def _check_spaces(config: ModelConfig, spec: Architecture) -> None:
    if not jax.tree.leaves(spec.encoded["actor"].space):
        raise InputError(
            "The observation holds nothing for the actor, since it has only a mask and critic_keys."
        )
    parts = jax.tree.leaves(spec.encoded["critic"].space)
    if config.encoder == "cnn" and not any(spec.encoded["critic"].image_axes):
        raise InputError(
            "encoder='cnn' needs an observation with two to four axes, but the shapes are "
            f"{[part.shape for part in parts]}. Set encoder='mlp'."
        )
    if _is_squashed(config) and not all(map(_is_bounded, jax.tree.leaves(spec.action_space))):
        if config.squash_actions:
            raise InputError("squash_actions needs finite action bounds. Set it to False.")
        raise InputError("action_distribution='beta' needs finite action bounds. Use 'gaussian'.")


def _is_bounded(space: Any) -> bool:
    if not isinstance(space, Box):
        return True
    return max(np.abs(space.low).max(), np.abs(space.high).max()) <= actions.UNBOUNDED


def _unused_fields(
    config: ModelConfig, env: Env, spec: Architecture, network: Network
) -> dict[str, str]:
    own, unused = spec.own, dict[str, str]()
    of_head = ("init_std", "action_distribution", "state_dependent_std")
    if not env.team:
        unused |= dict.fromkeys(("agent_id", "central_critic"), "agents that act at once")
    if not env.in_turns:
        unused["opponent_pool"] = "a game of several players in turns"
    if config.action_distribution == "beta":
        unused["init_std"] = "action_distribution='gaussian'"
    if not config.hidden_sizes and not config.critic_hidden_sizes:
        unused["layer_norm"] = "a layer in hidden_sizes"
    if network.has_own_distribution:
        unused["squash_actions"] = "a policy of (mean, log_std), not a distribution object"
    if "policy_head" in own:
        unused |= dict.fromkeys(of_head, "the built-in policy head")
    if "encoder" in own:
        unused["encoder"] = "the built-in encoder"
    if "encoder" in own or not any(any(x.image_axes) for x in spec.encoded.values()):
        unused["image_features"] = "an image that goes through the built-in convolutions"
    if not has_box(env.action_space):
        unused |= dict.fromkeys((*of_head, "squash_actions", "clip_actions"), "Box actions")
    lengths = maxima(env.observation_space)
    if not lengths or "encoder" in own or config.encoder == "mlp":
        unused["ordered_items"] = "a Sequence in the observation, and the built-in encoder for sets"
    of_agents = env.team and maxima((env.team.observation_spaces, env.team.world_space))
    if not (lengths or of_agents) or not (env.is_detached or config.max_items == lengths):
        unused["max_items"] = "a Sequence in the observation of an environment that Python steps"
    if config.normalize_obs is False:
        unused["obs_clip"] = "normalize_obs=True"
    elif not can_normalize(env.observation_space, config):
        but = ", besides an image" if config.normalize_obs == ANCHORED else ""
        unused["normalize_obs"] = f"an observation with a Box in it{but}"
    if "network" in own:
        names = [*of_head, "hidden_sizes", "critic_hidden_sizes", "layer_norm", "compute_dtype"]
        if config.memory != "stack" or config.memory_layers == 1:
            names += ["activation"]
        if own["network"].initial_carry is not None:
            names += ["encoder", "image_features", "ordered_items", "shared_torso"]
            names += ["memory_size", "memory_layers", "memory_feedback"]
        elif config.memory == "none" and "encoder" not in own:
            names += ["encoder", "image_features", "ordered_items", "shared_torso"]
        unused |= dict.fromkeys(names, "the built-in network")
    return unused
