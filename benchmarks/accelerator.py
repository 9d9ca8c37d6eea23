"""The whole throughput benchmark at an accelerator's sizes. It writes JSON and a plot.

It starts no case that would be likely to end after `--minutes`, and lists those as skipped. The
cases are ordered so that the widest of each series come first. Some run again with XLA's command
buffers (CUDA graphs) turned on for loops, which by default they are not.
"""

import argparse
import dataclasses
import json
import platform
import time
from pathlib import Path
from typing import Any

from benchmarks.throughput import measure, report
from benchmarks.workers import REJAX_PYTHON
from benchmarks.workloads import WORKLOADS, Workload

_AXES = {"envs": "num_envs", "pixels": "num_envs", "seeds": "seeds"}
_CAPTURED = ", loops in command buffers"


def cases(toy: bool) -> list[tuple[str, Workload, bool]]:
    """Each one's series, its workload, and whether Rejax runs beside it."""
    wide, sweep, pixels = (WORKLOADS[name] for name in ("wide", "sweep", "pixels"))
    bfloat16, captured = {"compute_dtype": "bfloat16"}, {"loops_in_command_buffers": True}
    table = [
        ("envs", wide, {"num_envs": 65_536, "updates": 16}, True),
        ("seeds", sweep, {"seeds": 2048, "updates": 16}, True),
        ("envs", wide, {"num_envs": 65_536, "updates": 16, **bfloat16}, False),
        ("seeds", sweep, {"seeds": 2048, "updates": 16, **captured}, False),
        ("envs", wide, {"num_envs": 65_536, "updates": 16, **captured}, False),
        ("pixels", pixels, {"num_envs": 4096, "updates": 8}, True),
        ("pixels", pixels, {"num_envs": 4096, "updates": 8, **bfloat16}, False),
        ("envs", wide, {"num_envs": 4096, "updates": 64}, True),
        ("seeds", sweep, {"seeds": 128, "updates": 32}, True),
        ("envs", wide, {"num_envs": 256, "updates": 64}, True),
        ("envs", wide, {"num_envs": 256, "updates": 64, **captured}, False),
    ]
    found = []
    for series, work, changes, has_peer in table[: 4 if toy else None]:
        small = {_AXES[series]: 4, "updates": 2} if toy else {}
        found.append((series, dataclasses.replace(work, **changes | small), has_peer))
    return found


def draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.6), layout="constrained")
    for axes, (series, size) in zip(figure.subplots(1, len(_AXES)), _AXES.items(), strict=True):
        lines: dict[str, list[tuple[int, float]]] = {}
        for row in (row for row in rows if row["series"] == series):
            for trainer in ("jppo", "rejax"):
                if trainer in row:
                    label = f"{trainer}, {row['workload']['compute_dtype']}"
                    label += _CAPTURED * row["workload"]["loops_in_command_buffers"]
                    lines.setdefault(label, []).append(
                        (row["workload"][size], row[trainer]["steps_per_second"])
                    )
        for label, points in lines.items():
            color = "C1" if "rejax" in label else "C2" if "bfloat16" in label else "C0"
            axes.loglog(
                *zip(*sorted(points), strict=True),
                "s--" if _CAPTURED in label else "o-",
                label=label,
                color=color,
            )
        axes.set(title=series, xlabel=size, ylabel="steps/s")
        if lines:
            axes.legend(frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script on a CPU")
    parser.add_argument("--no-peers", action="store_true", help="time jppo alone")
    parser.add_argument("--rejax-python", default=REJAX_PYTHON)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    began, longest, rows = time.monotonic(), 0.0, []
    results = {"platform": platform.platform(), "python": platform.python_version(), "cases": rows}
    for series, work, has_peer in cases(args.toy):
        row, start = {"series": series, "workload": dataclasses.asdict(work)}, time.monotonic()
        if start + 1.2 * longest > began + 60 * args.minutes:
            row["skipped"] = "out of time"
        else:
            try:
                found = measure(
                    work, args.rejax_python if has_peer and not args.no_peers else None, 3
                )
                print(report(series, found), flush=True)
                row |= found
            except ChildProcessError as error:  # most likely out of memory
                row["skipped"] = str(error)
        longest = max(longest, time.monotonic() - start)
        rows.append(row)
        (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    device = next((row["jppo"]["device"] for row in rows if "jppo" in row), "no case ran")
    draw(rows, device, args.out / "throughput.png")
    skipped = sum("skipped" in row for row in rows)
    print(
        f"{len(rows) - skipped} cases ran on {device}, and {skipped} were skipped. See {args.out}."
    )


if __name__ == "__main__":
    main()
