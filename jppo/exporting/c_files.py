"""A `Graph` as C99 and a header. Its vectors share one array on the stack."""

import collections
import math
import re
import textwrap
from urllib.parse import quote

import jax
import numpy as np

from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.team import AGENT_ID
from jppo.exporting.graph import ELEMENTWISE, NORM_EPS, Graph, Vector

MARK = "A policy, exported by jppo."
_EXPRESSIONS = {
    **{"add": "({} + {})", "subtract": "({} - {})", "multiply": "({} * {})", "divide": "({} / {})"},
    **{"minimum": "smaller({}, {})", "maximum": "larger({}, {})", "abs": "fabsf({})"},
    "if_greater": "({} > {} ? {} : {})",
}
# Unlike fminf and fmaxf, these pass a NaN on.
_HELPERS = {
    "minimum": "static float smaller(float x, float limit) { return x > limit ? limit : x; }",
    "maximum": "static float larger(float x, float limit) { return x < limit ? limit : x; }",
}


def identifier(stem: str) -> str:
    """A file's name as one of C's."""
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return name if name[:1].isalpha() else f"policy_{name}"


def signature(name: str) -> str:
    return f"void {name}_act(const float *obs, float *carry, float *action)"


def write(graph: Graph, name: str) -> tuple[str, str]:
    """The source and the header. `name` is an `identifier`."""
    function, ops = _Function(graph), {x.op for x in graph.steps()}
    body = [
        f"float work[{max(function.work_size, 1)}];",
        "(void)work;",
        "(void)carry;",
        *function.lines,
    ]
    source = [
        f"/* {MARK} Its header explains the arguments. */",
        "#include <math.h>",
        f"{signature(name)};",
        *function.tables,
        *(helper for op, helper in _HELPERS.items() if op in ops),
        "\n".join([signature(name), "{", textwrap.indent("\n".join(body), "    "), "}"]),
    ]
    return "\n\n".join(source) + "\n", _header(graph, name, 4 * function.work_size)


def _header(graph: Graph, name: str, stack: int) -> str:
    obs_size = sum(map(spaces.size, jax.tree.leaves(graph.observation_space)))
    obs = _layout("obs", graph.observation_space)
    if graph.takes_reward:
        obs.append(
            f"obs[{obs_size}]: the last step's reward, which an episode's first step ignores"
        )
    if isinstance(graph.observation_space, dict) and AGENT_ID in graph.observation_space:
        obs.append("An agent's observation that is shorter than another's ends in zeros.")
    carry = "carry is unused, since the policy has no memory. Pass NULL."
    if graph.carry_size:
        carry = "carry is the memory. Fill it with zeros when an episode starts, and then keep it."
    comment = [
        f"{MARK} {name}_act gives the likeliest action for one observation.",
        "",
        "obs is as the environment gives it, and must hold no NaN. The function normalizes it.",
        "Arrays lie in row-major order, and whole numbers are floats too.",
        "",
        *(f"  {line}" for line in obs + _layout("action", graph.action_space)),
        "",
        carry,
        f"A call takes about {stack:,} bytes of stack, and changes only carry and action.",
    ]
    sizes = {"OBS": obs_size + graph.takes_reward, "CARRY": graph.carry_size}
    sizes["ACTION"] = graph.action.size
    lines = [
        "/* " + "\n * ".join(comment).replace(" \n", "\n") + "\n */",
        f"#ifndef {name.upper()}_POLICY_H\n#define {name.upper()}_POLICY_H",
        "\n".join(f"#define {name.upper()}_{k}_SIZE {size}" for k, size in sizes.items()),
        f'#ifdef __cplusplus\nextern "C"\n#endif\n{signature(name)};',
        "#endif",
    ]
    return "\n\n".join(lines) + "\n"


def _layout(array: str, space: PyTree) -> list[str]:
    lines, start = [], 0
    for path, leaf in jax.tree.leaves_with_path(space):
        end = start + spaces.size(leaf)
        places = f"{array}[{start}]" + (f" to {array}[{end - 1}]" if end > start + 1 else "")
        name = quote(jax.tree_util.keystr(path, simple=True, separator="."), safe=" ")
        lines.append(f"{places}: {name and f'{name}, '}{spaces.outline(leaf)}")
        start = end
    return lines


