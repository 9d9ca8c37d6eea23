import csv
import io
import re
import shutil
import subprocess

import numpy as np
import pandas
import pytest

import jppo


def table_of(scores, start=None, **columns):
    """From `{method: {env: [score of each seed]}}`. A run may first have a return of `start`."""
    rows = [
        {"run": f"{method}/{env}/{seed}", "env": env, "algorithm": method, "seed": seed}
        | {"step": 100 * step, "seconds": step / 2, "episode_return": x, **columns}
        for method, own in scores.items()
        for env, each in own.items()
        for seed, score in enumerate(each)
        for step, x in enumerate([*[start] * (start is not None), score], 1)
    ]
    return pandas.DataFrame(rows)


def by_name(found):
    return {row["algorithm"]: row for row in found.rows}


def test_the_known_answers():
    (row,) = jppo.compare(table_of({"a": {"x": range(1, 9)}})).rows
    assert row["iqm"] == pytest.approx(4.5)
    assert row["scores"]["x"] == pytest.approx({"mean": 4.5, "error": 0.75**0.5, "seeds": 8})
    rows = by_name(
        jppo.compare(table_of({"a": {"x": [1, 2, 3]}, "b": {"x": [2, 2, 0]}}), baseline="b")
    )
    assert rows["a"]["improvement"] == pytest.approx(2 / 3)


