"""What the benchmark scripts' command lines share."""

import argparse
from collections.abc import Collection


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
