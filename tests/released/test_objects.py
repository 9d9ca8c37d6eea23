"""What a user's own program stored with a release loads, and is the same as it was then."""

import json
import pickle
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import serialization

import jppo
from jppo import cli, migrations
from jppo.migrations import FORMER_DEFAULTS
from tests.released import objects
from tests.released.checks import FIXTURES
from tests.toys import assert_close, assert_same

FOLDER = FIXTURES / "aabaea9" / "objects"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", objects.KINDS)
def test_a_pickled_result_and_a_serialized_state(name):
    config, result = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    fields, parts = objects.KINDS[name]
    assert vars(config) == vars(jppo.Config(**FORMER_DEFAULTS | fields))
    ppo = jppo.make_ppo(config, **parts())
    assert_close(np.array(objects.actions(ppo, result.state)), np.array(EXPECTED[name]))

    like = jax.eval_shape(ppo.init, jax.random.key(0))
    state = serialization.from_bytes(like, (FOLDER / f"{name}.msgpack").read_bytes())
    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert_same(state.learner.params, result.state.learner.params)
    if name != "team":  # whose state has gained arrays
        assert_same(state.collector, result.state.collector)
        assert jax.tree.structure(result.state.collector) == jax.tree.structure(like.collector)
        jax.eval_shape(ppo.train_step, result.state)


def test_a_waiting_moves_integer_info_was_a_float():
    path = ("open_moves", "move", "info", "level")
    stored, like = np.array([3.0], np.float32), jax.ShapeDtypeStruct((1,), np.int32)
    found = migrations.arrays({path: stored}, {("source", *path): like})
    assert [(k, x.dtype, x.item()) for k, x in found.items()] == [(("source", *path), np.int32, 3)]


@pytest.mark.slow
def test_a_pickle_loads_before_jppo_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__)"
    learner = b"cjppo.agent.learner\nLearner\n."
    found = subprocess.run([sys.executable, "-c", script], input=learner, capture_output=True)
    assert found.stdout.split() == [b"Learner"], found.stderr


@pytest.mark.parametrize(
    ("conventions", "env", "old"),
    [
        (None, "CartPole-v1", {}),
        (2, "envpool/Walk-v0", {}),
        (1, "CartPole-v1", {"prefer_channels_last": True, "read_masks": False}),
        (
            1,
            "envpool/Walk-v0",
            {"prefer_channels_last": True, "read_masks": False, "hide_privileged": False},
        ),
    ],
)
def test_a_config_that_holds_env_conventions(conventions, env, old, tmp_path):
    stored, meant = {"env": env, "env_conventions": conventions}, jppo.Config(env=env, **old)
    (path := tmp_path / "config.json").write_text(json.dumps(stored))
    assert jppo.load_config(path) == meant
    assert jppo.Config.of(stored) == meant
    offline = jppo.OfflineConfig.of(stored)
    assert offline.prefer_channels_last == meant.prefer_channels_last

    unpickled = object.__new__(jppo.OfflineConfig)
    unpickled.__setstate__((vars(offline) | stored, {"_asked": {"env_conventions": None}}))
    assert vars(unpickled.replace()) == vars(offline)


def test_a_program_that_passes_env_conventions_is_told_what_to_set(capsys):
    with pytest.raises(ValueError, match=r"'env_conventions'. Leave it out.+read_masks=False"):
        jppo.Config(env_conventions=1)
    with pytest.raises(ValueError, match=r"'env_conventions'. Leave it out"):
        jppo.Config.of({"env_conventions": 3})
    with pytest.raises(SystemExit):
        cli.main(["eval", "runs", "--gif", "a.gif"])
    assert "--video NAME.gif" in capsys.readouterr().err


@pytest.mark.slow
def test_a_command_with_named_algorithms_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    folder = shutil.copytree(FOLDER / "command", tmp_path / "run")
    assert_close(objects.last_row(folder, 64), EXPECTED["command"], 1e-4)

    # Its options need not be repeated, and the same algorithm may be given as an object.
    algorithm = jppo.combine(jppo.algorithms.kl_penalty(0.03), jppo.algorithms.rnd())
    for name in ("bare", "objects"):
        folder = shutil.copytree(FOLDER / "command", tmp_path / name)
        if name == "bare":
            cli.main(["train", "--out", str(folder), "--resume"])
        else:
            jppo.run(
                jppo.load_config(folder / "run.json"), out=folder, resume=True, algorithm=algorithm
            )
        record = json.loads((folder / "run.json").read_text())
        assert record["algorithm"]["hyperparams"] == algorithm.hyperparams
