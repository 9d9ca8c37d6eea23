import re
import shutil

import jax
import numpy as np
import pytest

import jppo
from jppo.math.trees import take
from jppo.sweeps.population import choose_parents, generation_scores, next_generation
from tests.toys import Toy, ToyParams, assert_close, assert_same, log_of, tiny

RANGES = {"learning_rate": (1e-4, 1.1e-2), "spo_eps": (0.01, 1)}
SPO = jppo.algorithms.spo()


def test_the_worst_quarter_copies_a_random_run_of_the_best_quarter():
    scores, rng = np.array([5.0, 1, 7, 3, 0, 6, 2, 4]), np.random.default_rng(0)
    parents = np.array([choose_parents(scores, 0.25, rng) for _ in range(200)])
    kept = [0, 2, 3, 5, 6, 7]
    assert (parents[:, kept] == kept).all()
    assert set(map(tuple, parents[:, [1, 4]].tolist())) == {(2, 2), (2, 5), (5, 2), (5, 5)}
    assert choose_parents(np.ones(4), 0.5, rng).tolist() == [0, 1, 2, 3]
    assert choose_parents(np.full(2, np.nan), 0.5, rng).tolist() == [0, 1]


def test_a_score_is_a_mean_over_episodes_and_a_diverged_run_is_the_worst():
    metrics = {
        "episode_return": np.array([[1.0, np.nan, 9], [5, np.nan, 9]]),
        "episodes": np.array([[3, 0, 1], [1, 0, 1]]),
        "policy_loss": np.array([[0, 0, 0], [0, 0, np.nan]]),
        "skipped_updates": np.array([[0, 0, 0], [1, 0, 4]]),
    }
    assert_same(
        generation_scores(metrics, "episode_return"), np.array([2, np.nan, -np.inf]), nan_ok=True
    )


def test_a_copy_takes_the_learner_and_keeps_its_own_key_and_environment():
    ppo = jppo.make_ppo(tiny(hidden_sizes=(4,)), env=Toy(), algorithm=SPO)

    def init(key, rate, scale):
        return ppo.init(key, ppo.hyperparams.replace(learning_rate=rate), ToyParams(9, scale))

    runs = jax.random.split(jax.random.key(0), 3), np.array([1e-2, 1, 1e-3]), np.arange(3.0)
    before = jax.device_get(jax.vmap(init)(*runs).learner)
    population, found = jppo.Population(every=1, ranges=RANGES), set()
    for seed in range(30):
        after = next_generation(
            population, before, np.array([0, 1, 0]), np.random.default_rng(seed)
        )
        assert_same(take(after, [0, 1]), take(before, [0, 1]))  # also outside their ranges
        assert_same(take(after.params, 2), take(before.params, 0))
        assert_same((after.key, after.env_params), (before.key, before.env_params))
        hp = after.hyperparams
        found.add((round(float(hp.learning_rate[2]), 6), round(float(hp.spo_eps[2]), 6)))
    assert found == {(rate, eps) for rate in (0.008, 0.011) for eps in (0.16, 0.25)}


@pytest.mark.slow
def test_a_population_logs_its_lineage_and_resumes_exactly(tmp_path):
    toy = Toy(terminated=lambda s: True, reward=lambda s, a: a == (s.secret > 0))
    config = tiny(total_timesteps=32 * 12, hidden_sizes=(4,), anneal_lr=False, num_devices=2)
    settings = jppo.grid({"learning_rate": [1e-4, 1e-3, 1e-2]})
    options = {"seeds": 1, "env": toy, "algorithm": SPO, "out": tmp_path, "progress": False}
    population = jppo.Population(every=90, ranges=RANGES)  # three updates
    saving = {"checkpoint_every": 32, "keep_checkpoints": 12}
    unbroken = jppo.run_sweep(config, settings, population=population, **saving, **options)
    log, metrics = log_of(tmp_path), unbroken.metrics

    copies = np.argwhere(metrics["parent"] != np.arange(3)[:, None])
    generations = metrics["episode_return"].reshape(3, 4, 3).mean(axis=2)[:, :3]
    after_unequal_scores = 3 + 3 * np.flatnonzero(np.ptp(generations, axis=0))
    assert sorted(copies[:, 1]) == after_unequal_scores.tolist()
    assert {3, 6} <= set(copies[:, 1])
    for run, update in copies:
        parent, returns = log[update]["parent"][run], metrics["episode_return"]
        scores = returns[:, update - 3 : update].mean(axis=1)
        assert (scores[run], scores[parent]) == (scores.min(), scores.max())
        change = metrics["spo_eps"][run, update] / metrics["spo_eps"][parent, update - 1]
        assert round(float(change), 4) in (0.8, 1.25)
    final = [label["learning_rate"] for label in unbroken.labels]
    assert_close(np.array(final), metrics["learning_rate"][:, -1], 1e-9)
    assert (tmp_path / "summary.csv").read_text().startswith("rank,run,learning_rate,spo_eps,iqm")

    with pytest.raises(ValueError, match="the population was"):
        jppo.run_sweep(config, settings, resume=True, **options)
    for step in range(32 * 3, 32 * 13, 32):  # back to the middle of a generation
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    stop = {"callback": lambda row: row["step"] == 32 * 6}  # and then to the end of one
    jppo.run_sweep(config, settings, population=population, resume=True, **stop, **options)
    resumed = jppo.run_sweep(config, settings, population=population, resume=True, **options)
    assert_same((resumed.state, resumed.metrics), (unbroken.state, metrics))
    assert log_of(tmp_path) == log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "seeds", "message"),
    [
        ({"ranges": ["learning_rate"]}, 2, "must map names to (lowest, highest)"),
        ({"ranges": {"gamma": (1, 0)}}, 2, "must map names to (lowest, highest)"),
        ({"fraction": 0.9}, 2, "at most 0.5"),
        ({"ranges": {"learning_rat": (0, 1)}}, 2, "Did you mean 'learning_rate'?"),
        ({"ranges": {"gamma": (0.5, 2)}}, 2, "gamma must be"),
        ({"ranges": {"entropy_coef": (0, 1)}}, 2, "has no effect if it is off, 0"),
        ({"every": 128}, 2, "would never copy a run"),
        ({"metric": "episode_retrun"}, 2, "Did you mean 'episode_return'?"),
        ({"metric": "eval_return"}, 2, "needs eval_every"),
        ({}, 1, "at least 2 runs"),
    ],
)
def test_mistakes(fields, seeds, message, tmp_path):
    def run():
        population = jppo.Population(**{"every": 32, "ranges": {"gamma": (0, 1)}} | fields)
        config = tiny(hidden_sizes=(), entropy_coef=0)
        jppo.run_sweep(config, seeds=seeds, env=Toy(), population=population, out=tmp_path / "run")

    with pytest.raises(ValueError, match=re.escape(message)):
        run()
    assert not (tmp_path / "run").exists()
