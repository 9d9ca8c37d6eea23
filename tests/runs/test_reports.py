"""Numbers that are reported are true, and different settings are never merged or shown alike."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.runs import figures
from jppo.runs.history import MetricHistory
from jppo.runs.progress import Progress
from jppo.runs.storage.tensorboard import TensorBoard
from jppo.sweeps.labels import runs_by_setting
from tests.runs.test_run import scalars
from tests.toys import Toy, ToyParams, assert_close, tiny


@pytest.mark.slow
def test_a_sweep_without_labels_is_told_apart_by_what_varies_and_compiles_once(caplog):
    config = tiny(num_devices=1)
    sweep, keys = jppo.make_sweep(config, env=Toy()), jax.random.split(jax.random.key(0), 4)
    params = ToyParams(max_steps_in_episode=2, scale=jnp.array([1.0, 1, 1, 3]))
    with jax.log_compiles():
        for rate in (1e-2, 1e-3, 0.10001):
            rates = config.hyperparams.replace(learning_rate=[0.1, 0.1, rate, rate])
            result = sweep(keys, rates, params)
    assert caplog.text.count("Finished XLA compilation of jit(init)") == 1

    assert [text.get_text() for text in jppo.plot(result).legends[0].get_texts()] == [
        "learning_rate=0.1, env.scale=1 (2 seeds)",
        "learning_rate=0.10001, env.scale=1",
        "learning_rate=0.10001, env.scale=3",
    ]
    table = jppo.summarize(result)
    assert [(row["env.scale"], row["iqm"], row["seeds"]) for row in table.rows] == [
        (3, 6, 1),
        (1, 2, 2),
        (1, 2, 1),
    ]
    assert [line.split()[1] for line in str(table).splitlines()[1:]] == [
        "0.10001",
        "0.1",
        "0.10001",
    ]


@pytest.mark.parametrize("count", [40, 41, 300])
def test_no_two_curves_look_alike(count):
    assert len({repr(figures.line_style(i, count)) for i in range(count)}) == count


def summary_of(labels, returns, episodes):
    config = SimpleNamespace(num_updates=len(returns))
    model = SimpleNamespace(env=SimpleNamespace(in_turns=False, team=None), costs=())
    job = SimpleNamespace(config=config, model=model, steps_per_update=1, labels=labels)
    progress = Progress(job, visible=False)
    progress.begin(0)
    history = MetricHistory({"episode_return": np.array(returns), "episodes": np.array(episodes)})
    return progress._news(history), progress.summary(history)


def test_a_sweeps_headline_counts_runs_alike_and_keeps_settings_apart():
    seeds = [{"seed": 0}, {"seed": 1}]
    assert summary_of(seeds, [[10.0, 500]], [[50, 1]])[0] == "return 255.0"
    settings = [{"gamma": 0.5, "seed": 0}, {"gamma": 0.9, "seed": 0}]
    news, summary = summary_of(settings, [[10.0, 500]], [[50, 1]])
    assert news == "return 10.0 to 500.0 over 2 settings"
    assert summary.endswith("10.0 to 500.0 over 2 settings")


def test_progress_keeps_the_last_known_return():
    news, summary = summary_of(None, [5.0, 70, np.nan, np.nan], [1, 1, 0, 0])
    assert news == "return 70.0"
    assert summary.endswith("No episode ended in the last 5%. The last known return: 70.0")


def test_tensorboard_has_a_curve_for_each_setting(tmp_path):
    labels = [{"../g": gamma, "seed": seed} for gamma in (0.5, 0.9) for seed in (0, 1)]
    board = TensorBoard(tmp_path, 0, runs_by_setting(labels))
    board.write([{"step": 8, "entropy": [1.0, 3, 10, np.nan]}])
    board.close()
    assert {path.name: scalars(path, "entropy") for path in tmp_path.iterdir()} == {
        "0 .._g=0.5": [(8, 2)],
        "1 .._g=0.9": [(8, 10)],
    }


def test_info_for_each_episode_spans_rollouts_and_a_resume(tmp_path):
    env = Toy(limit=12, info=lambda s, action: {"time": s.time})
    config = tiny(info_keys=("time", "time:sum", "time:last"), total_timesteps=96, num_devices=2)
    jppo.run(config, out=tmp_path, env=env, callback=lambda row: True)
    metrics = jppo.run(config, out=tmp_path, env=env, resume=True).metrics
    assert_close(metrics["episode_sum/time"], np.array([np.nan, 78, 78]), nan_ok=True)
    assert_close(metrics["episode_last/time"], np.array([np.nan, 12, 12]), nan_ok=True)
    assert metrics["info/time"][0] == 4.5
