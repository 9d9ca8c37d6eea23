"""Counting the operations in a compiled trainer's loop bodies. On a GPU, each is a launch."""

import re
from collections.abc import Iterator

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?\S+ = .*?[\])}] ([\w-]+)\((.*)$")
_HEADER = re.compile(r"^(?:ENTRY )?%?([\w.-]+) .*\{$")

Computations = dict[str, list[tuple[str, str]]]


def count_operations(hlo: str, num_steps: int) -> tuple[int, int]:
    """Those of one env step and of one minibatch, from the text of an optimized program.

    The first is the heaviest loop of `num_steps` turns that takes no gradient, and the second the
    innermost loop that takes one. A loop within them counts once for each of its known turns.
    """
    computations, name = Computations(), ""
    for line in hlo.splitlines():
        if header := _HEADER.match(line):
            computations[name := header[1]] = []
        elif instruction := _INSTRUCTION.match(line):
            computations[name].append((instruction[1], instruction[2]))

    loops = [rest for body in computations.values() for kind, rest in body if kind == "while"]
    learning = [loop for loop in loops if _takes_gradient(computations, _called(loop, "body"))]
    stepping = [loop for loop in loops if loop not in learning and _turns(loop) == num_steps]
    return (
        max((_count(computations, _called(x, "body")) for x in stepping), default=0),
        min((_count(computations, _called(x, "body")) for x in learning), default=0),
    )


def _called(instruction: str, role: str) -> str:
    return re.search(rf"\b{role}=%?([\w.-]+)", instruction)[1]


def _turns(loop: str) -> int:
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop)
    return int(known[1]) if known else 1


def _inner(computations: Computations, name: str) -> Iterator[tuple[str, int]]:
    for kind, rest in computations[name]:
        if kind in ("while", "call"):
            yield _called(rest, "body" if kind == "while" else "to_apply"), _turns(rest)


def _count(computations: Computations, name: str) -> int:
    own = sum(kind not in {*_FREE, "while", "call"} for kind, _ in computations[name])
    return own + sum(
        turns * _count(computations, body) for body, turns in _inner(computations, name)
    )


def _takes_gradient(computations: Computations, name: str) -> bool:
    return any("transpose(jvp" in rest for _, rest in computations[name]) or any(
        _takes_gradient(computations, body) for body, _ in _inner(computations, name)
    )
