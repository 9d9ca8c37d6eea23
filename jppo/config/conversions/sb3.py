"""An entry of Stable-Baselines3's zoo, or the arguments of its `PPO`."""

import ast
import math
from collections.abc import Mapping
from typing import Any

from jppo.config.conversions.settings import Settings, as_entries, opened
from jppo.config.parsers import boolean, choice, parse_argument, real, whole
from jppo.core.errors import InputError
from jppo.core.names import unknown

_POLICIES = tuple(f"{x}{y}policy" for x in ("mlp", "cnn", "multiinput") for y in ("", "lstm"))
_WRAPPER = "wrap the environment yourself, and give it as env="


def fields_of(source: Any, env: str | None, entry: str | None) -> dict[str, Any]:
    """`source` is a mapping or a file, with one entry, or with `entry` among several."""
    settings = Settings(_choose(opened(source), env, entry), "An entry of the zoo")
    take, policy = settings.take, settings.take("policy", "MlpPolicy", choice(_POLICIES))
    rate, is_annealed = _linear(settings, "learning_rate", 3e-4)
    clip, is_clip_annealed = _linear(settings, "clip_range", 0.2)
    fields = {
        "env": env,
        "env_kwargs": as_entries(_literal("env_kwargs", take("env_kwargs", {})), "env_kwargs"),
        **_sizes(settings, is_recurrent="lstm" in policy),
        "learning_rate": rate,
        "anneal_lr": is_annealed,
        "clip_eps": clip,
        "schedules": {"clip_eps": "linear"} if is_clip_annealed else {},
        "max_grad_norm": take("max_grad_norm", 0.5),
        "target_kl": take("target_kl"),
        "gamma": take("gamma", 0.99),
        "gae_lambda": take("gae_lambda", 0.95),
        "value_coef": 2 * take("vf_coef", 0.5, real(0)),  # its loss is the whole squared error
        "entropy_coef": take("ent_coef", 0.0),
        "scale_actions": False,
        "advantage_norm": "none",
    }
    if take("normalize_advantage", True, boolean):
        fields |= {"advantage_norm": "minibatch", "advantage_ddof": 1, "advantage_eps_mode": "std"}
    if (value_clip := _linear(settings, "clip_range_vf", None))[0] is not None:
        fields["value_clip"] = value_clip[0]
        fields["schedules"] |= {"value_clip": "linear"} if value_clip[1] else {}
        settings.lose("clip_range_vf", value_clip[0], "jppo takes the larger of the two losses")
    fields |= _normalization(settings, fields["gamma"]) | _network(settings, policy)
    if (frames := take("frame_stack", 1, whole())) > 1 and "memory" not in fields:
        fields |= {"memory": "stack", "memory_window": frames}
    elif frames > 1:
        settings.lose("frame_stack", frames, "jppo has one memory, the LSTM")
    if take("use_sde", False, boolean):
        settings.lose("use_sde", True, "jppo draws new noise at each step, so retune init_std")
    take("sde_sample_freq")
    for name in ("env_wrapper", "vec_env_wrapper"):
        settings.lose_unless(name, None, _WRAPPER)
    settings.report("Stable-Baselines3")
    return fields


def _choose(source: Any, env: str | None, entry: str | None) -> Any:
    entries = as_entries(source, "A Stable-Baselines3 config")
    if entry is None and not all(hasattr(x, "items") for x in entries.values()):
        return entries
    name = entry or (env or "").removeprefix("gymnasium/").removeprefix("envpool/")
    if name not in entries:
        advice = "Choose one with entry=, or with --entry."
        raise InputError(f"{unknown('entry of the zoo', name, entries)} {advice}")
    return entries[name]


