import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jppo
from jppo.runs.curves import Curve, on_grid

FIXTURE = Path(__file__).parents[1] / "fixtures/run-format-1"


def folder_with(path, returns, seed=0, **fields):
    path.mkdir()
    record = json.loads((FIXTURE / "run.json").read_text())
    (path / "run.json").write_text(
        json.dumps(record | {"seed": seed, "config": record["config"] | fields})
    )
    rows = (
        {"step": 10 * i, "episode_return": x, "episodes": int(x is not None)}
        for i, x in enumerate(returns, 1)
    )
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"st')
    return path


def test_seeds_make_one_curve_in_a_band_and_names_stay_text(tmp_path):
    folders = [
        folder_with(tmp_path / "s0", [0, None, 4], 0),
        folder_with(tmp_path / "s1", [10, 12], 1),
        folder_with(tmp_path / r"_a $\frac{$ <b>", [1, 1, 1], gamma=0.5),
    ]
    figure = jppo.plot(*folders, title=r"$\oops$", out=tmp_path / "plot.svg")
    (axes,), (legend,) = figure.axes, figure.legends
    assert [text.get_text() for text in legend.get_texts()] == [
        "s0 to s1 (2 seeds)",
        folders[2].name,
    ]
    assert axes.lines[0].get_xydata().tolist() == [[10, 5], [20, 7], [30, 4]]
    (band,) = axes.collections
    assert {(10, 1), (10, 9)} <= set(map(tuple, band.get_paths()[0].vertices))
    assert (tmp_path / "plot.svg").read_text().startswith("<?xml")
    assert jppo.plot({"both": folders[1:]}).legends[0].get_texts()[0].get_text() == "both (2 seeds)"


def test_returns_are_weighted_by_their_episodes():
    metrics = {"episode_return": np.array([1.0, 5, np.nan]), "episodes": np.array([3, 1, 0])}
    assert on_grid(Curve(np.arange(1, 4), metrics), "episode_return", np.array([0, 3])) == [2]


def test_the_diagnostics_have_a_panel_for_each_metric(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    names = set(json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])) - {
        "step",
        "seconds",
    }
    assert {axes.get_title("left") for axes in jppo.plot(folder, diagnostics=True).axes} == names
    with pytest.raises(ValueError, match="Did you mean 'entropy'"):
        jppo.plot(folder, metrics="entrpy")
    with pytest.raises(ValueError, match=r"holds no run.+These do: .+run"):
        jppo.plot(tmp_path)
