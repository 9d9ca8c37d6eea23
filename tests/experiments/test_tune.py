import json

import numpy as np
import optuna
import pytest
from scipy import stats

import jppo
from jppo.experiments.jobs import Checked
from jppo.experiments.specs import resolve
from jppo.experiments.tuning.budget import Budget, Cost
from jppo.experiments.tuning.spaces import dimensions_of, usual_space
from jppo.experiments.tuning.trials import COMPLETE, Score, Trials
from tests.host_toys import HostWalk
from tests.toys import Toy, tiny

ENV = Toy(reward=lambda state, action: action, limit=2)
CONFIG = tiny(total_timesteps=32 * 12, hidden_sizes=(), learning_rate=1e-6)


@pytest.mark.slow
def test_a_search_that_is_cut_goes_on_and_reports_the_score_of_new_seeds(tmp_path):
    def search(out, space=None, **more):
        space = space or {"learning_rate": (1e-5, 1.0)}
        return jppo.tune(
            CONFIG, space, trials=16, out=tmp_path / out, env=ENV, executor="here", **more
        )

    def interrupt(row):
        if "round-2" in row["run"] and row["step"] == 64:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search("a", callback=interrupt)
    resumed, unbroken = search("a"), search("b")
    assert resumed.trials.equals(unbroken.trials)
    assert (resumed.config, resumed.scores) == (unbroken.config, unbroken.scores)
    assert resumed.trials.state.value_counts().to_dict() == {"stopped early": 12, "complete": 4}
    assert resumed.untuned < 1.5 < 1.9 < resumed.score == pytest.approx(np.mean(resumed.scores))
    assert jppo.load_config(tmp_path / "a/best.yaml") == resumed.config

    runs = jppo.load_runs(tmp_path / "a").groupby("run").last()
    is_confirming = runs.index.str.contains("confirmation")
    assert not {*runs.seed[is_confirming]} & {*runs.seed[~is_confirming]}
    own = runs[is_confirming & (runs.learning_rate == resumed.config.learning_rate)]
    assert [*own.episode_return] == pytest.approx(resumed.scores)
    reused = runs[runs.index.str.contains("round-2/")].iloc[0]  # with the first round's program
    alone = jppo.run(CONFIG.replace(learning_rate=reused.learning_rate), reused.seed, env=ENV)
    assert reused.value_loss == pytest.approx(alone.metrics["value_loss"][-1], rel=1e-3)
    assert search("a", callback=pytest.fail).config == resumed.config
    with pytest.raises(jppo.InputError, match="holds another search: its space was"):
        search("a", {"gamma": [0.5]})


@pytest.mark.slow
def test_a_python_environment_is_tuned_and_a_setting_that_is_refused_only_fails_its_trial():
    space = {"num_minibatches": [2, 5], "learning_rate": [0.01]}
    tuned = jppo.tune(
        tiny(hidden_sizes=()), space, trials=6, seeds=1, env=HostWalk, executor="here"
    )
    assert (tuned.config.num_minibatches, tuned.parts) == (2, {"env": HostWalk})
    assert {*zip(tuned.trials.num_minibatches, tuned.trials.state, strict=True)} == {
        (2, "complete"),
        (5, "failed"),
    }


def test_the_usual_space_has_what_matters_whatever_the_config_says():
    def usual(unused=(), **fields):
        return usual_space(
            resolve(tiny(env="Pendulum-v1", **fields), {}, {}), Checked(unused=unused)
        )

    common = {"learning_rate", "gamma", "gae_lambda"}
    assert usual() == usual(learning_rate=1e-6, gamma=0.5)
    assert {*usual()} == common | {"clip_eps", "entropy_coef", "init_std"}
    assert {*usual(["init_std"], algorithm="pqn")} == common | {"epsilon_end", "epsilon_decay"}
    own = {"spo_eps", "entropy_coef", "value_coef"}
    assert {*usual(algorithm="spo", shared_torso=True, scale_actions=True)} == common | own


def test_each_kind_of_space_is_drawn_from_and_later_rounds_follow_the_scores():
    space = dimensions_of({
        "learning_rate": (1e-6, 1.0),
        "num_epochs": (2, 4),
        "gamma": stats.uniform(0.5, 0.1),
        "hidden_sizes": [(8,), (8, 8)],
        "clip_eps": optuna.distributions.FloatDistribution(0.1, 0.2),
    })  # fmt: skip
    trials = Trials()
    for _ in range(3):
        trials.ask(space, 16, 0)
        for trial in trials.trials:
            trial.state, trial.score = (
                COMPLETE,
                Score(-abs(np.log10(trial.drawn["learning_rate"]) + 5)),
            )
    drawn = {
        name: [x.value_of(trial.drawn[name]) for trial in trials.trials]
        for name, x in space.items()
    }
    assert ({*drawn["num_epochs"]}, {*drawn["hidden_sizes"]}) == ({2, 3, 4}, {(8,), (8, 8)})
    assert 0.5 < min(drawn["gamma"]) < max(drawn["gamma"]) < 0.6
    scores = np.reshape([trial.score.value for trial in trials.trials], (3, 16))
    assert np.median(scores[2]) > np.median(scores[0]) / 2
    assert Score(-1e9).rank > Score(5.0, excess=0.1).rank > Score(9.0, 0.2).rank > Score().rank
    assert json.dumps(trials.trials[0].drawn)


def test_a_budget_of_seconds_leaves_time_to_confirm():
    budget = Budget(trials=1000, seconds=100, seeds=4, is_quick=True, stops_early=False)
    cost = budget.measured(Cost(), [16], 18, 1)
    assert cost == Cost(fixed=0.5, each=1, new=2)  # so that confirming takes 17 s
    assert [budget.next_round([16], spent, cost) for spent in (41, 42, 67, 70)] == [32, 16, 4, 0]
    assert (budget.next_round([], 500, Cost()), budget.next_round([990], 0, cost)) == (16, 10)
    assert (budget.confirmed([16], 83, cost), budget.confirmed([16], 84, cost)) == (4, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": None}, "needs a budget"),
        ({"space": {"total_timesteps": [1]}}, "can't be tuned"),
        ({"space": {"gamma": (0.9, 0.1)}}, "must rise"),
        ({"space": {"gamma": 0.9}}, "must be a list of values"),
        ({"space": {"gama": [0.9]}}, "Every trial has failed.+Did you mean 'gamma'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(jppo.InputError, match=message):
        jppo.tune(CONFIG, env=ENV, executor="here", **{"trials": 4} | arguments)
