"""An experiment does what is missing, and each of its runs is the one that `run` would train."""

import json
import shutil

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.experiments.manifest import Manifest
from jppo.experiments.matching import Matcher
from jppo.experiments.specs import resolve
from jppo.runs.options import RunOptions
from jppo.runs.storage.folder import Folder
from tests.host_toys import HostWalk
from tests.toys import Toy, assert_close, assert_same, log_of, tiny

ENV = Toy(reward=lambda state, action: action * state.secret, limit=3)
CONFIG = tiny(env="CartPole-v1", hidden_sizes=(8,))


def experiment(out, settings=({},), config=CONFIG, seeds=2, **options):
    options = {"env": ENV, "executor": "here", "progress": False} | options
    return jppo.run_experiment(config, settings, seeds=seeds, out=out, **options)


def plan(capsys, out, *arguments, **options):
    """The lines before the table of jobs, and the runs of each job."""
    assert experiment(out, *arguments, dry_run=True, **options) is None
    text, _, table = capsys.readouterr().out.partition("job  runs")
    return text, [int(line.split()[1]) for line in table.splitlines()[1:]]


@pytest.mark.slow
def test_each_run_is_one_that_could_have_trained_alone(tmp_path):
    values = {"learning_rate": [1e-3, 1e-2], "spo_eps": [0.1], "env.scale": [2.0, 3.0]}
    settings = [x | {"algorithm": "spo"} for x in jppo.grid(values)]
    settings[-1]["spo_eps"] = 0.3
    table = experiment(tmp_path / "study", settings, seeds=[7], eval_every=64, eval_episodes=2)
    assert [*table.columns[:9]] == [
        *("run", "env", "algorithm", "seed", "learning_rate", "spo_eps", "env.scale"),
        *("step", "seconds"),
    ]
    assert (len(table), {*table.status}, {*table.goal}) == (16, {"done"}, {"eval_return"})
    assert {*table.env} == {"Toy"}
    assert table.equals(jppo.load_runs(tmp_path / "study"))
    assert not [*(tmp_path / "study/batches").iterdir()]

    folder, own = Folder(table.run.iloc[-1]).path, {"env": ENV, "env_params": {"scale": 3.0}}
    config = CONFIG.replace(
        env=None, learning_rate=1e-2, algorithm="spo", algorithm_kwargs={"spo_eps": 0.3}
    )
    alone = jppo.run(config, 7, tmp_path / "alone", eval_every=64, eval_episodes=2, **own)
    assert_close(jppo.load_policy(folder).params, alone.policy.params)
    assert_close(table["logged/learning_rate"].to_numpy()[-4:], alone.metrics["learning_rate"])
    assert jppo.load_config(folder / "run.json") == jppo.load_config(tmp_path / "alone/run.json")
    assert jppo.load_policy(folder, checkpoint="best").steps.low > 0
    longer = config.replace(total_timesteps=192)
    resumed = [jppo.run(longer, out=x, resume=True, **own) for x in (folder, tmp_path / "alone")]
    assert_close(resumed[0].metrics, resumed[1].metrics, nan_ok=True)


@pytest.mark.slow
def test_a_call_trains_only_what_is_missing_or_changed(tmp_path, capsys):
    rates = jppo.grid({"learning_rate": [CONFIG.learning_rate, 1e-2]})
    assert plan(capsys, tmp_path / "a", [*rates, {"num_epochs": 1}, rates[0]])[1] == [4, 2]
    assert plan(capsys, tmp_path / "a", rates, runs_per_job=3)[1] == [2, 2]
    assert not (tmp_path / "a").exists()
    first = experiment(tmp_path, [{}])
    assert plan(capsys, tmp_path, [{}]) == (f"All 2 runs in {tmp_path} are done.\n", [])
    assert plan(capsys, tmp_path, rates, seeds=3)[1] == [4]  # the first rate is the config's own

    assert (
        "gamma was 0.995, and is 0.5" in plan(capsys, tmp_path, [{}], CONFIG.replace(gamma=0.5))[0]
    )
    assert "eval_every was None" in plan(capsys, tmp_path, eval_every=32)[0]
    other = Toy(reward=lambda state, action: -action * state.secret, limit=3)
    text, jobs = plan(capsys, tmp_path, env=other)
    assert ("the code of env._reward differs" in text, jobs) == (True, [2])
    assert plan(capsys, tmp_path, env=other, allow_changes="env")[1] == []

    changed = experiment(tmp_path, config=CONFIG.replace(gamma=0.5))
    assert len({*changed.run}) == 2
    assert not {*changed.run} & {*first.run}
    assert experiment(tmp_path, callback=pytest.fail).equals(first)  # whose runs were kept
    shutil.rmtree(first.run[0])
    assert {*jppo.load_runs(tmp_path).status} == {"done", "missing"}
    assert plan(capsys, tmp_path)[1] == [1]


def test_other_first_weights_are_another_setting_and_replace_each_namesake(tmp_path):
    def match(manifest, *weights):
        settings = [{"network": equinox.nn.Linear(2, 2, key=jax.random.key(x))} for x in weights]
        specs = [resolve(CONFIG, setting, {}) for setting in settings]
        Matcher(manifest, tmp_path, RunOptions()).match(specs, [0])
        return [entry.is_current for entry in manifest.settings]

    manifest = Manifest()
    assert match(manifest, 0, 1) == match(manifest, 1, 0) == [True, True]
    assert match(manifest, 2) == [False, False, True]


