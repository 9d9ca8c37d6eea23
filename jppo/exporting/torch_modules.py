"""A `Graph` as a torch module, and as a file of `torch.export`. Vectors are `[batch, size]`."""

import io
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.exporting.graph import NORM_EPS, Graph, Vector

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "subtract": operator.sub},
    **{"multiply": operator.mul, "divide": operator.truediv},
    **{"minimum": torch.clamp_max, "maximum": torch.clamp_min},
    "if_greater": lambda a, b, x, y: torch.where(a > b, x, y),
}


class _Steps(nn.Module):
    """It is only traced, which leaves a module that has nothing of jppo in it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self._names = graph, dict[Vector, str]()
        with torch.random.fork_rng(devices=[]):  # a new layer draws its weights
            for x in graph.steps():
                name = self._names[x] = f"{x.op}_{len(self._names)}"
                if x.op == "constant" and x.size > 1:
                    self.register_buffer(name, torch.tensor(x.data))
                elif x.op in ("dense", "convolve"):
                    self.add_module(name, _layer(x))

    def run(self, obs: PyTree, carry: Any = None, reward: Any = None) -> Any:
        graph, rows = self._graph, []
        for path, leaf in jax.tree.leaves_with_path(graph.observation_space):
            x = obs
            for key in path:
                x = x[key.key if hasattr(key, "key") else key.idx]
            batch = x.shape[: x.dim() - len(leaf.shape)]
            torch._assert(x.shape == batch + leaf.shape, f"obs needs the shape {leaf.shape}")
            rows.append(x.reshape(-1, spaces.size(leaf)).float())
        rows += [] if reward is None else [reward.reshape(-1, 1).float()]
        given = {"obs": torch.cat(rows, 1) if rows[1:] else rows[0]}
        given |= {} if carry is None else {"carry": carry.reshape(-1, graph.carry_size).float()}
        found: dict[Vector, Any] = {}
        for x in graph.steps():
            args = [found[arg] for arg in x.args]
            found[x] = given[x.data] if x.op == "given" else self._computed(x, args)

        leaves, tree = jax.tree.flatten(graph.action_space)
        parts = found[graph.action].split([*map(spaces.size, leaves)], 1)
        action = jax.tree.unflatten(
            tree,
            (
                parts[i].reshape(batch + leaf.shape).to(_dtype(leaf))
                for i, leaf in enumerate(leaves)
            ),
        )
        if graph.next_carry is None:
            return action
        return action, found[graph.next_carry].reshape(carry.shape)

    def _computed(self, x: Vector, args: list[Any]) -> Any:
        match x.op:
            case "constant":
                return getattr(self, self._names[x]) if x.size > 1 else float(x.data[0])
            case "part":
                return args[0][:, x.data : x.data + x.size]
            case "join":
                return torch.cat(args, 1)
            case "transpose":
                shape, order = x.data
                return args[0].unflatten(1, shape).permute(0, *(i + 1 for i in order)).flatten(1)
            case "dense":
                return getattr(self, self._names[x])(args[0])
            case "convolve":
                image = args[0].unflatten(1, x.data[3]).permute(0, 3, 1, 2)
                return getattr(self, self._names[x])(image).permute(0, 2, 3, 1).flatten(1)
            case "standardize":
                return nn.functional.layer_norm(args[0], (x.size,), eps=NORM_EPS)
            case "argmax":
                return args[0].argmax(1, keepdim=True).float()
        return (_ELEMENTWISE.get(x.op) or getattr(torch, x.op))(*args)


def _layer(x: Vector) -> nn.Module:
    kernel, bias, *more = x.data
    layer: nn.Module = nn.Linear(*kernel.shape[-2:])
    if more:
        layer = nn.Conv2d(kernel.shape[2], len(bias), len(kernel), stride=more[0])
    weight = kernel.transpose(3, 2, 0, 1) if more else kernel.T
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer.float()


def _dtype(leaf: spaces.Leaf) -> torch.dtype:
    return (
        getattr(torch, np.dtype(leaf.dtype).name) if isinstance(leaf, spaces.Box) else torch.int64
    )


def as_module(graph: Graph) -> nn.Module:
    forward = [
        lambda self, obs: self.run(obs),
        lambda self, obs, carry: self.run(obs, carry),
        lambda self, obs, carry, reward: self.run(obs, carry, reward),
    ][bool(graph.carry_size) + graph.takes_reward]
    steps = type("Policy", (_Steps,), {"forward": forward})(graph)
    module = torch.fx.symbolic_trace(steps)
    module.carry_size = graph.carry_size
    return module.requires_grad_(False).eval()


def as_file(module: nn.Module, example: list[PyTree]) -> tuple[bytes, nn.Module]:
    """For a batch of any size, and what loading it gives. `example` is the arguments of one row."""
    arguments = jax.tree.map(lambda x: torch.tensor(np.stack([x, x])), tuple(example))
    batch = torch.export.Dim("batch")
    shapes = jax.tree.map(lambda _: {0: batch}, arguments)
    torch.export.save(
        torch.export.export(module, arguments, dynamic_shapes=shapes), file := io.BytesIO()
    )
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def on_arrays(module: nn.Module) -> Callable[..., PyTree]:
    return lambda *args: jax.tree.map(np.asarray, module(*jax.tree.map(torch.tensor, args)))
