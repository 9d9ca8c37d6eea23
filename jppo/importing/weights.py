"""The layers of a saved model, as the built-in network's fields and parameters."""

import math
import re
from typing import Any

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.spaces import Box, Leaf
from jppo.importing.archive import Archive
from jppo.math.trees import shapes_of
from jppo.policy.model import Model

_ROLES = {"actor": ("pi_", "policy_net"), "critic": ("vf_", "value_net")}


def network_fields(archive: Archive) -> dict[str, Any]:
    """A CNN that the two share is copied for each, unless they have no layers of their own."""
    actor, critic = (
        tuple(len(archive.weights[f"{x}.bias"]) for x in _mlp(archive, role)) for role in _ROLES
    )
    widths = [len(x) for name, x in archive.weights.items() if name.endswith("linear.0.bias")]
    is_shared = archive.argument("share_features_extractor", True) and not (actor or critic)
    return {
        "hidden_sizes": actor,
        "critic_hidden_sizes": None if critic == actor else critic,
        "encoder": "auto" if widths else "mlp",
        "image_features": max(widths, default=None),
        "shared_torso": bool(is_shared and widths),
        "hide_privileged": False,
        "read_masks": archive.is_maskable,
    }


def parameters(archive: Archive, model: Model) -> PyTree:
    """Those of `model`, which has the `network_fields`."""
    _check_bounds(archive, model)
    reader, is_noisy = _Reader(archive, model), bool(archive.data.get("use_sde"))
    params: dict[str, Any] = {}
    for role, name, layer in (("actor", "policy", "action_net"), ("critic", "value", "value_net")):
        torso, head = reader.torso(role, layer)
        params |= {"torso" if model.config.shared_torso else role: torso} if torso else {}
        params[name] = head | {"kernel": head["kernel"].T}
        if is_noisy and role == "actor":
            params[name] = {"mean": head, "log_std": reader.take("log_std")}
    if "log_std" in archive.weights and not is_noisy:
        params["log_std"] = reader.take("log_std")
    if left := [name for name in archive.weights if name not in reader.taken]:
        raise archive.refusal(f"jppo has no equal of its layer {left[0]}.")
    like = jax.eval_shape(model.network.init, jax.random.key(0), 1.0)
    if shapes_of(params) != shapes_of(like):
        raise reader.misfit()
    return jax.tree.map(lambda x, y: np.asarray(x, y.dtype), params, like)


def _mlp(archive: Archive, role: str) -> list[str]:
    pattern = rf"mlp_extractor\.(shared_net|{_ROLES[role][1]})\.(\d+)\.weight"
    found = filter(None, (re.fullmatch(pattern, name) for name in archive.weights))
    ordered = sorted(found, key=lambda x: (x[1] != "shared_net", int(x[2])))
    return [x[0].removesuffix(".weight") for x in ordered]


def _check_bounds(archive: Archive, model: Model) -> None:
    """A wrapper that rescaled the actions leaves no other trace. A long array's text has gaps."""
    space, stored = model.env.action_space, archive.data["action_space"]
    for side in ("low", "high") if isinstance(space, Box) else ():
        theirs = str(stored.get(side, "...")).replace("[", " ").replace("]", " ").split()
        ours = np.broadcast_to(getattr(space, side), space.shape).ravel()
        is_whole = "..." not in theirs and len(theirs) == len(ours)
        if is_whole and not np.allclose(np.array(theirs, float), ours, 1e-3, 1e-6):
            raise archive.refusal(
                f"the {side} bound of its actions is {stored[side]}, but {model.env.name} has "
                f"{ours}. Give the environment with the wrappers that it was trained in."
            )


