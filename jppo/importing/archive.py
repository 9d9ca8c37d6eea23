"""What a model's `.zip` says, read without running anything in it.

Its file `data` is JSON. A value that JSON can't hold is a pickle there, beside its attributes as
text, and only that text is read.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.optional import require

_PICKLE = ":serialized:"
_POLICIES = ("stable_baselines3.common.policies", "sb3_contrib.common.maskable.policies")
_EXTRACTORS = r"<class 'stable_baselines3.common.torch_layers.(NatureCNN|Flatten\w+|Combined\w+)'>"
# The arguments of a policy that its weights show, or that bear only on how it was trained.
_HARMLESS = (
    *("net_arch", "ortho_init", "log_std_init", "share_features_extractor", "activation_fn"),
    *("optimizer_class", "optimizer_kwargs", "full_std", "use_expln", "squash_output"),
)
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "swish"}
_NUMBERS = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "ent_coef", "vf_coef"),
    *("max_grad_norm", "normalize_advantage", "target_kl", "use_sde", "sde_sample_freq"),
)


@dataclass(frozen=True)
class Archive:
    path: Path
    data: dict[str, Any]
    weights: dict[str, np.ndarray]

    def refusal(self, why: str) -> InputError:
        return InputError(f"The model in {self.path} can't be loaded: {why}")

    def argument(self, name: str, default: Any = None) -> Any:
        """One of the policy's. It is text, unless that is a literal."""
        value = self.data["policy_kwargs"].get(name, default)
        try:
            return ast.literal_eval(value) if isinstance(value, str) else value
        except (ValueError, SyntaxError):
            return value

    @property
    def is_maskable(self) -> bool:
        return self.data["policy_class"]["__module__"] == _POLICIES[1]

    @property
    def had_vec_normalize(self) -> bool:
        return self.data.get("_last_original_obs") is not None

    def activation(self, given: str | None) -> str:
        text = self.argument("activation_fn", "<class 'torch.nn.modules.activation.Tanh'>")
        if not (found := re.fullmatch(r"<class 'torch\.nn\.modules\.activation\.(\w+)'>", text)):
            if given is None:
                raise self.refusal(
                    f"its activation is {text:.100}, which only its code could tell. If that "
                    "is one of jppo's, name it as activation=, or with --activation."
                )
            return given
        if (name := _ACTIVATIONS.get(found[1])) is None:
            raise self.refusal(f"jppo has no activation that equals torch's {found[1]}.")
        if given not in (None, name):
            raise self.refusal(f"its activation is {name}, and not {given}. Leave activation out.")
        return name

    def settings(self) -> dict[str, Any]:
        """As `Config.from_sb3` takes them. A schedule is code, so it is left at its default."""
        data = self.data
        settings = {name: data[name] for name in _NUMBERS if _is_plain(data.get(name))}
        for name in ("learning_rate", "clip_range", "clip_range_vf"):
            if _is_plain(value := data.get(name)):
                settings[name] = value
            elif constant := re.search(r"ConstantSchedule\(val=([\d.e-]+)\)", str(value)):
                settings[name] = float(constant[1])
        rollout = settings["n_envs"] * settings["n_steps"]
        sizes = range(min(settings["batch_size"], rollout), 0, -1)
        settings["batch_size"] = next(size for size in sizes if rollout % size == 0)
        of_noise = {"full_std": True, "use_expln": False, "squash_output": False}
        settings["policy_kwargs"] = {name: self.argument(name, x) for name, x in of_noise.items()}
        return settings | {"n_timesteps": max(data["num_timesteps"], rollout)}


def read_archive(path: Path) -> Archive:
    torch = require("torch", "A model of Stable-Baselines3", "torch")
    try:
        with zipfile.ZipFile(path) as file:
            data, tensors = json.loads(file.read("data")), io.BytesIO(file.read("policy.pth"))
        loaded = torch.load(tensors, map_location="cpu", weights_only=True)
        archive = Archive(path, data, {name: x.float().numpy() for name, x in loaded.items()})
        _check(archive)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"The weights in {path} hold more than tensors, so they stay unread."
        ) from None
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is no model that Stable-Baselines3 has saved: {error}") from error
    return archive


def _check(archive: Archive) -> None:
    data = archive.data
    if "clip_range" not in data:
        raise archive.refusal("it is not one of PPO.")
    if (module := data["policy_class"]["__module__"]) not in _POLICIES:
        raise archive.refusal(f"its policy is a class of {module}, which only that code can run.")
    for name in data["policy_kwargs"].keys() - {":type:", _PICKLE, *_HARMLESS}:
        value = archive.argument(name)
        is_known = {
            "features_extractor_class": re.fullmatch(_EXTRACTORS, str(value)),
            "features_extractor_kwargs": "normalized_image" not in str(value),
            "normalize_images": value is True,
        }
        if not is_known.get(name):
            raise archive.refusal(f"jppo has no equal of its {name}={value!s:.100}.")


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float)
