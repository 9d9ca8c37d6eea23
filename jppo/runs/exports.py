"""The entry points that take a policy out of jppo."""

from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.config.plain import PathLike
from jppo.exporting.c_files import MARK
from jppo.exporting.formats import FORMATS, as_torch_module, serialize
from jppo.policy.policy import Policy
from jppo.runs.policies import as_policy
from jppo.runs.storage import files


def export(policy: Any, path: PathLike) -> str:
    """Write the greedy policy, with its normalizer and its memory, and return its signature.

    | Ending | Format | To run it |
    |---|---|---|
    | `.onnx` | ONNX, with the extra `onnx` | ONNX Runtime. Each part of a dict is `obs.KEY` |
    | `.c` | C99, and a header | `NAME_act(obs, carry, action)`, as the header explains |
    | `.py` | Python with NumPy alone | its function `act` |
    | `.pt2` | torch, with the extra `torch` | `torch.export.load(path).module()` |
    | any other | StableHLO | `jax.export.deserialize(bytearray(data)).call` |

    Except in C, the file maps `obs` to `action`, for a batch of any size. With memory it maps
    `(obs, carry)` to `(action, carry)`, where a row of zeros in `carry` starts an episode. With
    `memory_feedback` it also takes the last `reward`. With `actor_obs` or `central_critic`, its
    `obs` holds only what the actor sees. All but StableHLO compute in float32.

    C, NumPy and torch have the built-in network, except a transformer and a Sequence in the
    observation. They refuse a network, an encoder, a cell or a policy head of your own.

    Before the file is written, it is run against the policy on made-up observations. For C, the
    same operations are run in NumPy. If the actions differ by more than rounding explains, an error
    is raised and any older file stays. Source code that jppo did not write is never replaced.

    Args:
        policy: A `Policy`, a run's folder, or the result of `run` or of `make_train`'s function.
        path: The file to write.
    """
    path = local_path(path, "path")
    if path.suffix.lower() in (".h", ".pt", ".pth"):
        right = path.with_suffix(".c" if path.suffix.lower() == ".h" else ".pt2")
        raise InputError(f"jppo has no format that ends in {path.suffix}. Export to {right}.")
    kind = FORMATS.get(path.suffix.lower(), "StableHLO")
    paths = [path, path.with_suffix(".h")] if kind == "C" else [path]
    for own in filter(_is_foreign, paths if kind in ("C", "NumPy") else ()):
        raise InputError(f"{own} is no export of jppo, and would be lost. Choose another name.")
    contents, signature = serialize(_one_policy(policy), kind, path.stem)
    for own, data in zip(paths, contents, strict=True):
        files.write_bytes(own, data)
    return signature


def to_torch(policy: Any) -> Any:
    """The greedy policy as a `torch.nn.Module` that has nothing of jppo or JAX in it.

    It takes and gives tensors, as `export` describes, for one observation or for a batch. Its
    `carry_size` is the length of a carry's row. Its weights are frozen, until you call
    `requires_grad_()`. It needs the extra `torch`.

    Args:
        policy: A `Policy`, a run's folder, or the result of `run` or of `make_train`'s function.
    """
    return as_torch_module(_one_policy(policy))


def _one_policy(source: Any) -> Policy:
    names = list((policy := as_policy(source)).model.policies)
    if len(names) > 1:
        raise InputError(
            f"Each of {', '.join(names)} has a policy of its own, and a file holds one. Export "
            f"policy[{names[0]!r}], or on the command line add --policy NAME."
        )
    return policy[names[0]] if names else policy


def _is_foreign(path: Path) -> bool:
    text = path.read_bytes()[:200] if path.is_file() else b""
    return bool(text) and MARK.encode() not in text