def _sizes(settings: Settings, is_recurrent: bool) -> dict[str, int]:
    """Its `batch_size` is that of a minibatch, and need not divide the rollout."""
    if (total := settings.take("n_timesteps", None, whole())) is None:
        raise InputError("An entry of the zoo needs n_timesteps, and this one has none.")
    envs = settings.take("n_envs", 1, whole(1, 2**16))
    steps = settings.take("n_steps", 128 if is_recurrent else 2048, whole(1, 2**24))
    asked, rollout = settings.take("batch_size", 128 if is_recurrent else 64, whole()), envs * steps
    small = [n for n in range(1, math.isqrt(rollout) + 1) if rollout % n == 0]
    size = min([*small, *(rollout // n for n in small)], key=lambda n: abs(math.log(n / asked)))
    if size != min(asked, rollout):
        settings.lose("batch_size", asked, f"jppo uses {size}, which divides the rollout")
    return {
        "total_timesteps": math.ceil(total / rollout) * rollout,
        "num_envs": envs,
        "num_steps": steps,
        "num_minibatches": rollout // size,
        "num_epochs": settings.take("n_epochs", 10),
    }


def _linear(settings: Settings, name: str, default: float | None) -> tuple[Any, bool]:
    """The first value, and whether it falls to 0, which the zoo writes as `lin_0.001`."""
    value = settings.take(name, default)
    is_linear = isinstance(value, str) and value.startswith("lin_")
    if value is None and default is None:
        return None, False
    return parse_argument(name, real(0), value[4:] if is_linear else value), is_linear


def _normalization(settings: Settings, gamma: Any) -> dict[str, Any]:
    given = _literal("normalize", settings.take("normalize", False))
    is_on = isinstance(given, Mapping) or parse_argument("normalize", boolean, given)
    options = settings.group("normalize", given if isinstance(given, Mapping) else {})
    fields = {
        "normalize_obs": options.take("norm_obs", is_on, boolean),
        "normalize_reward": options.take("norm_reward", is_on, boolean),
    }
    limits = options.take("clip_obs", 10.0), options.take("clip_reward", 10.0)
    options.lose_unless("gamma", gamma, "jppo uses the run's gamma")
    fields |= {"obs_clip": limits[0]} if fields["normalize_obs"] else {}
    return fields | ({"reward_clip": limits[1]} if fields["normalize_reward"] else {})


def _network(settings: Settings, policy: str) -> dict[str, Any]:
    kwargs = _literal("policy_kwargs", settings.take("policy_kwargs"))
    network, is_cnn = settings.group("policy_kwargs", kwargs), policy.startswith("cnn")
    layers = network.take("net_arch", () if is_cnn else (64, 64))
    if isinstance(layers, list) and len(layers) == 1 and isinstance(layers[0], Mapping):
        layers = layers[0]  # as it was written before version 1.8
    fields: dict[str, Any] = {
        "hidden_sizes": layers,
        "activation": network.activation("activation_fn", "tanh"),
        "init_std": math.exp(network.take("log_std_init", 0, real(-30, 30))),
        "encoder": "mlp" if policy.startswith("mlp") else "auto",
    }
    if isinstance(layers, Mapping):
        sizes = network.group("policy_kwargs.net_arch", layers)
        fields["hidden_sizes"], critic = sizes.take("pi", ()), sizes.take("vf", ())
        fields |= {} if critic == fields["hidden_sizes"] else {"critic_hidden_sizes": critic}
    if is_cnn:  # its feature extractor is shared, and ends in one layer
        if layers:
            network.lose("net_arch", layers, "both heads are on the shared ReLU layer of 512")
        fields.pop("critic_hidden_sizes", None)
        shared = network.take("share_features_extractor", True, boolean)
        fields |= {"hidden_sizes": (512,), "activation": "relu", "shared_torso": shared}
    if "lstm" in policy:
        size, count = network.take("lstm_hidden_size", 256), network.take("n_lstm_layers", 1)
        fields |= {"memory": "lstm", "memory_size": size, "memory_layers": count}
        network.lose_unless("enable_critic_lstm", True, "the critic has an LSTM too")
    network.lose_unless("ortho_init", True, "jppo's weights start orthogonal")
    return fields


def _literal(name: str, value: Any) -> Any:
    """The zoo holds some values as Python. They are read, and never run."""
    if not isinstance(value, str):
        return value

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {str(keyword.arg): read(keyword.value) for keyword in node.keywords}
        if isinstance(node, ast.Dict) and all(isinstance(x, ast.Constant) for x in node.keys):
            return {read(k): read(x) for k, x in zip(node.keys, node.values, strict=True) if k}
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(read, node.elts))
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):  # such as nn.ReLU
            return ast.unparse(node)

    try:
        return read(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{name} is text, but no Python expression: {error}") from None
