"""A `Graph` as a Python module that needs only NumPy. Its vectors are `[batch, size]`."""

import base64
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.exporting.c_files import MARK
from jppo.exporting.graph import NORM_EPS, Graph, Vector

_START = f'''"""{MARK} `act` gives the likeliest action, and needs only NumPy."""

import base64

import numpy as np


def _table(shape, text):
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(shape)


def _rows(x, shape):
    """The batch's shape, and a row for each of its members."""
    x = np.asarray(x, np.float32)
    batch = x.shape[: max(x.ndim - len(shape), 0)]
    if x.shape != batch + shape:
        raise ValueError(f"Expected the shape {{shape}}, or a batch of that; got {{x.shape}}.")
    return batch, x.reshape(-1, int(np.prod(shape)))


def _convolve(x, kernel, bias, stride, shape):
    x = np.lib.stride_tricks.sliding_window_view(x.reshape(-1, *shape), kernel.shape[:2], (1, 2))
    x = np.tensordot(x[:, ::stride, ::stride], kernel, ((4, 5, 3), (0, 1, 2))) + bias
    return x.reshape(len(x), -1)


def _standardize(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + {NORM_EPS})
'''
_PLAIN = '"""The action for one observation as the environment gives it, or for a batch of them."""'
_WITH_MEMORY = '''"""The action and the next carry, for one observation or for a batch of them.

The carry None starts an episode, and so does a row of zeros in it.{}
"""'''


def write(graph: Graph) -> str:
    tables, names = list[str](), dict[Vector, str]()

    def table(values: np.ndarray) -> str:
        text = base64.encodebytes(values.astype("<f4").tobytes()).decode()
        tables.append(f'_T{len(tables)} = _table({values.shape}, """\n{text}""")')
        return f"_T{len(tables) - 1}"

    lines = [*_opening(graph)]
    for x in graph.steps():
        names[x] = expression = _expression(x, [names[arg] for arg in x.args], table)
        if x.args:
            names[x] = f"x{len(lines)}"
            lines.append(f"{names[x]} = {expression}")
    result = _structured(graph.action_space, names[graph.action], [0])
    if graph.next_carry:
        result += f", {names[graph.next_carry]}.reshape(*batch, CARRY_SIZE)"
    arguments = ["obs", "carry=None", "reward=0.0"][: len(graph.outputs) + graph.takes_reward]
    body = textwrap.indent("\n".join([*lines, f"return {result}"]), "    ")
    constants = "\n".join([f"CARRY_SIZE = {graph.carry_size}", *tables])
    return f"{_START}\n\ndef act({', '.join(arguments)}):\n{body}\n\n\n{constants}\n"


def load(source: str) -> Callable[..., Any]:
    """The `act` of what `write` gave."""
    module: dict[str, Any] = {}
    exec(source, module)
    return module["act"]


def _opening(graph: Graph) -> Iterator[str]:
    reward = " `reward` is the last step's." * graph.takes_reward
    yield _WITH_MEMORY.format(reward) if graph.carry_size else _PLAIN
    yield "batches, rows = zip("
    for path, leaf in jax.tree.leaves_with_path(graph.observation_space):
        keys = (_key(key.key) if hasattr(key, "key") else key.idx for key in path)
        yield f"    _rows(obs{''.join(f'[{key}]' for key in keys)}, {leaf.shape}),"
    yield ")"
    yield "batch = batches[0]"
    if graph.takes_reward:
        yield "rows += (_rows(np.broadcast_to(reward, batch), ())[1],)"
    yield "obs = np.concatenate(rows, 1)"
    if graph.carry_size:
        yield "carry = np.zeros((*batch, CARRY_SIZE)) if carry is None else carry"
        yield "carry = _rows(carry, (CARRY_SIZE,))[1]"


def _key(key: Any) -> str:
    """As a literal, whatever the `repr` of its class is."""
    return ascii(str.__str__(key) if isinstance(key, str) else int(key))


def _expression(x: Vector, args: list[str], table: Callable[[np.ndarray], str]) -> str:
    listed = ", ".join(args)
    match x.op:
        case "given":
            return x.data
        case "constant":
            return table(x.data) if x.size > 1 else f'np.float32("{x.data[0]!s}")'
        case "part":
            return f"{listed}[:, {x.data}:{x.data + x.size}]"
        case "join":
            return f"np.concatenate([{listed}], 1)"
        case "transpose":
            shape, order = (-1, *x.data[0]), (0, *(axis + 1 for axis in x.data[1]))
            return f"{listed}.reshape{shape}.transpose{order}.reshape(-1, {x.size})"
        case "dense":
            return f"{listed} @ {table(x.data[0])} + {table(x.data[1])}"
        case "convolve":
            kernel, bias, stride, shape, _ = x.data
            return f"_convolve({listed}, {table(kernel)}, {table(bias)}, {stride}, {shape})"
        case "standardize":
            return f"_standardize({listed})"
        case "argmax":
            return f"{listed}.argmax(1)[:, None].astype(np.float32)"
        case "if_greater":
            return "np.where({} > {}, {}, {})".format(*args)
    return f"np.{x.op}({listed})"


def _structured(space: PyTree, flat: str, used: list[int]) -> str:
    """An expression for the action in the form of `space`. `used` counts the elements so far."""
    if isinstance(space, dict):
        entries = (f"{_key(k)}: {_structured(space[k], flat, used)}" for k in sorted(space))
        return f"{{{', '.join(entries)}}}"
    if isinstance(space, tuple):
        return f"({''.join(f'{_structured(part, flat, used)}, ' for part in space)})"
    start, used[0] = used[0], used[0] + spaces.size(space)
    dtype = spaces.as_action(space, np.zeros(())).dtype.name
    return f'{flat}[:, {start}:{used[0]}].astype("{dtype}").reshape(batch + {space.shape})[()]'