@pytest.mark.slow
def test_a_batch_that_was_cut_goes_on_as_it_was(tmp_path, capsys):
    rows = []
    cut = experiment(tmp_path / "a", callback=lambda row: rows.append(row) or row["step"] == 64)
    assert ({*cut.status}, [*cut.step]) == ({"unfinished"}, [32, 64] * 2)
    assert [(row["run"], row["entropy"]) for row in rows[::2]] == [
        *zip(cut.run[:2], cut.entropy[:2], strict=True)
    ]
    assert plan(capsys, tmp_path / "a", seeds=[1, 2, 3, 4])[1] == [2, 3]
    resumed, unbroken = experiment(tmp_path / "a"), experiment(tmp_path / "b")
    assert resumed.drop(columns=["run", "seconds"]).equals(
        unbroken.drop(columns=["run", "seconds"])
    )
    assert_same(*(jppo.load_policy(x.run.iloc[-1]).params for x in (resumed, unbroken)))
    assert [*resumed.seconds[:2]] == [*cut.seconds[:2]]
    assert (np.diff(resumed.seconds[:4]) > 0).all()


@pytest.mark.slow
def test_a_failure_is_reported_and_tried_again_and_the_others_go_on(tmp_path):
    def prepare(agent, rollout, key):
        factor = jnp.where(agent.hyperparams.poison > 0, jnp.nan, 1)
        return rollout.replace(rewards=factor * rollout.rewards), agent.extras, {}

    def robot():
        return HostWalk(fail_at=None if (tmp_path / "plugged").exists() else 12)

    own = jppo.Algorithm(name="own", hyperparams={"poison": 0}, prepare=prepare)
    settings = [{"env": robot}, *jppo.grid({"algorithm": [own], "poison": [0, 1]})]
    with pytest.warns(UserWarning, match="1 of 3 runs have failed.+unplugged|not finite"):
        table = experiment(tmp_path / "study", settings, seeds=1).groupby("run", sort=False).last()
    assert [*table.status] == ["failed", "done", "diverged"]
    assert "OSError: the robot is unplugged" in table.error.iloc[0]
    (tmp_path / "plugged").touch()
    again = experiment(tmp_path / "study", settings, seeds=1).groupby("run", sort=False).last()
    assert ([*again.status], [*again.step]) == (["done", "done", "diverged"], [128] * 3)
    assert [row["step"] for row in log_of(Folder(again.index[0]).path)] == [32, 64, 96, 128]


@pytest.mark.parametrize(
    ("setting", "options", "message"),
    [
        ({"num_epoch": 1}, {}, "setting num_epoch=1: Unknown name.+Did you mean 'num_epochs'"),
        ({"num_minibatches": 5}, {}, "setting num_minibatches=5: "),
        ({"algorithm": "spoo"}, {}, "Did you mean 'spo'"),
        ({"algorithm": "spo", "spo_eps": -1}, {}, "spo_eps must be"),
        ({"algorithm": "gsde"}, {}, "setting algorithm=gsde: .*Box"),
        ({"env": "CartPol-v1"}, {}, "Did you mean 'CartPole-v1'"),
        ({"env.size": 1}, {}, "setting env.size=1: Unknown"),
        ({"seed": 1}, {}, "has no seed"),
        ({}, {"eval_evry": 1}, "Did you mean 'eval_every'"),
        ({}, {"executor": "slurmm"}, "Did you mean 'slurm'"),
        ({}, {"executor": {"local": {"job": 1}}}, "Did you mean 'jobs'"),
    ],
)
def test_a_mistake_in_any_setting_shows_before_anything_is_written(
    tmp_path, setting, options, message
):
    with pytest.raises(jppo.InputError, match=message):
        experiment(tmp_path / "study", [setting, {}], **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_names_stay_within_the_folder_and_apart(tmp_path):
    names = ["../../up", "A", "a", "batches", "", "名前"]
    settings = [{"method": name, "gamma": i / 10} for i, name in enumerate(names)]
    table = experiment(tmp_path / "study", settings, seeds=1)
    assert [*table.method.unique()] == names
    folders = [Folder(run).path.parent for run in table.run.unique()]
    assert {x.parent for x in folders} == {tmp_path / "study"}
    assert len({x.name.lower() for x in folders} - {"batches"}) == len(names)

    path = tmp_path / "study/experiment.json"
    stored = json.loads(path.read_text())
    stored["settings"][0]["folder"] = "../elsewhere"
    path.write_text(json.dumps(stored))
    with pytest.raises(jppo.InputError, match="is damaged"):
        experiment(tmp_path / "study", settings, seeds=1)


def test_a_batch_keeps_within_the_memory(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JPPO_MEMORY_GB", "0.02")
    jobs = plan(capsys, tmp_path, config=CONFIG.replace(hidden_sizes=(256, 256)), seeds=12)[1]
    assert (sum(jobs), max(jobs)) == (12, 2)  # each run has 1.6 MB of weights and moments
