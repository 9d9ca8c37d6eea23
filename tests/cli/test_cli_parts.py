"""`--algorithm`, `--env` and `--network`, and that a folder never causes an import."""

import json
import sys
import tomllib

import pytest

import jppo
from jppo import cli
from jppo.config import presets
from tests.toys import log_of

SIZES = "--total-timesteps 64 --num-envs 4 --num-steps 8 --num-minibatches 1 --num-epochs 1"
MODULE = """
import flax.linen as nn
import jppo
from tests.host_toys import HostWalk
from tests.toys import Dial, Walk, any_gain

class Short(Walk):
    def __init__(self, pay=0.0):
        self.pay = pay

    def step(self, key, state, action):
        return state, state, self.pay, False, False, {}

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x), nn.Dense(1)(x)

def constant():
    def loss(agent, minibatch, predictions):
        return 0 * predictions.entropy + agent.hyperparams.level

    return jppo.Algorithm(hyperparams={"level": 1}, policy_loss=loss)

def headed():
    return jppo.Algorithm(parts={"policy_head": nn.Dense(2, use_bias=False)})

def needy(size):
    pass

idle = jppo.OfflineAlgorithm(preprocess=lambda data: {}, step=lambda a, s, b, k: (s, {"idle": 1.0}))
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_module(monkeypatch, tmp_path):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MODULE)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def command(capsys):
    def run(words):
        assert cli.main(words.split()) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(words):
        with pytest.raises(SystemExit, match="2"):
            cli.main(words.split())
        return capsys.readouterr().err

    return run


@pytest.mark.slow
def test_own_parts_are_imported_only_when_they_are_typed(command, refusal, tmp_path):
    own = "--env mine:Short --network mine:Net --algorithm mine:constant"
    kwargs = '--env-kwargs {"pay":2,"max_episode_steps":4}'
    command(f"train {own} {kwargs} --hyperparam level=7 {SIZES} --out a")
    del sys.modules["mine"]

    flags = "--algorithm mine:constant --env mine:Short --network mine:Net"
    assert f"Add {flags}," in refusal("train --out a --resume")
    assert "add --network mine:Net" in refusal("eval a")
    assert "add --network mine:Net" in refusal("export a")
    assert "Add --algorithm mine:constant, or" in refusal("train CartPole-v1 --config a/run.json")
    command("plot a")
    assert "mine" not in sys.modules

    command(f"train --out a --resume --total-timesteps 96 {own}")
    rows = log_of(tmp_path / "a")
    assert [(row["policy_loss"], row["episode_return"]) for row in rows] == [(7, 8)] * 3
    assert "level was 7.0, and is 8.0" in refusal(
        f"train --out a --resume {own} --hyperparam level=8"
    )
    assert "--env module:name" in refusal("eval a --network mine:Net")
    assert (
        json.loads(command("eval a --network mine:Net --env mine:Short --json"))["mean_return"] == 8
    )


@pytest.mark.parametrize(
    ("options", "names", "kwargs", "own"),
    [
        ("--algorithm spo,rnd --hyperparam rnd-weight=2", "spo,rnd", {"rnd_weight": 2}, None),
        ('--algorithm rnd --algorithm-kwargs {"steps":2}', "rnd", {"steps": 2}, None),
        ("--config a.toml", "spo", {"spo_eps": 0.5}, None),
        ("--config a.toml --hyperparam spo_eps=1", "spo", {"spo_eps": 1}, None),
        ("--config a.toml --algorithm rnd,spo", "rnd,spo", {"spo_eps": 0.5}, None),
        ("--preset mine", "spo", {"spo_eps": 0.5}, None),
        ("--preset mine --algorithm rnd,spo", "rnd,spo", {"spo_eps": 0.5}, None),
        ("--preset mine --algorithm ppo", (), {}, None),
        ("--config a.toml --algorithm rnd", "rnd", {}, None),
        ("--config a.toml --algorithm ppo", (), {}, None),
        (
            "--config a.toml --algorithm mine:constant,rnd --hyperparam level=3",
            "spo",
            {"spo_eps": 0.5},
            ("unnamed+rnd", 3),
        ),
    ],
)
def test_shipped_algorithms_are_fields_of_the_config(
    command, monkeypatch, tmp_path, options, names, kwargs, own
):
    (tmp_path / "a.toml").write_text('algorithm = ["spo"]\nalgorithm_kwargs = {spo_eps = 0.5}')
    runs, preset = [], tomllib.loads((tmp_path / "a.toml").read_text())
    monkeypatch.setattr(presets, "_tuned", lambda: {"mine": preset})
    monkeypatch.setattr("jppo.cli.training.diagnose", lambda result: [])
    monkeypatch.setattr(
        "jppo.cli.training.start_run", lambda *args, **more: runs.append((*args, more))
    )
    command(f"train CartPole-v1 {options}")
    ((config, _, more),) = runs
    assert config == jppo.Config(env="CartPole-v1", algorithm=names, algorithm_kwargs=kwargs)
    given = more["algorithm"]
    assert (given and (given.name, given.hyperparams["level"])) == own


@pytest.mark.slow
def test_an_algorithm_of_ones_own_that_brings_a_part_is_typed_again(command, refusal):
    own = "--algorithm mine:headed"
    command(f"train CartPole-v1 {own} {SIZES} --hidden-sizes 4 --out a")
    del sys.modules["mine"]
    for words in ("eval a", "export a", "train CartPole-v1 --init-from a"):
        assert f"add {own}." in refusal(words)
    assert "algorithm that brought it" in refusal("distill a")
    assert "mine" not in sys.modules
    assert "over 2 greedy episodes" in command(f"eval a {own} --episodes 2 --greedy")


def test_gymnasium_is_not_made_to_import_what_a_folder_names(command, refusal, tmp_path):
    (tmp_path / "mine.py").write_text("")
    sys.path.append(str(tmp_path))
    name = "gymnasium/mine:CartPole-v1"
    command(f"train {name} {SIZES} --hidden-sizes 4 --out a")
    del sys.modules["mine"]
    for words in ("eval a", "record a --out a.npz", "train --out a --resume"):
        assert "never imports code that a folder names" in refusal(words)
    assert "never imports code" in refusal("train --config a/run.json")
    with pytest.raises(ValueError, match="never imports code"):
        jppo.evaluate("a")
    assert "mine" not in sys.modules
    assert "over 2 greedy episodes" in command(f"eval a --env {name} --episodes 2 --greedy")


@pytest.mark.slow
def test_shipped_names_resume_by_themselves_and_a_sweep_becomes_a_population(command, tmp_path):
    own = "--algorithm spo,rnd --hyperparam rnd-weight=2 --network gru --memory-size 4"
    population = "--vary spo_eps=0.1,0.2 --population-range spo_eps=0.01:1 --population-every 32"
    out = command(f"sweep CartPole-v1 {own} {population} --seeds 1 {SIZES} --out a")
    assert "population every 32 steps" in out
    command("sweep --out a --resume --total-timesteps 96")
    record = json.loads((tmp_path / "a/run.json").read_text())
    assert (record["algorithm"]["hyperparams"]["rnd_weight"], record["config"]["memory"]) == (
        2,
        "gru",
    )
    assert [len(row["parent"] + row["rnd_bonus"]) for row in log_of(tmp_path / "a")] == [4] * 3
    assert "greedy episodes" in command("eval a --run 1 --episodes 2 --network gru --greedy")
    assert "algorithm  spo+rnd" in command("train --config a/run.json --out b")
    assert json.loads((tmp_path / "b/run.json").read_text())["algorithm"] == record["algorithm"]


@pytest.mark.slow
def test_a_host_env_and_an_offline_learner_of_ones_own(command, tmp_path):
    command(f'train mine:HostWalk --env-kwargs {{"wild":false}} {SIZES} --out a')
    command("record a --env mine:HostWalk --episodes 3 --out a.npz")
    own = "--algorithm mine:idle --network mine:Net --env mine:Walk"
    command(f"offline a.npz {own} --gradient-steps 100 --eval-every 100 --out b")
    assert [(row["idle"], "eval_return" in row) for row in log_of(tmp_path / "b")] == [(1, True)]


@pytest.mark.slow
def test_a_randomizer_and_other_parameters(command, refusal, tmp_path):
    own, drawn = "--env mine:Dial", "--randomize mine:any_gain"
    command(f"train {own} {drawn} {SIZES} --hidden-sizes 4 --out a")
    assert 6 < log_of(tmp_path / "a")[-1]["episode_return"] < 9
    assert f"Add {drawn}," in refusal(f"train {own} --out a --resume")
    assert f"Add {drawn}, or --randomize none" in refusal(f"train {own} --config a/run.json")

    def score(options):
        return json.loads(command(f"eval a {own} --json --episodes 2 {options}"))["mean_return"]

    assert (score(""), score('--env-params {"gain":2}')) == (3, 6)
    assert 6 < score(drawn) < 9


@pytest.mark.slow
def test_env_params_go_on_to_a_resume_a_repeat_and_a_student(command, refusal, tmp_path):
    own = "--env mine:Dial"
    command(f'train {own} --env-params {{"gain":4}} {SIZES} --hidden-sizes 4 --out a')
    command(f"train {own} --out a --resume --total-timesteps 96")
    command(f"train {own} --config a/run.json --out b")
    command(f"distill a {own} --out c")
    assert [log_of(tmp_path / name)[-1]["episode_return"] for name in "abc"] == [12] * 3
    assert json.loads(command(f"eval c {own} --json"))["mean_return"] == 12
    assert "a sweep does not take" in refusal(f"sweep {own} --config a/run.json")


@pytest.mark.slow
def test_a_student_is_distilled_fine_tuned_resumed_and_filmed(command, refusal, tmp_path):
    command(f"train CartPole-v1 --preset none {SIZES} --hidden-sizes 4 --out teacher")
    student = "distill teacher --actor-obs 0,2 --memory gru --memory-size 4 --out student"
    assert "Fine-tuning" in command(f"{student} --finetune-steps 96")
    assert [row["warming_up"] for row in log_of(tmp_path / "student/finetuned")] == [1, 0, 0]
    config = jppo.load_policy("student/finetuned").model.config
    assert (config.actor_obs, config.memory, config.hidden_sizes) == (("0", "2"), "gru", (4,))

    assert "one of `jppo distill`" in refusal("train --out student --resume")
    command("distill teacher --out student --resume --finetune-steps 128")
    command("train --out student/finetuned --resume --total-timesteps 160")
    assert len(log_of(tmp_path / "student/finetuned")) == 5
    longer = "--resume --total-timesteps 96 --finetune-steps 160"
    assert "Move that folder" in refusal(f"distill teacher --out student {longer}")
    assert "the teacher's folder" in refusal("distill teacher --out teacher")
    assert "give --out" in refusal("distill teacher --finetune-steps 64")
    command("eval student --video a.mp4 --episodes 1")
    assert (tmp_path / "a.mp4").read_bytes()[4:8] == b"ftyp"


def test_options_go_on_top_of_a_converted_config(command, tmp_path):
    entry = "CartPole-v1: {n_timesteps: 64, n_steps: 16, n_envs: 2, batch_size: 32, gamma: 0.5}"
    (tmp_path / "ppo.yml").write_text(entry)
    command("train CartPole-v1 --from-sb3 ppo.yml --num-epochs 1 --hidden-sizes 4 --out a")
    config = json.loads((tmp_path / "a/run.json").read_text())["config"]
    assert (config["gamma"], config["num_epochs"], config["learning_rate"]) == (0.5, 1, 3e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train CartPole-v1 --algorithm spoo", "Did you mean 'spo'?"),
        ("train CartPole-v1 --algorithm spo,kl_penalty", "can't be combined"),
        ("train CartPole-v1 --algorithm mine:constat", "Did you mean 'constant'?"),
        ("train CartPole-v1 --algorithm mine.py:constant", "Write mine without .py"),
        ("train CartPole-v1 --algorithm yours:constant", "there is no module yours"),
        ("train CartPole-v1 --algorithm mine:needy", "missing a required argument: 'size'"),
        ("train CartPole-v1 --algorithm mine:Net", "must be a jppo.Algorithm"),
        ("train CartPole-v1 --algorithm spo --hyperparam eps=1", "Did you mean 'spo_eps'?"),
        ("train CartPole-v1 --algorithm spo --hyperparam spo_eps=x", "spo_eps must be a finite"),
        ("train CartPole-v1 --hyperparam gamma=1", "PPO's own are options"),
        ("train CartPole-v1 --network lsmt", "Did you mean 'lstm'?"),
        ("train CartPole-v1 --network gru --memory lstm", "Give only one"),
        ("train CartPole-v1 --algorithm distill", "Use `jppo distill TEACHER`"),
        ("train CartPole-v1 --randomize", "comes with no randomizer"),
        ("train CartPole-v1 --randomize mass", "takes module:name"),
        ("train CartPole-v1 --from-brax", "Only a playground/ task"),
        ("train CartPole-v1 --entry CartPole-v1", "needs --from-sb3"),
        ("sweep CartPole-v1 --population-every 9", "needs --population-range"),
        ("sweep CartPole-v1 --population-range gamma=1", "(lowest, highest)"),
    ],
)
def test_mistakes(refusal, words, message):
    assert message in refusal(words)