class _Function:
    """The statements of a graph. Elementwise operations in a row become one loop."""

    def __init__(self, graph: Graph) -> None:
        self.lines, self.tables, self.work_size = list[str](), list[str](), 0
        steps = graph.steps()
        users = collections.defaultdict[Vector, list[Vector]](list)
        for x in steps:
            for arg in x.args:
                users[arg].append(x)

        def is_inlined(x: Vector) -> bool:
            user, *others = users[x] or [x]
            fits = user.op == "join" or (user.op in ELEMENTWISE and user.size == x.size)
            return x.op in ELEMENTWISE and fits and not others and x not in graph.outputs

        self._places: dict[Vector, tuple[str, int]] = {}
        free_of_work = ("given", "constant", "part")
        self._stored = dict.fromkeys(
            x for x in steps if x.op not in free_of_work and not is_inlined(x)
        )
        last_read = {arg: x for x in self._stored for arg in self._read_by(*x.args)}
        kept = self._read_by(*graph.outputs)
        live: list[Vector] = []
        for x in self._stored:
            self._places[x] = "work", self._first_gap(live, x.size)
            self.work_size = max(self.work_size, self._places[x][1] + x.size)
            self.lines += self._statements(x)
            live = [y for y in (*live, x) if y in kept or last_read[y] is not x]
        for array, x in zip(("action", "carry"), graph.outputs, strict=False):
            self.lines += _loop("i", x.size, f"{array}[i] = {self._at(x, 'i')};")

    def _read_by(self, *vectors: Vector) -> set[Vector]:
        """The stored vectors that are read for the elements of these."""
        return {y for x in vectors for y in ([x] if x in self._stored else self._read_by(*x.args))}

    def _first_gap(self, live: list[Vector], size: int) -> int:
        start = 0
        for offset, taken in sorted((self._places[x][1], x.size) for x in live):
            if offset - start >= size:
                break
            start = offset + taken
        return start

    def _table(self, values: np.ndarray) -> str:
        name, numbers = f"table_{len(self.tables)}", [*map(_number, values.ravel().tolist())]
        rows = (f"    {', '.join(numbers[i : i + 6])}," for i in range(0, len(numbers), 6))
        self.tables.append(
            "\n".join([f"static const float {name}[{values.size}] = {{", *rows, "};"])
        )
        return name

    def _at(self, x: Vector, index: str, offset: int = 0) -> str:
        """An expression for one element of `x`."""
        index = "0" if x.size == 1 else index
        if x.op == "part":
            return self._at(x.args[0], index, offset + x.data)
        if x.op == "constant" and x.size == 1:
            return _number(float(x.data[0]))
        if x.op in ELEMENTWISE and x not in self._stored:
            return self._computed(x)
        if x not in self._places:
            self._places[x] = x.data if x.op == "given" else self._table(x.data), 0
        array, start = self._places[x]
        terms = [term for term in (str(start + offset), index) if term != "0"]
        return f"{array}[{' + '.join(terms) or 0}]"

    def _computed(self, x: Vector) -> str:
        return _EXPRESSIONS.get(x.op, f"{x.op}f({{}})").format(*(self._at(y, "i") for y in x.args))

    def _statements(self, x: Vector) -> list[str]:
        at, arg = self._at, x.args[0]
        match x.op:
            case "join":
                starts = np.cumsum([0, *(y.size for y in x.args)]).tolist()
                copies = zip(x.args, starts, strict=False)
                each = (_loop("i", y.size, f"{at(x, 'i', n)} = {at(y, 'i')};") for y, n in copies)
                return [line for lines in each for line in lines]
            case "transpose":
                shape, order = x.data
                moved = [shape[axis] for axis in order]
                terms = (
                    f"i / {math.prod(moved[j + 1 :])} % {moved[j]} * {math.prod(shape[axis + 1 :])}"
                    for j, axis in enumerate(order)
                )
                return _loop("i", x.size, f"{at(x, 'i')} = {at(arg, ' + '.join(terms))};")
            case "dense":
                return self._product(x, "j", "i", "i", x.size, ("i", arg.size))
            case "convolve":
                kernel, _, stride, (_, width, depth), (rows, columns, count) = x.data
                span = len(kernel) * depth
                source = f"(y * {stride} + k) * {width * depth} + x * {stride * depth} + i"
                target, row = f"(y * {columns} + x) * {count} + j", f"(k * {span} + i)"
                pixel = self._product(
                    x, target, source, row, count, ("k", len(kernel)), ("i", span)
                )
                return _loop("y", rows, *_loop("x", columns, *pixel))
            case "standardize":
                centred = f"({at(arg, 'i')} - mean)"
                return _block(
                    "float mean = 0, spread = 0;",
                    *_loop("i", x.size, f"mean += {at(arg, 'i')};"),
                    f"mean /= {x.size};",
                    *_loop("i", x.size, f"spread += {centred} * {centred};"),
                    f"spread = sqrtf(spread / {x.size} + {_number(NORM_EPS)});",
                    *_loop("i", x.size, f"{at(x, 'i')} = {centred} / spread;"),
                )
            case "argmax":
                better = f"best = {at(arg, 'i')} > {at(arg, 'best')} ? i : best;"
                search = _loop("i", arg.size, better) if arg.size > 1 else []
                return _block("int best = 0;", *search, f"{at(x, '0')} = (float)best;")
        return _loop("i", x.size, f"{at(x, 'i')} = {self._computed(x)};")

    def _product(
        self, x: Vector, target: str, source: str, row: str, count: int, *loops: tuple[str, int]
    ) -> list[str]:
        """The inner loop is over the outputs, which a compiler can do several at a time."""
        kernel, bias = map(self._table, x.data[:2])
        output, weight = self._at(x, target), f"{kernel}[{row} * {count} + j]"
        lines = [f"const float input = {self._at(x.args[0], source)};"]
        lines += _loop("j", count, f"{output} += input * {weight};")
        for name, length in reversed(loops):
            lines = _loop(name, length, *lines)
        return _loop("j", count, f"{output} = {bias}[j];") + lines


def _loop(name: str, count: int, *lines: str) -> list[str]:
    return [f"for (int {name} = 0; {name} < {count}; {name}++) {{", *_block(*lines)[1:]]


def _block(*lines: str) -> list[str]:
    return ["{", *(f"    {line}" for line in lines), "}"]


def _number(x: float) -> str:
    return f"{np.float32(x)!s}f" if math.isfinite(x) else "INFINITY" if x > 0 else "-INFINITY"
