"""Each cause in made-up evidence, and some in real runs, with their advice followed."""

import numpy as np
import pytest
from gymnasium import spaces as gym_spaces

import jppo
from jppo import cli
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.runs.diagnosis.causes import findings_of
from jppo.runs.diagnosis.curve import Curve
from jppo.runs.diagnosis.evidence import Evidence
from tests.host_toys import HostWalk
from tests.offline.data import columns, short
from tests.toys import Toy, tiny

TIME = np.linspace(0, 1, 50)
NOISE = np.random.default_rng(0).normal(size=50)
FLAT = 20 + NOISE
SOUND = {
    "episode_return": 120 - 100 * np.exp(-8 * TIME) + NOISE,
    "episode_length": 100,
    "episodes": 20,
    "approx_kl": 0.01,
    "entropy": 0.4,
    "explained_variance": 0.9,
    "grad_norm": 1,
    "learning_rate": 1 - TIME,
    "rollout/reward_changes": 0.5,
}
LEVERS = gym_spaces.Box(-1, 1, (1,))
NONE_ENDED = {"episodes": 0, "episode_return": np.nan, "episode_length": np.nan}


def found(size=1.0, actions=None, has_score=True, is_warm=False, **given):
    """`given` are fields and metrics."""
    metrics = {k: given.pop(k) for k in [*given] if k in SOUND and k != "learning_rate"}
    metrics |= {k: given.pop(k) for k in [*given] if "/" in k}
    config = jppo.Config(**{"normalize_obs": False} | given)
    values = {k: x for k, x in vars(config.hyperparams).items() if x is not None}
    arrays = {f"learner.hyperparams.{name}": np.float32(x) for name, x in values.items()}
    arrays |= {"collector.key": np.zeros((16, 2)), "collector.obs": np.full((16, 3), size)}
    if config.normalize_reward:
        arrays["learner.statistics.returns.var"] = np.ones(())
    if config.normalize_obs:
        arrays |= {f"learner.statistics.obs.{x}": np.ones(3) for x in ("mean", "var")}
    both = map(spaces.from_gym, (gym_spaces.Box(-9, 9, (3,)), actions or gym_spaces.Discrete(2)))
    run = Evidence(
        index=None,
        metrics={k: np.broadcast_to(1.0 * x, 50) for k, x in (SOUND | metrics).items()},
        arrays=arrays,
        steps=100_000,
        config=config.model,
        env=detached("made up", *both),
        has_score=has_score,
        is_warm=is_warm,
    )
    return [(x.name, x.field, x.value) for x in findings_of(run)]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"approx_kl": 2 * (TIME < 0.1), "learning_rate": 0.3},
            ("learning_rate_too_high", "learning_rate", 0.003),
        ),
        (
            {"approx_kl": 1e-7, "learning_rate": 1e-6},
            ("learning_rate_too_low", "learning_rate", 0.003),
        ),
        ({"approx_kl": 1e-5, "clip_eps": 0.001}, ("clip_too_tight", "clip_eps", 0.2)),
        (
            {"approx_kl": 1e-7, "grad_norm": 1e6, "normalize_reward": False},
            ("rewards_too_large", "normalize_reward", True),
        ),
        (
            {"approx_kl": 1e-5, "entropy": 0.69, "entropy_coef": 1},
            ("entropy_too_high", "entropy_coef", 0.01),
        ),
        ({"entropy": 0.001, "episode_return": FLAT}, ("entropy_collapsed", "entropy_coef", 0.05)),
        (
            {"approx_kl": 9, "actions": LEVERS, "init_std": 0.001},
            ("entropy_collapsed", "init_std", None),
        ),
        (
            {"explained_variance": 0, "value_coef": 0},
            ("critic_explains_nothing", "value_coef", 0.5),
        ),
        (
            {"explained_variance": 0, "episode_return": FLAT},
            ("critic_explains_nothing", "memory", "gru"),
        ),
        (
            {"episode_return": 0, "rollout/reward_changes": 0, "normalize_obs": True},
            ("no_reward", "algorithm", "rnd"),
        ),
        (
            {"episode_return": -200, "rollout/reward_changes": 0},
            ("constant_reward", "normalize_obs", "anchored"),
        ),
        (
            {**NONE_ENDED, "env": "brax/ant"},
            ("episodes_never_end", "env_kwargs", {"episode_length": 1000}),
        ),
        ({"rollout/reward_changes": 0.02, "gamma": 0.5}, ("horizon_too_short", "gamma", 0.995)),
        (
            {"rollout/reward_changes": 0, "episode_length": 5000},
            ("horizon_too_short", "gamma", 0.9998),
        ),
        (
            {"rollout/saturated_actions": 0.9, "entropy": 4, "actions": LEVERS, "init_std": 20},
            ("actions_saturated", "init_std", None),
        ),
        ({"size": 2e5}, ("observations_saturated", "normalize_obs", "anchored")),
        (
            {"size": 1e-4, "episode_return": FLAT},
            ("observations_too_small", "normalize_obs", "anchored"),
        ),
        (
            {"size": 2.0, "normalize_obs": True, "obs_clip": 0.1},
            ("observations_saturated", "obs_clip", 10),
        ),
        (
            {"episode_return": FLAT + 99 * np.sin(np.pi * TIME)},
            ("collapse_after_peak", "learning_rate", 0.00075),
        ),
        ({"episode_return": FLAT + 50 * TIME**2}, ("still_improving", "total_timesteps", 500_000)),
    ],
    ids=lambda x: x[0] if isinstance(x, tuple) else "",
)
def test_each_cause_is_the_only_finding(given, expected):
    assert found(**given) == [expected]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"entropy": 0.001, "explained_variance": -1},  # it has solved its task
        {"rollout/saturated_actions": 0.99, "actions": LEVERS},
        {"rollout/reward_changes": 0},  # its episodes differ in their lengths
        {"size": 1e-4},
        {"gamma": 0.5},  # with a reward at every step
        {"episode_return": 0, "rollout/reward_changes": 0, "has_score": False},
        {"episode_return": FLAT, "entropy": 0.001, "approx_kl": 1e-6, "is_warm": True},
        {"episode_return": FLAT + 99 * np.sin(np.pi * TIME), "limit/cost": 1},
    ],
)
def test_what_only_looks_like_a_cause_is_no_finding(given):
    assert found(**given) == []


