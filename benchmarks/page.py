"""Write the tables of the benchmarks page and of the README, and their plot, from `results/`.

A table stands between `<!-- results: NAME -->` and `<!-- end -->`. After its name, `| A | B` keeps
only those columns, and leaves out the caption.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.results import shown
from benchmarks.workers import ROOT

RESULTS = ROOT / "benchmarks/results"
PAGES = (ROOT / "docs/benchmarks.md", ROOT / "README.md")
BLOCK = re.compile(r"(?s)(<!-- results: (.+?) -->\n).*?(<!-- end -->)")


def filled(page: str, folder: Path = RESULTS) -> str:
    def block(found: re.Match[str]) -> str:
        name, *columns = found[2].split(" | ")
        table = json.loads((folder / f"{name}.json").read_text("utf-8"))
        parts = [as_markdown(table, columns)] if columns else [as_markdown(table), caption(table)]
        return "\n".join([found[1], *(f"{x}\n" for x in parts), found[3]])

    return BLOCK.sub(block, page)


def as_markdown(table: dict[str, Any], columns: Iterable[str] = ()) -> str:
    kept = [table["columns"].index(name) for name in columns or table["columns"]]
    rows = [table["columns"], *([shown(x) for x in row["cells"]] for row in table["rows"])]
    head, *lines = (" | ".join(row[i].replace("|", r"\|") for i in kept) for row in rows)
    return "\n".join([f"| {head} |", "|---" * len(kept) + "|", *(f"| {x} |" for x in lines)])


def caption(table: dict[str, Any]) -> str:
    """The method, and each script, machine and version that any of the rows had."""

    def each(values: Iterable[str], between: str = ", ") -> str:
        return between.join(dict.fromkeys(values))

    rows = table["rows"]
    scripts = each(f"`python -m {x['script']}`" for x in rows)
    versions = each(sorted(f"{name} {x}" for row in rows for name, x in row["versions"].items()))
    machines, commits = each((x["machine"] for x in rows), " or "), each(x["commit"] for x in rows)
    return f"{table['method']}\n<small>{scripts} at {commits}, on {machines}; {versions}.</small>"


def draw_seconds(path: Path) -> None:
    """The median seconds of each library on each task, with compiling and without."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    rows = [x["cells"] for x in json.loads((RESULTS / "seconds.json").read_text("utf-8"))["rows"]]
    tasks, libraries = ([*dict.fromkeys(row[i] for row in rows)] for i in (0, 1))
    figure = Figure((10, 1.4 + 0.42 * len(tasks)), layout="constrained")
    titles = {3: "The whole wait: compiling and training", 2: "Training alone"}
    panels = figure.subplots(1, 2, sharey=True, subplot_kw={"xscale": "log"})
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        styles = zip(libraries, ("C0", "C1", "C3", "C7"), "osD^", strict=False)
        for layer, (library, color, marker) in enumerate(styles):
            found = [row for row in rows if row[1] == library and row[column] is not None]
            places = [tasks.index(row[0]) + 0.13 * (layer - 1.5) for row in found]
            style = {"label": library * (column == 3), "color": color, "marker": marker}
            axes.scatter([row[column] for row in found], places, zorder=3, **style)
        axes.set(title=title, yticks=range(len(tasks)), yticklabels=tasks)
        axes.set_ylim(len(tasks) - 0.5, -0.5)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if column == 3 else (1,)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.supxlabel(
        "seconds to the goal (no mark: half the seeds or more missed it)", fontsize="medium"
    )
    figure.legend(loc="outside upper center", ncols=4, frameon=False, handletextpad=0.1)
    figure.savefig(path, dpi=120)


def main() -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
    draw_seconds(ROOT / "docs/seconds.png")


if __name__ == "__main__":
    main()
