import errno
import json
import os
import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest

import jppo
from jppo.runs.storage import files
from tests.released import randomness
from tests.runs.conftest import CONFIG
from tests.toys import Toy, assert_close, assert_same, differ, log_of, saved_steps, tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, finished):
    for path in (finished / "checkpoints/384/state").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-9])
    with (finished / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4')
    with pytest.warns(UserWarning, match=r"384 is damaged.+Using that of step 320"):
        result = jppo.run(CONFIG, out=finished, resume=True)
    assert_same(result.state, unbroken[0].state)
    assert log_of(finished) == log_of(unbroken[1])
    assert len(list(finished.glob("checkpoints/damaged-384-*/384"))) == 1


def test_a_finished_run_is_left_alone_or_made_longer(unbroken, finished):
    before = contents(finished)
    assert_same(jppo.run(CONFIG, out=finished, resume=True).state, unbroken[0].state)
    assert contents(finished) == before

    result = jppo.run(CONFIG.replace(total_timesteps=512), out=finished, resume=True)
    rows = log_of(finished)
    assert (len(rows), rows[:12]) == (16, log_of(unbroken[1]))
    assert saved_steps(finished)[-2:] == [448, 512]  # at the interval that it had
    scale = unbroken[0].state.learner.lr_scale
    assert_close(result.metrics["learning_rate"][12], 3e-3 * scale * (1 - 384 / 512), 1e-7)
    assert json.loads((finished / "run.json").read_text())["config"]["total_timesteps"] == 512


def test_another_config_is_refused_with_the_fields_that_differ(finished):
    before = contents(finished)
    other = CONFIG.replace(gamma=0.5, total_timesteps=128)
    message = (
        "total_timesteps was 384, and is 128; gamma was 0.995, and is 0.5; seed was 3, and is 4"
    )
    with pytest.raises(ValueError, match=message):
        jppo.run(other, 4, finished, resume=True)
    assert contents(finished) == before


def test_a_run_is_replaced_only_when_asked_and_other_files_never(finished):
    (finished / "notes.txt").write_text("mine")
    before = contents(finished)
    with pytest.raises(ValueError, match=r"holds a run.+--resume.+--overwrite"):
        jppo.run(tiny(), out=finished, env=Toy())
    with (
        filelock.FileLock(finished / ".lock"),
        pytest.raises(ValueError, match="Another run is writing"),
    ):
        jppo.run(tiny(), out=finished, env=Toy(), overwrite=True)
    assert contents(finished) == before

    jppo.run(tiny(), out=finished, env=Toy(), overwrite=True)
    assert (len(log_of(finished)), saved_steps(finished)) == (4, [128])
    assert (finished / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "checkpoints/384/checkpoint.json"])
def test_a_newer_format_says_so(finished, name):
    path = finished / name
    path.write_text(json.dumps({"format": 2, "all else": "unknown"}))
    with pytest.raises(ValueError, match="has format 2, from a newer jppo"):
        jppo.load_policy(finished)


def test_a_full_disk_ends_the_run_and_keeps_the_last_checkpoint(unbroken, finished, monkeypatch):
    shutil.rmtree(finished / "checkpoints/384")
    write = files.write_json

    def write_until_full(path, value):
        if path.name == "checkpoint.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, value)

    monkeypatch.setattr(files, "write_json", write_until_full)
    with pytest.raises(OSError, match=r"No space left.+step 320 is kept.+resume"):
        jppo.run(CONFIG, out=finished, resume=True)
    assert sorted(p.name for p in (finished / "checkpoints").iterdir())[-2:] == ["256", "320"]
    assert not list(finished.glob("checkpoints/.*"))


