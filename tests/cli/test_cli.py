import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import termios

import jax
import pytest

import jppo
from jppo import cli
from jppo.cli import commands
from jppo.cli.settings import read_settings
from jppo.config.fields import FIELDS
from tests.toys import log_of

TRAIN = ["train", "CartPole-v1", "--total-timesteps", "1.1e3", "--num_envs=4", "--num-steps", "32"]


@pytest.fixture(autouse=True)
def _leave_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)


def test_in_a_pipe_it_prints_the_sizes_and_plain_lines(capsys):
    assert cli.main([*TRAIN, "--no-anneal-lr", "--normalize-obs", "--hidden-sizes", "8,8"]) == 0
    out, err = capsys.readouterr()
    assert "4 envs x 32 steps = 128 samples" in out
    assert "8 updates = 1,024 steps (1,100 asked for)" in out
    assert re.search(
        r"^step 1,024 of 1,024: return (\d+\.\d|none), [\d,]+ steps/s, \d\d:\d\d left$",
        out,
        re.MULTILINE,
    )
    assert err == ""


def test_a_run_that_is_never_finite_fails(capsys):
    assert cli.main([*TRAIN, "--env-kwargs", '{"gravity": NaN}']) == 1
    assert "gradient steps were not finite" in capsys.readouterr().err


@pytest.mark.slow
def test_in_a_terminal_it_shows_a_bar_and_caches_what_it_compiles(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    env = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "jppo", *TRAIN]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # how a terminal says that the other side has closed
        while text := os.read(ours, 4096):
            screen += text
    os.close(ours)
    assert process.wait() == 0
    assert re.search(r"100%\|.+\| 1.02k/1.02k .+ steps/s, return \d+", screen.decode())
    assert list((tmp_path / "jppo" / "xla").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "Did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "--learning-rat", "1"], "Did you mean '--learning-rate'?"),
        (["CartPole-v1", "--gamma", "2"], "gamma must be"),
        (["CartPole-v1", "--total-timesteps", "10"], "less than one update"),
        (["CartPole-v1", "--num-devices", "64"], "JAX has only 8"),
        (["CartPole-v1", "--num-minibatches", "3"], "The nearest sizes that do"),
        (["CartPole-v1", "--seed", "-1"], "must be a whole number"),
        (["CartPole-v1", "--hidden-sizes", "8", "8"], "Write a list with commas"),
        (["CartPole-v1", "--env-kwargs", "{"], "env_kwargs must be a mapping"),
        ([], "required: ENV"),
        (["CartPole-v1", "--resume"], "resume needs a folder"),
        (["CartPole-v1", "--config", "absent.toml"], "No such file"),
        (["CartPole-v1", "--preset", "cartpole"], "Did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "--init-from", "absent"], "absent holds no run"),
        (["brax/hopper"], 'pip install ".[brax]"'),
        (["--env", "LunarLander-v3"], "Did you mean 'gymnasium/LunarLander-v3'?"),
        (["bracks/hopper"], "Did you mean 'brax'?"),
        (["CartPole-v1", "--lr", "1"], "Did you mean '--learning-rate'?"),
        (["CartPole-v1", "--out", "gs://bucket/run"], "is the URL gs://bucket/run"),
        (["Catch-bsuite", "--env-kwargs", '{"rows": "many"}'], "rows"),
    ],
)
def test_a_mistake_is_one_line(capsys, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "brax", None)  # as if it were not installed
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", *arguments])
    out, err = capsys.readouterr()
    assert (re.sub("Using the preset.*\n", "", out), err.count("\n")) == ("", 1)
    assert message in err


def fail_with(error, monkeypatch):
    def run(*args, **options):
        raise error

    monkeypatch.setattr("jppo.cli.training.start_run", run)
    return cli.main(TRAIN)


