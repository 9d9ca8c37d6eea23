"""What the benchmark scripts' command lines and reports share."""

import argparse
import statistics
from collections.abc import Collection, Sequence


def make_parser(
    description: str, names: Collection[str], repeats: int = 0
) -> argparse.ArgumentParser:
    """A parser for some of `names` (all by default), and if `repeats` for that many timed runs."""

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", type=known, default=[*names], help=", ".join(names))
    if repeats:
        parser.add_argument("--repeats", type=int, default=repeats, help="timed runs of each")
    return parser


def spread(ratios: Sequence[float]) -> str:
    """The median, and the range."""
    return f"{statistics.median(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})"
