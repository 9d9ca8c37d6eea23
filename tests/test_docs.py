"""The manual and the benchmark scripts keep up with the code."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import nbclient
import nbformat
import pytest

import jppo
from benchmarks import accelerator, results
from benchmarks import page as tables
from jppo.cli.experiment_files import read_experiment
from jppo.cli.parser import parse
from jppo.experiments.specs import resolve
from jppo.extending.algorithm import STAGES
from tests.manual import NEED_EXTRAS, PAGES, ROOT, blocks, code_of


def python(*arguments, cache, cwd=ROOT):
    env = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"(?m)^::: jppo\.(\w+)$", "\n".join(PAGES.values()))
    assert sorted([*listed, "algorithms"]) == sorted(jppo.__all__)


def test_the_guide_names_every_stage():
    assert [x for x in STAGES if f"`{x}`" not in PAGES["docs/guides/own-method.md"]] == []


def test_links_work_on_a_code_host_too():
    """`make docs` checks the site's own links, with their anchors."""
    for page, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#]+)", text):
            assert (ROOT / page).parent.joinpath(target).exists(), (page, target)


def test_the_pages_that_the_package_names_exist():
    sources = [*ROOT.glob("jppo/**/*.py"), *ROOT.glob("examples/*.*"), ROOT / "CHANGELOG.md"]
    text = "\n".join(source.read_text("utf-8") for source in sources)
    assert set(re.findall(r"docs/[\w/-]+\.md", text)) - PAGES.keys() == set()


@pytest.mark.parametrize("page", PAGES)
def test_no_code_escapes_the_tests(page):
    """Python is run, commands are parsed, and configs are loaded. Text must be no Python."""
    found = blocks(PAGES[page])
    assert len(re.findall(r"(?m)^[ >]*(?:```|~~~)", PAGES[page])) == 2 * len(found)
    for language, code in found:
        assert language in ("python", "sh", "yaml", "text")
        assert language == "python" or not re.search(r"(?<!jppo )\bimport |\bjppo\.\w+\(", code), (
            code
        )


def test_the_commands_are_valid():
    lines = "\n".join(code_of(page, "sh") for page in PAGES).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("jppo ")]
    assert {parse(words[1:]).command for words in commands} >= {"train", "sweep", "eval"}
    targets = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    assert (
        set(re.findall(r"(?m)(?:^|`)make ([\w-]+)(?:`| +#| [A-Z])", "\n".join(PAGES.values())))
        <= targets
    )


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page, "yaml")])
def test_the_config_files_load(page, tmp_path):
    (tmp_path / "config.yaml").write_text(code_of(page, "yaml"), "utf-8")
    if "jppo experiment" in PAGES[page]:
        found = read_experiment(tmp_path / "config.yaml", [])
        assert len({resolve(found["config"], x, {}).program for x in found["settings"]}) == 12
    else:
        assert jppo.load_config(tmp_path / "config.yaml") != jppo.Config()


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if code_of(x) and x not in NEED_EXTRAS])
def test_the_examples_run(page, tmp_path, monkeypatch):
    """Pages share this process, and so its compiled programs, unless they set up their own."""
    script = tmp_path / "page.py"
    script.write_text(code_of(page), "utf-8")
    if "jppo.setup(" in code_of(page):
        done = python(script, cache=tmp_path, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.slow
def test_the_research_example_learns_both_its_losses(tmp_path):
    done = python("examples/research.py", cache=tmp_path)
    first, last, score = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert last < first / 10
    assert score > 100


@pytest.mark.slow
def test_the_notebook_runs_and_shows_bars_and_pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert sum("0%|" in str(output) for output in outputs) >= 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "throughput small --no-peers --scale 0.01 --repeats 1",
            r"small \| jppo: [\d,]+ .+peak: \d",
        ),
        ("offline_speed growth --scale 0.01 --repeats 1", r"td3bc.+ MB: \d"),
        ("scores CartPole-v1 --racers jppo --seeds 2", r"get there: \d of 2"),
        ("scaling seeds --scale 0.01 --repeats 1", r"Sizes: 4, 40 .+Peak, MB: \d"),
        ("wait helping --repeats 1", r"train --help.+Ratio: 0\.\d"),
        ("python_envs cartpole --no-peers --repeats 1", r"Collecting, over that: \d"),
        ("learning chain-none", r"chain \| `memory`: none .+ met"),
        ("variants cost_limit --seeds 1 --scale 0.01", r"(?s)cost \| Result: \d.+MISSED"),
    ],
)
def test_the_benchmarks_run(arguments, expected, tmp_path):
    done = python("-m", *f"benchmarks.{arguments}".split(), cache=tmp_path)
    assert re.search(expected, done.stdout), done.stderr
    assert done.returncode == ("MISSED" in expected), done.stderr  # toy sizes may miss a goal
    assert "Traceback" not in done.stderr


@pytest.mark.exhaustive
def test_the_accelerator_benchmark_at_toy_size(tmp_path):
    out, options = tmp_path / "found.json", ["--toy", "--no-peers", "--minutes", "15"]
    done = python("-m", "benchmarks.accelerator", *options, "--out", out, cache=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(out.read_text())
    assert found["agrees"]
    assert all(case["steps_per_second"]["value"] > 0 for case in found["cases"])
    assert {x["name"] for x in found["cases"] if "over_jppo" in x} == {*accelerator.CANDIDATES}


def test_the_pages_show_every_stored_result_and_no_other():
    texts = [path.read_text("utf-8") for path in tables.PAGES]
    assert [tables.filled(text) for text in texts] == texts, "Run `make benchmark-page`."
    shown = {name for _, name, _ in tables.BLOCK.findall(texts[0])}
    assert shown == {path.stem for path in tables.RESULTS.glob("*.json")}


def test_a_new_result_replaces_its_own_row_alone(tmp_path):
    table = results.Table("rates", "Task | Rate", "By the clock.")
    how = {"script": "s", "machine": "m", "versions": {"jax": "1"}, "commit": "c"}
    for cells in (["a|b", 1], ["c", 2], ["a|b", results.median([3, 1234.56, 4])]):
        table.save(tmp_path, {"cells": cells} | how)
    text = tables.filled("<!-- results: rates -->\nold\n<!-- end -->", tmp_path)
    assert "| a\\|b | 4 (3 to 1,235) |\n| c | 2 |\n\nBy the clock." in text
    assert "old" not in text
