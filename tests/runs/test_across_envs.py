"""Plots and tables of several runs: only seeds of one task are averaged."""

import json

import pytest

import jppo
from tests.runs.test_plots import folder_with


def folder(path, returns, seed=0, record=None, **fields):
    path.parent.mkdir(exist_ok=True)
    folder_with(path, returns, seed, **fields)
    rows = ({"step": i, "episode_return": x} for i, x in enumerate(returns, 1))
    counts = {"episodes": 1, "skipped_updates": 0}
    (path / "metrics.jsonl").write_text("".join(json.dumps(x | counts) + "\n" for x in rows))
    stored = json.loads((path / "run.json").read_text())
    (path / "run.json").write_text(json.dumps(stored | (record or {})))
    return path


def drawn(*sources):
    figure = jppo.plot(*sources)
    panels = {x.get_title("left"): [line.get_ydata()[-1] for line in x.lines] for x in figure.axes}
    return panels, [text.get_text() for text in figure.legends[0].get_texts()]


def test_each_environment_has_its_own_panel(tmp_path):
    first = [folder(tmp_path / f"a/{i}", [x], i, env="CartPole-v1") for i, x in enumerate((1, 3))]
    other = folder(tmp_path / "b/0", [-9], env="Acrobot-v1")
    panels = {"CartPole-v1\nepisode_return": [2], "Acrobot-v1\nepisode_return": [-9]}
    assert drawn({"ppo": [*first, other]}) == (panels, ["ppo (1 to 2 seeds)"])
    assert drawn(first[0], other)[1] == ["0"]
    with pytest.raises(ValueError, match=r"different environments.+CartPole-v1, Acrobot-v1"):
        jppo.summarize([*first, other])


def test_environments_of_the_users_own_are_told_apart_by_their_names(tmp_path):
    folders = [
        folder(tmp_path / name, [x], record={"parts": ["env"], "env_name": name})
        for name, x in (("Maze", 1), ("Arm", 5))
    ]
    assert drawn({"ppo": folders})[0] == {"Maze\nepisode_return": [1], "Arm\nepisode_return": [5]}


def test_other_arguments_of_an_environment_are_no_seeds(tmp_path):
    folders = [folder(tmp_path / str(g), [g], env_kwargs={"g": g}) for g in (1, 9)]
    assert drawn({"ppo": folders}) == ({"episode_return": [1, 9]}, ["ppo: g=1", "ppo: g=9"])
    assert [row["source"] for row in jppo.summarize({"ppo": folders}).rows] == [
        "ppo: g=9",
        "ppo: g=1",
    ]


def test_folders_of_one_name_are_called_by_where_they_lie(tmp_path):
    folders = [folder(tmp_path / f"{x}/ppo", [1], gamma=x) for x in (0.5, 0.9)]
    assert drawn(*folders)[1] == ["0.5/ppo", "0.9/ppo"]


def test_folders_are_ranked_with_their_seeds_together(tmp_path):
    seeds = [folder(tmp_path / f"s{i}", [0, 0, x], i) for i, x in enumerate((2, 4))]
    other = folder(tmp_path / "other", [7], gamma=0.5)
    rows = jppo.summarize([*seeds, other]).rows
    assert [(x["source"], x["iqm"], x["seeds"]) for x in rows] == [
        ("other", 7, 1),
        ("s0 to s1", 3, 2),
    ]
    assert jppo.summarize(str(other)).scores.tolist() == [7]