def test_a_bug_is_not_called_the_users_mistake(monkeypatch):
    with pytest.raises(ValueError, match="could not broadcast"):
        fail_with(ValueError("could not broadcast"), monkeypatch)


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nmore")]
)
def test_running_out_of_memory_is_one_line_that_says_what_to_lower(error, monkeypatch, capsys):
    assert fail_with(error, monkeypatch) == 1
    assert re.fullmatch(
        r"jppo: error: Ran out of memory .+ Lower num_envs.+\n", capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_closed_pipe_ends_neither_the_run_nor_changes_its_status(tmp_path):
    command = [sys.executable, "-m", "jppo", *TRAIN, "--out", tmp_path / "run"]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        process.stdout.close()
    assert (process.returncode, log_of(tmp_path / "run")[-1]["step"]) == (0, 1024)


def test_help_explains_every_field(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--help"])
    shown = "".join(capsys.readouterr().out.split())
    assert all("".join(field.metadata["help"].split()) in shown for field in FIELDS.values())


@pytest.mark.slow
def test_a_sweep_ranks_its_settings_and_saves_the_table(capsys, tmp_path):
    out = tmp_path / "new folder"
    varied = ["--vary", "env.max_steps_in_episode=2,4", "--vary", "learning-rate=1e-3"]
    command = ["sweep", *TRAIN[1:], *varied, "--seeds", "3", "--out", str(out)]
    assert cli.main(command) == 0
    assert "2 settings x 3 seeds = 6 runs" in capsys.readouterr().out
    table = [
        "rank,env.max_steps_in_episode,learning_rate,iqm,low,high,seeds,diverged",
        "1,4.0,0.001,4.0,4.0,4.0,3,0",
        "2,2.0,0.001,2.0,2.0,2.0,3,0",
    ]
    assert (out / "summary.csv").read_text().splitlines() == table
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    assert "already exists" in capsys.readouterr().err
    assert (out / "summary.csv").read_text().splitlines() == table
    assert cli.main(["sweep", "--out", str(out), "--resume", "--total-timesteps", "1280"]) == 0
    assert [len(row["entropy"]) for row in log_of(out)] == [6] * 10


def test_ranges_become_a_random_search():
    settings = read_settings(["gamma=0.5:0.6", "learning_rate=1e-6:1:log"], samples=50, seed=0)
    assert all(0.5 <= setting["gamma"] <= 0.6 for setting in settings)
    assert sum(setting["learning_rate"] < 1e-2 for setting in settings) > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "gamma"], "--vary takes NAME=A,B"),
        (["--vary", "gamma=0.5:1"], "needs --samples"),
        (["--vary", "gamma=0:1:log", "--samples", "2"], "above 0 for log"),
        (["--vary", "gamma=1", "--vary", "gamma=0"], "twice"),
        (["--vary", "init_std=1,2"], "init_std has no effect here"),
        (["--samples", "2"], "needs something to --vary"),
        (["--seeds", "1e9"], "--seeds: must be a whole number of at least 1 and at most 1,000,000"),
    ],
)
def test_a_mistake_in_a_sweep_leaves_nothing_behind(capsys, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["sweep", "CartPole-v1", *arguments, "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_from_a_config_file_through_logged_data_to_an_export(capsys, tmp_path, monkeypatch):
    def jppo_(words):
        assert cli.main(words.split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    text = (
        "ENV_NAME: CartPole-v1\nSEED: 5\nLR: 3e-4\nNUM_ENVS: 4\nTOTAL_TIMESTEPS: 1e6\nGAMMA: 0.9\n"
    )
    (tmp_path / "a.yaml").write_text(text)
    assert "preset" not in jppo_("train --config a.yaml --total-timesteps 1024 --gamma 0.8 --out a")
    record = json.loads((tmp_path / "a/run.json").read_text())
    assert (record["seed"], record["config"]["learning_rate"], record["config"]["gamma"]) == (
        5,
        3e-4,
        0.8,
    )
    assert "Going on from step 1,024" in jppo_("train --out a --resume --total-timesteps 1536")
    assert [row["step"] for row in log_of(tmp_path / "a")] == [512, 1024, 1536]

    report = json.loads(jppo_("eval a --json --episodes 5"))
    assert report["mean_return"] == pytest.approx(float(jppo.evaluate("a", 5).mean_return))
    assert "in 5 episodes" in jppo_("record a --episodes 5 --out a.npz")
    jppo_("offline a.npz --algorithm awr --gradient-steps 200 --hidden-sizes 8 --out b")
    assert json.loads(jppo_("eval b --json --env CartPole-v1"))["episodes"] == 100
    jppo_("train CartPole-v1 --init-from b --total-timesteps 2048 --out c")
    assert jppo.load_config("c/run.json").hidden_sizes == (8,)
    assert "(obs: float32[batch, 4]) -> (action: int32[batch])" in jppo_("export c")
    jppo_("plot a c --diagnostics")
    assert (tmp_path / "a/diagnostics.png").read_bytes().startswith(b"\x89PNG")
    assert "Pendulum-v1" in jppo_("envs")


@pytest.mark.parametrize(
    ("options", "said", "is_preset"),
    [
        ("--gamma 0.5", "Using the preset for CartPole-v1", True),
        ("--gamma 0.5 --preset none", "", False),
        ("--gamma 0.5 --num-minibatches 4096 --num-envs 32", "don't suit the preset", False),
    ],
)
def test_train_uses_the_preset_under_the_options_and_says_so(
    capsys, monkeypatch, options, said, is_preset
):
    configs = []
    monkeypatch.setattr("jppo.cli.training.diagnose", lambda result: [])
    monkeypatch.setattr(
        "jppo.cli.training.start_run", lambda config, *_, **__: configs.append(config)
    )
    cli.main(["train", "CartPole-v1", *options.split()])
    assert said in capsys.readouterr().out
    assert configs[0].gamma == 0.5
    assert (configs[0] == jppo.Config.preset("CartPole-v1", gamma=0.5)) == is_preset


@pytest.mark.parametrize("words", ["--help", "train --help", "train CartPole-v1 --gama 1"])
def test_help_and_a_mistyped_option_do_not_wait_for_jax(words):
    command = [sys.executable, "-X", "importtime", "-m", "jppo", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == (0 if "help" in words else 2)
    assert "jppo.cli.commands" in done.stderr
    assert " jax" not in done.stderr


def test_the_help_begins_with_the_common_options_and_names_each_algorithm(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    common, further = capsys.readouterr().out.split("further options:")
    flags = re.findall(r"(?m)^  (--[\w-]+)", common)
    assert {"--out", "--seed", "--total-timesteps"} < set(flags)
    assert len(flags) < 15
    assert "  --dual-clip" in further
    assert {*commands.ALGORITHMS, "distill"} == set(jppo.algorithms.SHIPPED)