@pytest.mark.slow
def test_a_sweep_its_folder_and_the_command_name_the_same_run(tmp_path, capsys):
    env = Toy(limit=1, reward=lambda state, action: action * state.secret)
    config = tiny(total_timesteps=4096, num_steps=64, hidden_sizes=(8,), learning_rate=0.03)
    settings = jppo.grid({"learning_rate": [0.03, 1e-6]})
    result = jppo.run_sweep(config, settings, seeds=1, env=env, out=tmp_path, progress=False)
    (finding,) = jppo.diagnose(result)
    assert (finding.run, finding.name, finding.value) == (1, "learning_rate_too_low", 0.003)
    assert finding.evidence["learning_rate"] == 1e-6
    (stored,) = jppo.diagnose(tmp_path)
    assert str(stored) == str(finding)
    assert cli.main(["diagnose", str(tmp_path)]) == 0
    assert " ".join(capsys.readouterr().out.split()) == f"- {finding}"
    with pytest.raises(ValueError, match="one result or folder"):
        jppo.diagnose([result, result])


@pytest.mark.slow
def test_a_python_environment_without_an_end_gets_a_time_limit_that_works():
    class Endless(HostWalk):
        def step(self, action):
            obs, reward, *_, info = super().step(action)
            return np.clip(obs, -9, 9), reward, False, False, info

    config = tiny(num_envs=1, num_steps=256, total_timesteps=2048)
    findings = jppo.diagnose(jppo.run(config, env=Endless, progress=False))
    (finding,) = (x for x in findings if x.name == "episodes_never_end")
    limited = jppo.run(
        config.replace(**{finding.field: finding.value}), env=Endless, progress=False
    )
    assert np.nanmean(limited.metrics["episode_length"]) == 1000
    assert limited.policy.model.env.name == "Endless"


@pytest.mark.slow
def test_the_command_line_tells_at_the_end_and_an_offline_run_is_refused(capsys):
    options = "--preset none --total-timesteps 20000 --learning-rate 0.3"
    cli.main(["train", "CartPole-v1", *options.split()])
    assert "Try learning_rate=0.003." in " ".join(capsys.readouterr().out.split())
    with pytest.raises(ValueError, match="no offline one"):
        jppo.diagnose(jppo.run_offline(short("bc"), columns(), progress=False))


def test_the_curve_goes_by_updates_although_long_episodes_end_rarely():
    returns, episodes = np.r_[10, 20, 30, 40, np.full(16, 50)], np.r_[np.full(4, 8), np.ones(16)]
    curve = Curve.of(returns, episodes, envs=8)
    assert (curve.points.tolist(), curve.at(1 / 3)) == ([10, 20, 30, 40, 50, 50], 50)