def test_weights_start_a_new_run(unbroken, tmp_path):
    source, folder = unbroken
    result = jppo.run(CONFIG.replace(learning_rate=0, total_timesteps=32), 1, init_from=folder)
    assert_same(result.state.learner.params, source.state.learner.params)
    assert int(result.state.learner.steps) == 32
    assert int(result.state.learner.statistics.obs.count) == 384 + 32
    with pytest.raises(ValueError, match=r"another network. Set hidden_sizes=\(8,\)"):
        jppo.run(CONFIG.replace(hidden_sizes=(9,)), out=tmp_path / "new", init_from=folder)
    with pytest.raises(
        ValueError, match=r"does not fit the network: its learner.params.+ has shape"
    ):
        jppo.run(CONFIG.replace(env="Acrobot-v1"), out=tmp_path / "new", init_from=folder)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_checkpoint_of_four_devices_loads_on_one(tmp_path):
    config = tiny(env="CartPole-v1", num_devices=4, normalize_obs=True)
    first = jppo.run(config, out=tmp_path)
    again = jppo.run(config.replace(num_devices=1), out=tmp_path, resume=True)
    assert len(first.state.collector.obs.devices()) == 4
    assert len(again.state.collector.obs.devices()) == 1
    assert_same(again.state, first.state)
    longer = jppo.run(
        config.replace(num_devices=None, total_timesteps=160), out=tmp_path, resume=True
    )
    assert (longer.config.num_devices, int(longer.state.learner.steps)) == (1, 160)


@pytest.mark.slow
def test_a_sweep_stops_and_resumes_on_other_devices(tmp_path):
    config = tiny(env="CartPole-v1", num_devices=2)
    settings = jppo.grid({"env.max_steps_in_episode": [2, 3, 4], "learning_rate": [1e-2]})
    options = {"seeds": [7], "out": tmp_path, "eval_every": 64, "eval_episodes": 2}
    jppo.run_sweep(config, settings, callback=lambda row: row["step"] == 64, **options)
    result = jppo.run_sweep(config.replace(num_devices=1), settings, resume=True, **options)

    plan = jppo.plan_sweep(config, settings, seeds=[7])
    expected = jax.jit(jppo.make_sweep(config))(plan.keys, plan.hyperparams, plan.env_params)
    assert_close(result.state.learner.params, expected.state.learner.params)
    assert_close(result.metrics["entropy"], expected.metrics["entropy"])
    assert [row.get("eval_return") for row in log_of(tmp_path)] == [None, [2, 3, 4]] * 2

    policy = jppo.load_policy(tmp_path, run=1)
    assert_same(policy.params, jax.tree.map(lambda x: x[1], result.state.learner.params))
    assert jppo.evaluate(policy, 2).mean_length == 3
    with pytest.raises(ValueError, match=r"say which of its runs.+from 0 to 2"):
        jppo.load_policy(tmp_path)


def test_format_1_still_opens(tmp_path, monkeypatch):
    randomness.install(monkeypatch)
    """The fixture is never made again: it stands for what users have stored."""
    folder = shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run")
    expected = json.loads((FIXTURES / "run-format-1.json").read_text())
    policy, history, actions = jppo.load_policy(folder), None, []
    for obs in np.float32(expected["observations"]):
        action, history = policy.act(obs, history)
        actions.append(action)
    assert_close(np.array(actions), np.array(expected["actions"]))

    config = jppo.load_config(folder / "run.json")
    stored = jppo.run(config, out=folder, resume=True, callback=lambda row: True)
    assert int(stored.state.learner.steps) == 96
    assert differ(stored.policy.params, policy.params)
    for name, value in expected["next_update"].items():
        assert_close(stored.metrics[name][-1], value, 1e-4)


def test_a_mistyped_length_can_be_taken_back_but_not_below_what_is_done(finished):
    def resume(steps):
        longer = CONFIG.replace(total_timesteps=steps)
        return jppo.run(longer, out=finished, resume=True, callback=lambda row: True)

    resume(10**9)
    with pytest.raises(ValueError, match="is at step 416, past 384"):
        resume(384)
    assert int(resume(416).state.learner.steps) == 416


def test_what_another_program_wrote_is_never_removed(tmp_path, finished):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(ValueError, match=r"no run.json says that jppo wrote it"):
        jppo.run(tiny(), out=tmp_path, env=Toy(), overwrite=True)
    with pytest.raises(ValueError, match="would remove the weights"):
        jppo.run(CONFIG, out=finished, init_from=finished, overwrite=True)
