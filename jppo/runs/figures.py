"""What jppo's figures share. Users' names in them stay text, and are never read as formulas."""

import io
import math
from collections.abc import Sequence
from typing import Any

from jppo.base.names import unknown
from jppo.base.paths import local_path
from jppo.config.plain import PathLike
from jppo.runs.storage import files

_STYLES = ("-", "--", ":", "-.")


def new_figure(size: tuple[float, float]) -> Any:
    """One that pyplot doesn't know of, so that it opens no window and is freed like any object."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    class Shown(Figure):
        def savefig(self, *args: Any, **kwargs: Any) -> None:
            with rc_context({"pdf.fonttype": 42}):  # since publishers refuse Type 3 fonts
                super().savefig(*args, **kwargs)

        def _repr_png_(self) -> bytes:
            data = io.BytesIO()
            self.savefig(data, format="png")
            return data.getvalue()

    return Shown(size, layout="constrained")


def line_style(index: int, count: int) -> dict[str, Any]:
    """No two curves look alike: ten colours in four kinds of line, or else a range of colours."""
    from matplotlib import colormaps

    if count <= 10 * len(_STYLES):
        color, kind = colormaps["tab10"](index % 10), index // 10
    else:
        color, kind = colormaps["turbo"].resampled(count)(index), index % len(_STYLES)
    return {"color": color, "linestyle": _STYLES[kind], "linewidth": 1.6}


def finish_axes(axes: Any, title: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.set(xlabel="steps", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def add_legend(figure: Any, styles: Sequence[dict[str, Any]], labels: Sequence[str]) -> None:
    from matplotlib.lines import Line2D

    if not any(labels):
        return
    width, height = figure.get_size_inches()
    across = max(1, min(len(labels), int(11 * width // (8 + max(map(len, labels))))))
    figure.set_figheight(height + 0.22 * math.ceil(len(labels) / across))
    lines = [Line2D([], [], **style) for style in styles]
    blanks = ["x"] * len(lines)  # the legend would drop a label that starts with "_"
    legend = figure.legend(lines, blanks, loc="outside lower center", ncols=across, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def saved(figure: Any, out: PathLike | None, dpi: int = 130) -> Any:
    if out is not None:
        path, data = local_path(out, "out"), io.BytesIO()
        ending, known = path.suffix[1:].lower() or "png", figure.canvas.get_supported_filetypes()
        if ending not in known:
            raise unknown("file type for a plot", ending, known)
        figure.savefig(data, format=ending, dpi=dpi)
        files.write_bytes(path, data.getvalue())
    return figure
