"""The arguments of Brax's `ppo.train`, in which Playground publishes its configs too."""

import math
from typing import Any

from jppo.config.conversions.settings import Settings, opened
from jppo.config.parsers import boolean, choice, real, whole
from jppo.core.errors import InputError
from jppo.core.names import unknown
from jppo.core.optional import require

_EVALUATION = "give eval_every and eval_episodes to the run"
# The arguments without a counterpart in the config: their default, and what to do in jppo.
_OTHERS: dict[str, tuple[Any, str]] = {
    "num_evals": (1, _EVALUATION),
    "num_eval_envs": (128, _EVALUATION),
    "deterministic_eval": (True, "evaluations during a run are greedy"),
    "num_resets_per_eval": (0, "jppo draws a new first state for every episode"),
    "randomization_fn": (None, "give it as randomize="),
    "environment": (None, "give it as env="),
    "seed": (0, "give it to the run"),
    "max_devices_per_host": (None, "set num_devices"),
    "vision": (False, ""),
}


def fields_of(source: Any, env: str | None) -> dict[str, Any]:
    """`source` is a mapping or a file, or None for Playground's own config of the task `env`."""
    settings = Settings(_published(env) if source is None else opened(source), "A Brax config")
    take = settings.take
    timing = {name: take(name, None, whole()) for name in ("episode_length", "action_repeat")}
    is_normalized, scale = take("normalize_observations", False, boolean), take("reward_scaling", 1)
    fields = {
        "env": env,
        "env_kwargs": {name: x for name, x in timing.items() if x is not None},
        **_sizes(settings, timing["action_repeat"] or 1),
        "learning_rate": take("learning_rate", 1e-4),
        "anneal_lr": False,
        "adam_eps": 1e-8,
        "max_grad_norm": take("max_grad_norm"),
        "gamma": take("discounting", 0.9),
        "gae_lambda": take("gae_lambda", 0.95),
        "clip_eps": take("clipping_epsilon", 0.3),
        "value_clip": take("clipping_epsilon_value"),
        "value_coef": take("vf_loss_coefficient", 0.5),
        "entropy_coef": take("entropy_cost", 1e-4),
        "normalize_obs": is_normalized,
        **({"obs_clip": None} if is_normalized else {}),
        "normalize_reward": False,
        "reward_scale": None if scale == 1 else scale,
        "advantage_norm": "none",
        **_network(settings.group("network_factory", take("network_factory"))),
    }
    if take("normalize_advantage", True, boolean):
        fields |= {"advantage_norm": "minibatch", "advantage_eps_mode": "std"}
    schedule, desired_kl = take("learning_rate_schedule"), take("desired_kl", 0.01)
    if str(getattr(schedule, "value", schedule)).upper() == "ADAPTIVE_KL":
        fields["adaptive_kl"] = desired_kl
        settings.lose("learning_rate_schedule", schedule, "jppo adapts once for each update")
    elif str(getattr(schedule, "value", schedule)).upper() != "NONE":
        settings.lose("learning_rate_schedule", schedule, "set schedules")
    take("bootstrap_on_timeout")  # jppo always does
    for name, (default, instead) in _OTHERS.items():
        settings.lose_unless(name, default, instead)
    settings.report("Brax")
    return fields


def _sizes(settings: Settings, action_repeat: int) -> dict[str, int]:
    """Brax's `batch_size` counts the sequences of a minibatch, and its steps count each repeat."""
    if (steps := settings.take("num_timesteps", None, whole())) is None:
        raise InputError("A Brax config needs num_timesteps, and this one has none.")
    defaults = {"num_envs": 1, "unroll_length": 10, "batch_size": 32, "num_minibatches": 16}
    envs, unroll, batch, minibatches = (settings.take(k, x, whole()) for k, x in defaults.items())
    unrolls, spare = divmod(batch * minibatches, envs)
    if spare:
        raise InputError(
            f"As in Brax, batch_size x num_minibatches = {batch * minibatches:,} must be a "
            f"multiple of num_envs={envs:,}."
        )
    if unrolls > 1:
        instead = f"advantages are estimated over all {unrolls * unroll} steps of a rollout"
        settings.lose("unroll_length", unroll, instead)
    rollout = envs * unrolls * unroll
    return {
        "total_timesteps": math.ceil(steps / (rollout * action_repeat)) * rollout,
        "num_envs": envs,
        "num_steps": unrolls * unroll,
        "num_minibatches": minibatches,
        "num_epochs": settings.take("num_updates_per_batch", 2),
    }


def _network(network: Settings) -> dict[str, Any]:
    take = network.take
    fields = {
        "hidden_sizes": take("policy_hidden_layer_sizes", (32,) * 4),
        "critic_hidden_sizes": take("value_hidden_layer_sizes", (256,) * 5),
        "activation": network.activation("activation", "swish"),
    }
    keys = take("policy_obs_key", "state"), take("value_obs_key", "state")
    if keys != ("state", "state"):  # which also stand for a plain vector
        fields["actor_obs"] = keys[:1]
        network.lose("value_obs_key", keys[1], "the critic sees the other entries too")
    std, is_dependent = take("init_noise_std", 1.0, real(0)), take("state_dependent_std", False)
    std_type = take("noise_std_type", "scalar")
    if take("distribution_type", "tanh_normal", choice(("tanh_normal", "normal"))) == "tanh_normal":
        first_std = math.log(2) + 0.001  # softplus(0), and the least std
        return fields | {"squash_actions": True, "state_dependent_std": True, "init_std": first_std}
    if std_type != "log":
        network.lose("noise_std_type", std_type, "jppo learns the logarithm of the std")
    return fields | {"state_dependent_std": is_dependent, "init_std": std}


def _published(env: str | None) -> Any:
    suite, _, task = (env or "").partition("/")
    if suite != "playground":
        raise InputError(
            f"Only a playground/ task comes with a Brax config, and {env or 'this'} is none. Give "
            "the arguments of Brax's ppo.train, as a file or in Python as a dict."
        )
    package = require("mujoco_playground", "The suite playground", "playground")
    for group in ("dm_control_suite", "locomotion", "manipulation"):
        if task in getattr(package, group).ALL_ENVS:
            params = require(f"mujoco_playground.config.{group}_params", task, "playground")
            try:
                return params.brax_ppo_config(task)
            except ValueError as error:
                raise InputError(f"Playground has no PPO config for {task}: {error}") from error
    raise unknown("environment", env, [f"playground/{x}" for x in package.registry.ALL_ENVS])