@pytest.mark.slow
def test_the_figures_are_rliables(monkeypatch):
    # rliable needs an old arch, which marks some arguments in a way that pandas has dropped.
    monkeypatch.setattr("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda f: f)
    from rliable import library, metrics

    rng, envs = np.random.default_rng(0), ["x", "y", "z"]
    scores = {
        "a": rng.normal(0.6, 0.3, (7, 3)).round(1),
        "b": rng.normal(0.4, 0.3, (7, 3)).round(1),
    }
    raw = {k: {env: 10**i * x[:, i] - i for i, env in enumerate(envs)} for k, x in scores.items()}
    scale = {env: (-i, 10**i - i) for i, env in enumerate(envs)}
    found = jppo.compare(table_of(raw), baseline="b", normalize=scale)
    rows, reps = by_name(found), {"reps": 3000}
    np.random.seed(0)
    points, intervals = library.get_interval_estimates(scores, metrics.aggregate_iqm, **reps)
    for name, row in rows.items():
        assert row["iqm"] == pytest.approx(points[name])
        np.testing.assert_allclose([row["low"], row["high"]], intervals[name].ravel(), atol=0.02)
    pair, chance = {"a": (scores["a"], scores["b"])}, metrics.probability_of_improvement
    points, intervals = library.get_interval_estimates(pair, chance, reps=600)
    assert rows["a"]["improvement"] == pytest.approx(points["a"])
    ours = [rows["a"]["improvement_low"], rows["a"]["improvement_high"]]
    np.testing.assert_allclose(ours, intervals["a"].ravel(), atol=0.03)
    for line, own in zip(found.plot(panels="profile").axes[0].lines, scores.values(), strict=True):
        expected = library.score_distributions(own, line.get_xdata())
        np.testing.assert_allclose(line.get_ydata(), expected, atol=1e-12)


def test_neither_units_nor_the_number_of_seeds_give_an_environment_more_weight():
    def iqms(factor, repeats):
        scores = {
            "a": {"x": [8, 10] * repeats, "y": [2, 4]},
            "b": {"x": [2, 6] * repeats, "y": [9, 10]},
        }
        table = table_of(scores, start=0.0)
        table.loc[table.env == "y", "episode_return"] = table.episode_return * factor - 500
        return {name: row["iqm"] for name, row in by_name(jppo.compare(table)).items()}

    assert iqms(1, 1) == pytest.approx({"a": 0.6, "b": 0.75})
    assert iqms(1000, 3) == pytest.approx(iqms(1, 1))


def test_nothing_is_dropped_or_pooled_in_silence():
    scores = {
        "a": {"x": [5, 6, 7, 8, 9], "y": [1, 2], "z": [1]},
        "b": {"x": [1, 2, 3], "y": [0, 3]},
    }
    table = table_of(scores, status="done", error=None, gamma=0.9)
    table.loc[:3, "status"] = ["failed", "unfinished", "missing", "diverged"]
    table.loc[0, "error"], table.loc[8, "step"], table.loc[9, "gamma"] = "No licence.", 900, 0.5
    found = jppo.compare(table, by="algorithm")
    row = by_name(found)["a"]
    assert [row[x] for x in ("runs", "failed", "unfinished", "missing", "diverged")] == [
        5,
        1,
        1,
        1,
        1,
    ]
    assert row["scores"]["x"]["mean"] == (9 + 1) / 2  # one is the worst of all runs there
    for form in (str(found), found.to_csv(), found.to_markdown(), found.to_latex()):
        text = " ".join(form.split())
        for part in ("normalized", "x 1 to 9", "failed: 1 of a in x. The first cause: No licence"):
            assert part in text
        for part in ("unfinished: 1", "missing: 1", "count as the worst", "scores in z, so"):
            assert part in text
        for part in ("900 steps for b", "differ in gamma", "1 to 3 seeds", "too few seeds"):
            assert part in text
    assert len(jppo.compare(table).rows) == 3  # by default gamma tells methods apart
    assert len(jppo.compare(table_of({"a": {"x": range(5), "y": range(5)}})).notes) == 2


def test_an_environment_with_other_parameters_is_another_one_unless_they_name_the_method():
    table = table_of({"a": {"x": [1, 2, 30, 40]}}).assign(**{"env.wind": [0, 0, 1, 1]})
    assert [*jppo.compare(table).rows[0]["scores"]] == ["x, wind=0", "x, wind=1"]
    found = jppo.compare(table, by=["algorithm", "env.wind"], baseline=("a", 0))
    assert [(row["env.wind"], row["iqm"]) for row in found.rows] == [(1, 35), (0, 1.5)]
    assert jppo.compare(table, by="env.wind", baseline="0.0").rows[0]["improvement"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "algoritm"}, "Did you mean 'algorithm'"),
        ({"by": "seconds"}, "changes within a run"),
        ({"by": "env"}, "leave env out"),
        ({"baseline": "c"}, "Unknown baseline 'c'"),
        ({"metric": "reward"}, "Unknown column"),
        ({"normalize": {"y": (0, 1)}}, "must give 'x' two scores"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(jppo.InputError, match=message):
        jppo.compare(table_of({"a": {"x": [1]}}, start=0), **arguments)


NAMES = ["=1+1", r"[a]_b & 5% $x$ \input{y} #{}~^<|>", "*λ é 名", "_hidden\n<b>[x](y)"]


@pytest.fixture(scope="module")
def wild():
    scores = {name: {"$e_1$": [i, i + 2], "e|2": [-i, 1]} for i, name in enumerate(NAMES)}
    return jppo.compare(table_of(scores, start=-9), baseline=NAMES[1])


def test_names_stay_text(wild):
    assert {row[0] for row in csv.reader(io.StringIO(wild.to_csv()))} == {
        "algorithm",
        "'=1+1",
        *NAMES[1:],
    }
    rows = wild.to_markdown().split("\n\n")[0].splitlines()
    assert {len(re.split(r"(?<!\\)\|", row)) for row in rows} == {8}
    assert r"\_hidden \<b\>[x\](y)" in wild.to_markdown()
    latex = wild.to_latex(notes=False)
    assert latex.isascii()
    assert {len(re.split(r"(?<!\\)&", row)) for row in latex.splitlines() if "&" in row} == {6}
    assert r"{[}a{]}\_b \& 5\% \$x\$ \textbackslash{}input\{y\} \#\{\}" in latex
    assert r"{*}$\lambda$ \'{e} U+540D" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_tabular_compiles(wild, tmp_path):
    page = rf"\documentclass{{article}}\begin{{document}}{wild.to_latex()}\end{{document}}"
    (tmp_path / "page.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_figure_has_each_panel_and_fonts_that_publishers_take(wild, tmp_path):
    figure = wild.plot(tmp_path / "figure.pdf", x="seconds")
    titles = [axes.get_title("left").split("\n")[0] for axes in figure.axes]
    assert titles == ["IQM", "Probability of improvement", "Performance profile", "$e_1$", "e|2"]
    np.testing.assert_allclose(figure.axes[3].lines[2].get_xydata(), [[0.5, -9], [1, 3]])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == NAMES
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