class _Reader:
    """Each of its methods gives parameters in jppo's layout, and notes what it has `taken`."""

    def __init__(self, archive: Archive, model: Model) -> None:
        self._archive, self._model, self.taken = archive, model, set[str]()
        seen, stored = model.architecture.encoded["actor"], archive.data["observation_space"]
        leaves = jax.tree.leaves_with_path(seen.space)
        self._leaves, self._sides = [leaf for _, leaf in leaves], seen.image_axes
        if "spaces" not in stored:
            self._prefixes, self._order = [""], [0]
            fits = len(leaves) == 1 and _fits(stored, self._leaves[0])
        else:
            keys = [getattr(path[0], "key", None) if len(path) == 1 else None for path, _ in leaves]
            places = [re.search(rf"{re.escape(repr(key))}[:,] ", stored["spaces"]) for key in keys]
            self._prefixes = [f"extractors.{key}." for key in keys]
            self._order = np.argsort([x.start() if x else 0 for x in places]).tolist()
            fits = all(places)
        if not fits:
            raise self.misfit()

    def misfit(self) -> Exception:
        env, data = self._model.env, self._archive.data
        theirs = (
            x.get("spaces") or x.get("n") or x.get("nvec") or x.get("_shape")
            for x in (data["observation_space"], data["action_space"])
        )
        return self._archive.refusal(
            "its observations are {} and its actions {}, ".format(*theirs)
            + f"but {env.name} has {spaces.outline(env.observation_space)} and "
            f"{spaces.outline(env.action_space)}. Give the environment with the wrappers that it "
            "was trained in, such as one that stacks frames."
        )

    def take(self, name: str) -> np.ndarray:
        if name not in self._archive.weights:
            raise self.misfit()
        self.taken.add(name)
        if "features_extractor" in name:  # which is also listed under the actor's own name
            self.taken.add(name.removeprefix("pi_"))
        return self._archive.weights[name]

    def dense(self, name: str, rows: tuple[np.ndarray, np.ndarray] | None = None) -> PyTree:
        """`rows` are, for each of jppo's inputs, the index of theirs and a factor on it."""
        kernel = self.take(f"{name}.weight").T
        if rows is not None and len(rows[0]) != len(kernel):
            raise self.misfit()
        kernel = kernel if rows is None else kernel[rows[0]] * rows[1][:, None]
        return {"kernel": kernel, "bias": self.take(f"{name}.bias")}

    def torso(self, role: str, head: str) -> tuple[PyTree, PyTree]:
        own = f"{_ROLES[role][0]}features_extractor."
        has_own = any(name.startswith(own) for name in self._archive.weights)
        extractor, encoder, parts = own if has_own else "features_extractor.", {}, []
        for i, (leaf, sides) in enumerate(zip(self._leaves, self._sides, strict=True)):
            if sides is None:
                parts.append(self._flattened(leaf))
                continue
            if not _is_image(leaf) or sides != ((1, 2) if _is_channels_first(leaf) else (0, 1)):
                raise self._archive.refusal(
                    f"jppo and Stable-Baselines3 differ on how to read {spaces.outline(leaf)}."
                )
            cnn = encoder[f"cnn_{i}"] = self._cnn(extractor + self._prefixes[i], leaf, sides)
            parts.append((np.arange(width := len(cnn["dense"]["bias"])), np.ones(width)))
        ends = np.cumsum([len(parts[i][0]) for i in self._order])[np.argsort(self._order)]
        moved = [(x + end - len(x), factor) for (x, factor), end in zip(parts, ends, strict=True)]
        first, *others = *_mlp(self._archive, role), head
        rows: Any = [*map(np.concatenate, zip(*moved, strict=True))]
        *layers, last = self.dense(first, rows), *map(self.dense, others)
        torso = {"encoder": encoder, "mlp": {f"dense_{i}": x for i, x in enumerate(layers)}}
        return {name: part for name, part in torso.items() if part}, last

    def _flattened(self, leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
        """They put an image's channels first, and scale only such bytes, where jppo scales all."""
        size, factor = spaces.one_hot_size(leaf), 1.0
        rows = np.arange(size)
        if _is_image(leaf) and not _is_channels_first(leaf):
            rows = rows.reshape(np.roll(leaf.shape, 1)).transpose(1, 2, 0).ravel()
        elif isinstance(leaf, Box) and leaf.dtype == np.uint8 and not _is_image(leaf):
            factor = 1 if self._model.config.normalize_obs else spaces.byte_scale(leaf)
        return rows, np.full(size, factor)

    def _cnn(self, prefix: str, leaf: Leaf, sides: tuple[int, int]) -> PyTree:
        params, shape = {}, [leaf.shape[i] for i in sides]
        for i, stride in enumerate((4, 2, 1)):
            kernel, bias = (self.take(f"{prefix}cnn.{2 * i}.{x}") for x in ("weight", "bias"))
            params[f"conv_{i}"] = {"kernel": kernel.transpose(2, 3, 1, 0), "bias": bias}
            shape = [(n - kernel.shape[2]) // stride + 1 for n in shape]
        rows = (
            np.arange(len(bias) * math.prod(shape)).reshape(-1, *shape).transpose(1, 2, 0).ravel()
        )
        return params | {"dense": self.dense(f"{prefix}linear.0", (rows, np.ones(len(rows))))}


def _is_image(leaf: Leaf) -> bool:
    """By Stable-Baselines3's rule."""
    is_bytes = isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3
    return is_bytes and bool(np.all(leaf.low == 0) and np.all(leaf.high == 255))  # type: ignore[union-attr]


def _is_channels_first(leaf: Leaf) -> bool:
    return int(np.argmin(leaf.shape)) == 0


def _fits(stored: dict[str, Any], leaf: Leaf) -> bool:
    """Whether `leaf` is the space that was stored, which for an image has the channels first."""
    is_moved = _is_image(leaf) and not _is_channels_first(leaf)
    shape = np.roll(leaf.shape, 1).tolist() if is_moved else list(leaf.shape)
    is_bytes = spaces.dtype(leaf) == np.uint8
    has_shape = re.findall(r"\d+", str(stored["_shape"])) == [*map(str, shape)]
    return has_shape and (not isinstance(leaf, Box) or is_bytes == (stored["dtype"] == "uint8"))
