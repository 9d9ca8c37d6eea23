"""Simulators that crash, hang or lose their connection."""

import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import jppo
from jppo.hosted.workers.patience import Patience
from tests.host_toys import Flaky
from tests.hosted.test_hosted import MEMORY, collect_on_host
from tests.toys import log_of, saved_steps, tiny


def planned(folder, *faults, **fields):
    for fault in faults:
        (folder / fault).touch()
    return tiny(env_kwargs={"plan": str(folder)}, **fields)


@pytest.mark.slow
def test_a_run_survives_a_segfault_and_a_hang_and_their_episodes_count_for_nothing(tmp_path):
    config, others = planned(tmp_path, "segfault-3", "hang-12"), psutil.Process().children(True)
    with (
        pytest.warns(UserWarning, match=r"(?s)ended by SIGSEGV.+line \d+ in _segfault"),
        pytest.warns(UserWarning, match=r"(?s)took more than 2 s.+line \d+ in _hang"),
    ):
        result = jppo.run(config, env=Flaky, env_workers=2, env_timeout=1, progress=False)
    metrics = result.metrics
    assert metrics["env_restarts"].tolist() == [2, 2, 0, 0]
    assert metrics["episode_return"].tolist() == metrics["episode_length"].tolist() == [5] * 4
    assert not metrics["dropped_episodes"].any()
    assert jppo.summarize(result, last=1).scores == 5
    assert int(result.state.learner.steps) == 128
    assert (tmp_path / "closed").read_text() == "xxxx"
    assert psutil.Process().children(True) == others


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A worker")
@pytest.mark.parametrize("fault", ["exit", "connection"])
def test_only_the_cut_episodes_are_dropped_and_the_memory_starts_anew(tmp_path, fault):
    in_step = jppo.Algorithm(act=lambda a, now, _: (x := now.distribution.mode(), 0.0 * x, a.local))
    parts = {"algorithm": in_step} if fault == "connection" else {}
    config = planned(tmp_path, f"{fault}-9", num_steps=16, num_minibatches=1, **MEMORY)
    job, state, rollout = collect_on_host(config, Flaky, workers=2, **parts)
    cut = np.asarray(rollout.dropped).any(axis=0)
    assert cut.tolist() in ([True, True, False, False], [False, False, True, True])
    assert np.flatnonzero(rollout.dropped[:, cut].any(axis=1)).tolist() == [5, 6, 7]
    assert (rollout.obs[8, cut] == 0).all()
    assert (rollout.totals.episode_length[12, cut] == 5).all()
    if not parts:
        replayed = job.trainer.agent(state).predict(state.learner.params, rollout).log_probs
        np.testing.assert_allclose(replayed[8:], rollout.log_probs[8:], atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A worker")
@pytest.mark.parametrize(("always", "length", "saved"), [(12, 5, 192), (141, 140, 2784)])
def test_failures_that_repeat_stop_the_run_saved_with_the_signal_and_the_line(
    tmp_path, always, length, saved
):
    kwargs = {"plan": str(tmp_path), "always": always, "length": length}
    config = tiny(env_kwargs=kwargs, total_timesteps=3200)
    with pytest.raises(
        RuntimeError, match=r"(?s)5 times in a row.+SIGSEGV.+line \d+ in step.+kept"
    ):
        jppo.run(config, out=tmp_path / "run", env=Flaky, env_workers=1, progress=False)
    assert saved_steps(tmp_path / "run") == [log_of(tmp_path / "run")[-1]["step"]] == [saved]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A worker")
def test_an_evaluation_plays_another_episode_in_place_of_a_cut_one(tmp_path):
    config = planned(tmp_path, "segfault-10", total_timesteps=32)
    options = {"eval_every": 32, "eval_episodes": 32, "eval_greedy": True}
    metrics = jppo.run(config, env=Flaky, env_workers=2, progress=False, **options).metrics
    assert not (tmp_path / "segfault-10").exists()
    assert (metrics["eval_return"], metrics["eval_dropped"], metrics["env_restarts"]) == (5, 0, 0)


SCRIPT = """
import os, subprocess, sys, time
import gymnasium, jax, jppo

class Mine(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.simulator = subprocess.Popen(["sleep", "600"])

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        if os.path.exists("trained"):
            os.write(1, b"%(JAX_PLATFORMS)s %(CUDA_VISIBLE_DEVICES)r\\n" % os.environb)
            sum(range(10**12))  # which no signal handler interrupts
        return [0.0], 0.0, False, False, {}

gymnasium.register("Mine-v0", "__main__:Mine")
jppo.run(
    {"num_envs": 2, "num_steps": 4, "num_minibatches": 1, "hidden_sizes": ()},
    env=lambda: gymnasium.make("Mine-v0", disable_env_checker=True),
    env_workers=2,
    progress=False,
    callback=lambda row: open("trained", "w").close(),
)
"""


@pytest.mark.slow
def test_workers_serve_standard_input_and_do_not_outlive_a_killed_parent(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"PYTHONPATH": os.path.dirname(jppo.__path__[0]), "JAX_PLATFORMS": ""}
    with subprocess.Popen([sys.executable, "-"], cwd=tmp_path, env=env, **pipes) as parent:
        parent.stdin.write(SCRIPT)
        parent.stdin.close()
        assert parent.stdout.readline() == "cpu b''\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        parent.stdout.read()  # which ends when none of them holds the pipe
    assert len(family) == 5
    alive = psutil.wait_procs(family, timeout=3)[1]
    assert [x for x in alive if x.status() != psutil.STATUS_ZOMBIE] == []


def test_the_default_limit_follows_the_slowest_step_and_doubles_at_a_hang():
    patience = Patience(None)
    assert patience.limit("open", 8) == patience.limit("take", 8) == 1800
    patience.note("take", 0.0)
    assert patience.limit("take", 8) == 120
    patience.note_kill("take")
    assert patience.limit("take", 8) == 240
    patience.note("reset", 60.0)
    assert patience.limit("take", 8) == 3000
    assert (Patience(2).limit("take", 8), Patience(2).limit("open", 8)) == (16, 1800)
