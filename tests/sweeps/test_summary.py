import csv
import io

import numpy as np
import pytest
from scipy import stats

import jppo
from jppo.sweeps.summary import iqm_with_interval


def result_of(returns, episodes=None, skipped=None):
    returns = np.array(returns, float)
    metrics = {
        "episode_return": returns,
        "episodes": np.isfinite(returns) * 1 if episodes is None else np.array(episodes),
        "skipped_updates": np.zeros_like(returns) if skipped is None else np.array(skipped),
    }
    return jppo.Result(state=None, metrics=metrics)


@pytest.mark.parametrize("count", [5, 8, 30])
def test_the_iqm_and_its_interval_agree_with_scipy(count):
    def iqm(x, axis=-1):
        return stats.trim_mean(x, 0.25, axis)

    scores = np.random.default_rng(count).normal(size=count)
    ours, low, high = iqm_with_interval(scores)
    theirs = stats.bootstrap((scores,), iqm, method="percentile", rng=0).confidence_interval
    assert ours == pytest.approx(iqm(scores))
    assert (low, high) == pytest.approx(theirs, abs=0.1 * (theirs.high - theirs.low))


def test_a_score_weighs_episodes_alike():
    result = result_of([[0, 0, 10, 20], [0, 7, np.nan, np.nan]], [[9, 9, 3, 1], [1, 1, 0, 0]])
    assert jppo.summarize(result, last=0.5).scores.tolist() == [12.5, 7]


def test_settings_are_ranked_and_a_run_without_a_score_is_the_worst():
    result = result_of([[1], [2], [3], [100], [4], [5], [6], [np.nan]], skipped=np.eye(8)[:, 7:])
    labels = [{"gamma": gamma, "seed": seed} for gamma in (0.5, 0.9) for seed in range(4)]
    summary = jppo.summarize(result, labels)
    assert [(r["gamma"], r["iqm"], r["seeds"], r["diverged"]) for r in summary.rows] == [
        (0.9, 4.5, 4, 1),
        (0.5, 2.5, 4, 0),
    ]
    assert str(summary).splitlines()[:2] == [
        "rank  gamma  iqm   low  high  seeds  diverged",
        "   1    0.9  4.5  -inf     6      4         1",
    ]


def test_labels_stay_text():
    summary = jppo.summarize(result_of([[-1], [-2]]), [{"name": "=1+1"}, {"name": 'a,"\nb'}])
    rows = list(csv.reader(io.StringIO(summary.to_csv())))
    assert [row[1:3] for row in rows[1:]] == [["'=1+1", "-1.0"], ['a,"\nb', "-2.0"]]
    assert len(str(summary).splitlines()) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [{}]}, "1 labels for 2 runs"),
        ({"metric": "episode_retrun"}, "Did you mean 'episode_return'"),
        ({"last": 0}, "last must be"),
        ({"labels": [{"iqm": 1}] * 2}, "is a column of the table"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        jppo.summarize(result_of([[1], [2]]), **options)


def test_a_metric_counts_where_it_was_measured_and_a_diverged_nan_counts_as_the_worst():
    sparse, skipped = np.full((3, 40), np.nan), np.zeros((3, 40), int)
    sparse[:, 9::10] = [[10], [500], [900]]
    sparse[2, -1], skipped[2, -1] = np.nan, 4
    metrics = {"eval_return": sparse, "own": sparse, "skipped_updates": skipped}
    result = jppo.Result(state=None, metrics=metrics | {"episodes": 0 * skipped})
    labels = [{"run": i} for i in range(3)]
    assert jppo.summarize(result, labels, metric="eval_return").scores.tolist() == [10, 500, 900]
    assert [row["run"] for row in jppo.summarize(result, labels, metric="own").rows] == [1, 0, 2]


def test_a_metric_that_is_only_named_like_an_episodes_counts_in_every_update():
    zeros = np.zeros((1, 2), int)
    metrics = {"episode_bonus": np.array([[1.0, 3]]), "episodes": zeros, "skipped_updates": zeros}
    result = jppo.Result(state=None, metrics=metrics)
    assert jppo.summarize(result, metric="episode_bonus", last=1).scores == [2]
