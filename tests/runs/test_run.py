import json
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import jppo
from jppo.runs import loop
from tests.runs.conftest import CONFIG
from tests.toys import Toy, Walk, assert_same, log_of, saved_steps, tiny


def test_it_is_make_train_bit_for_bit(unbroken):
    result, _ = unbroken
    expected = jax.jit(jppo.make_train(CONFIG))(jax.random.key(3))
    assert_same((result.state, result.metrics), (expected.state, expected.metrics))


def test_the_log_has_a_line_of_strict_json_for_each_update(unbroken):
    result, folder = unbroken
    rows = log_of(folder)
    assert [row["step"] for row in rows] == list(range(32, 385, 32))
    assert rows[0]["episode_return"] is None  # no episode is that short
    for name, column in result.metrics.items():
        assert_same(
            np.array([row[name] for row in rows], float), column, nan_ok=name.startswith("episode_")
        )


def test_the_record_has_every_resolved_field_the_seed_and_the_versions(unbroken):
    record = json.loads((unbroken[1] / "run.json").read_text())
    assert jppo.Config(**record["config"]) == jppo.make_ppo(CONFIG).config
    assert record["config"]["chunk_length"] == 8
    assert (record["format"], record["seed"], record["versions"]["jax"]) == (1, 3, jax.__version__)


@pytest.mark.slow
def test_watching_changes_nothing_and_the_update_compiles_once(unbroken, tmp_path, caplog):
    jax.clear_caches()
    rows = []
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result = jppo.run(
            CONFIG,
            3,
            tmp_path,
            callback=rows.append,
            eval_every=150,
            eval_episodes=2,
            tensorboard=True,
        )
    assert_same(result.state, unbroken[0].state)
    assert (
        caplog.text.count("Compiling jit(chunk)") == caplog.text.count("Compiling jit(score)") == 1
    )
    assert [row["step"] for row in rows if "eval_return" in row] == [160, 320, 384]
    assert [row.get("eval_return") for row in rows] == [
        row.get("eval_return") for row in log_of(tmp_path)
    ]
    assert np.flatnonzero(~np.isnan(result.metrics["eval_return"])).tolist() == [4, 9, 11]
    assert scalars(tmp_path / "tensorboard", "entropy") == [
        (row["step"], row["entropy"]) for row in rows
    ]


def scalars(folder, tag):
    (path,) = folder.iterdir()
    data, found = path.read_bytes(), []
    while data:  # a length, its checksum, an event, and its checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return found


def test_a_callback_stops_the_run_at_its_very_update(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_PER_SEGMENT", (1e9, 1e9))  # segments of 1, 4 and 7 updates
    stopped = jppo.run(CONFIG, 3, tmp_path, callback=lambda row: np.int32(row["step"]) == 224)
    assert (int(stopped.state.learner.steps), saved_steps(tmp_path)) == (224, [224])
    assert log_of(tmp_path) == log_of(unbroken[1])[:7]

    # Only True stops it, and not whatever else a logger returns.
    resumed = jppo.run(CONFIG, out=tmp_path, resume=True, callback=lambda row: row["step"])
    assert_same((resumed.state, resumed.metrics), (unbroken[0].state, unbroken[0].metrics))
    assert log_of(tmp_path) == log_of(unbroken[1])


def test_a_callback_that_raises_loses_nothing(tmp_path):
    def offline_logger(row):
        if row["step"] > 32:
            raise ConnectionError("no network")

    with pytest.raises(ConnectionError, match="checkpoint of step 32 is kept"):
        jppo.run(tiny(), out=tmp_path, env=Toy(), callback=offline_logger)
    assert [row["step"] for row in log_of(tmp_path)] == saved_steps(tmp_path) == [32]


class Fading(Walk):
    """After 20 steps its rewards overflow the loss, for good. Its state holds a typed key, too."""

    max_episode_steps = None

    def reset(self, key):
        return jnp.zeros(2), (0, key)

    def step(self, key, state, action):
        reward = jnp.where(state[0] < 20, 1.0 * action, 3e38)
        return jnp.zeros(2), (state[0] + 1, key), reward, False, False, {}


def test_a_run_that_stays_non_finite_ends_and_keeps_its_last_good_checkpoint(tmp_path):
    options = {"out": tmp_path, "env": Fading(), "checkpoint_every": 1, "keep_checkpoints": 1}
    for resume in (False, True):
        with pytest.raises(
            FloatingPointError, match=r"last 10 updates, up to step 384.+step 64 is kept"
        ):
            jppo.run(tiny(total_timesteps=3200), resume=resume, **options)
        assert saved_steps(tmp_path) == [64]
        assert [row["policy_loss"] is None for row in log_of(tmp_path)] == [False] * 2 + [True] * 10


def test_a_few_skipped_steps_get_a_warning():
    with pytest.warns(UserWarning, match="8 gradient steps were not finite"):
        result = jppo.run(tiny(), env=Fading(), progress=False)
    assert math.isfinite(result.metrics["policy_loss"][1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "resume needs a folder"),
        ({"checkpoint_every": 10}, "checkpoint_every needs a folder"),
        ({"out": "x", "resume": True, "overwrite": True}, "Choose one"),
        ({"eval_episodes": 3}, "no effect without eval_every"),
        ({"eval_evry": 3}, "Did you mean 'eval_every'"),
        ({"eval_every": 0}, "eval_every must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"callback": []}, "callback must be a function"),
        ({"out": ""}, "must be a path"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        jppo.run(CONFIG, **options)
