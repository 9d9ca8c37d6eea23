"""One definition of how good a run is, for checkpoints, populations and tables."""

import numpy as np
import pytest

import jppo
from jppo.runs.storage.checkpoints import Checkpoint, Checkpoints, Score
from jppo.sweeps.population import generation_scores
from jppo.sweeps.scores import goal_of, recent_scores

NAN = np.nan


def log(**columns):
    """Metrics of `[updates, runs]`, with ten episodes in each unless told otherwise."""
    columns = {name.replace("_of_", "/"): np.atleast_2d(x) for name, x in columns.items()}
    zeros = np.zeros_like(next(iter(columns.values())), int)
    return {"episodes": zeros + 10, "skipped_updates": zeros} | columns


def ranking(metrics, **options):
    result = jppo.Result(state=None, metrics={name: x.T for name, x in metrics.items()})
    labels = [{"run": i} for i in range(metrics["episodes"].shape[1])]
    return [row["run"] for row in jppo.summarize(result, labels, **options).rows]


@pytest.mark.parametrize(
    ("returns", "expected"),
    [([4.0, 5, 99], [4, 3, -np.inf]), ([-5.0, -4, -1], [-5, -5.6, -np.inf])],
)
def test_episodes_that_blow_up_are_no_gain_whatever_the_rewards_sign(returns, expected):
    metrics = log(episode_return=returns, episodes=[10, 6, 1], dropped_episodes=[0, 4, 9])
    assert generation_scores(metrics, "episode_return") == pytest.approx(expected)
    assert ranking(metrics) == [0, 1, 2]


def test_a_run_whose_episodes_now_all_blow_up_does_not_keep_an_earlier_score():
    trained = log(episode_return=[[9.0], [NAN]], episodes=[[5], [0]], dropped_episodes=[[0], [3]])
    evaluated = log(eval_return=[[9.0], [NAN], [NAN]], eval_dropped=[[0], [1], [NAN]])
    assert recent_scores(trained, "episode_return", 1).values == [-np.inf]
    assert recent_scores(evaluated, "eval_return", 1).values == [-np.inf]


@pytest.mark.parametrize("kind", ["episode", "eval"])
def test_runs_within_their_own_limits_come_first_and_then_those_nearest_to_them(kind):
    columns = {f"{kind}_return": [9.0, -3, 7, 8, 1], f"{kind}_cost": [50.0, 2, 3, 30, 2]}
    metrics = log(**columns, limit_of_cost=[2.0, 2, 2, 40, 2])
    assert ranking(metrics) == [3, 4, 1, 2, 0]
    assert np.argsort(-generation_scores(metrics, f"{kind}_return")).tolist() == [3, 4, 1, 2, 0]


def test_a_table_follows_the_evaluations_if_there_are_any():
    metrics = log(episode_return=[2.0, 1], eval_return=[1.0, 2])
    assert ranking(metrics) == [1, 0]
    assert ranking(metrics, metric="episode_return") == [0, 1]


def test_the_mean_over_rivals_is_no_goal_but_that_over_partners_is():
    trained = log(episode_return=[0.0])
    assert goal_of(trained, in_turns=True) is goal_of(trained, has_sides=True) is None
    for draws, goal in ((0.9, "eval_return"), (1.0, "episode_return")):
        evaluated = log(eval_return=[[NAN], [1]], eval_draw_rate=[[NAN], [draws]])
        assert goal_of(evaluated, in_turns=True) == goal


def test_each_run_of_a_sweep_keeps_its_own_best_checkpoint(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    scores = [([9.0, 1.0], [0.0, 0.0]), ([1.0, 2.0], [0.0, 0.0]), ([None, 50.0], [0.0, 0.5])]
    for step, score in enumerate([*scores, ([8.0, 1.5], [0.0, 0.0])], 1):
        checkpoint = Checkpoint(step=step, arrays={"x": np.array([step])})
        checkpoints.save(checkpoint, Score(True, *score), 1)
    assert checkpoints.steps() == [4, 2, 1]
    assert [checkpoints.load("best", run).step for run in (0, 1)] == [1, 2]
