import re
import sys

import pytest

import jppo
from jppo.cli import main
from jppo.cli.experiment_files import read_experiment
from tests.host_toys import HostWalk

SMALL = (
    "config: {total_timesteps: 128, num_envs: 4, num_steps: 8, num_minibatches: 2, num_epochs: 2}\n"
)


@pytest.fixture(autouse=True)
def _leave_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)


def written(tmp_path, text):
    (tmp_path / "study.yaml").write_text(SMALL + text, "utf-8")
    return tmp_path / "study.yaml"


def test_a_files_lists_are_crossed_and_its_code_is_loaded_once(tmp_path):
    text = """
methods: {PPO: , Short-SPO: {algorithm: spo, num_epochs: 1}}
settings: [{env: CartPole-v1}, {env: "tests.host_toys:HostWalk", gamma: 0.5}]
random: {learning_rate: "1e-4:1e-2:log"}
samples: 3
eval-every: 64
"""
    found = read_experiment(written(tmp_path, text), ["tests.host_toys"])
    settings = found["settings"]
    assert (len(settings), found["eval_every"], found["config"]["num_envs"]) == (12, 64, 4)
    assert [*settings[-1]] == ["method", "algorithm", "num_epochs", "env", "gamma", "learning_rate"]
    assert settings[-1]["method"] == "Short-SPO"
    assert settings[3]["env"] is settings[-1]["env"]
    assert settings[3]["env"].func is HostWalk
    assert len({x["learning_rate"] for x in settings if 1e-4 < x["learning_rate"] < 1e-2}) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {env: ['this:s']}\nseeds: 1", "never imports code.+--import this"),
        ("grid: {env: [gymnasium/this:s]}\nseeds: 1", "never imports code"),
        ("eval_env: gymnasium/this:s\nseeds: 1", "never imports code"),
        ("grid: {env: [CartPole-v1]}", "has no seeds"),
        ("gamma: 0.9", "Put it under `config:`"),
        ("seed: 5", "Did you mean 'seeds'"),
        ("grid: {gamma: 0.9}", "must be a list"),
        ("grid: {gamma: [0.9]}\nsettings: [{gamma: 0.5}]", "gamma is set twice"),
        ("random: {gamma: '0.9:0.1'}\nsamples: 2", "LOW below HIGH"),
    ],
)
def test_a_mistake_in_a_file_gets_one_line(tmp_path, capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        main(["experiment", str(written(tmp_path, text)), "--out", str(tmp_path / "out")])
    assert re.fullmatch(f"jppo: error: .*{message}.*\n", capsys.readouterr().err)
    assert "this" not in sys.modules


@pytest.mark.slow
def test_from_a_search_to_its_config_to_a_study_and_its_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sizes = "--total-timesteps 256 --num-envs 4 --num-steps 32 --num-minibatches 2 --executor here"
    varied = "--vary gamma=0.5,0.6 --vary learning-rate=1e-4:1e-2:log --trials 4 --seeds 1"
    assert main(f"tune CartPole-v1 {sizes} {varied} --out search".split()) == 0
    assert jppo.load_config("search/best.yaml").gamma in (0.5, 0.6)
    assert main(["train", "--config", "search/best.yaml", "--out", "tuned"]) == 0

    path = written(tmp_path, "grid: {env: [Catch-bsuite], gamma: [0.5, 0.9]}\nexecutor: here")
    assert main(["experiment", str(path), "--seeds", "2"]) == 0
    assert main(["compare", "runs/study", "--baseline", "0.5", "--x", "seconds"]) == 0
    assert "P(> gamma=0.5)" in capsys.readouterr().out
    endings = {path.suffix for path in tmp_path.glob("runs/study/comparison.*")}
    assert endings == {".csv", ".md", ".tex", ".pdf", ".png"}
