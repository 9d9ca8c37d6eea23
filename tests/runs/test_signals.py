"""Signals that this process sends to itself, at chosen moments."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import jppo
from jppo.runs import signals
from jppo.runs.storage import checkpoints
from tests.host_toys import HostWalk
from tests.toys import Toy, log_of, saved_steps, tiny

ENDS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit, signal.SIGHUP: SystemExit}


def send(number=signal.SIGINT):
    os.kill(os.getpid(), number)


@pytest.fixture(autouse=True)
def _hangups_are_not_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", ENDS)
def test_a_signal_before_the_first_update_says_that_nothing_was_saved(tmp_path, number, capsys):
    def make():
        send(number)
        raise AssertionError("the signal should have ended this")

    with pytest.raises(ENDS[number]) as stop:
        jppo.run(tiny(), out=tmp_path / "run", env=make)
    assert getattr(stop.value, "code", 130) == 128 + number
    assert "Interrupted. Nothing was saved" in capsys.readouterr().out


def test_no_number_of_signals_cuts_a_save_short(tmp_path, monkeypatch):
    write = checkpoints.write_arrays

    def write_under_fire(*args):
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            send(number)
        return write(*args)

    monkeypatch.setattr(checkpoints, "write_arrays", write_under_fire)
    with pytest.raises(KeyboardInterrupt, match="checkpoint of step 32 is kept"):
        jppo.run(tiny(), out=tmp_path, env=Toy(), callback=lambda row: send())
    assert saved_steps(tmp_path) == [log_of(tmp_path)[-1]["step"]] == [32]


@pytest.mark.slow
def test_an_environment_that_hangs_does_not_hold_up_a_signal(tmp_path, monkeypatch):
    class Stuck(HostWalk):
        def step(self, action):
            if self._steps == 12:
                send(signal.SIGTERM)
                time.sleep(600)
            return super().step(action)

    monkeypatch.setattr(signals, "_GRACE_SECONDS", 0.01)
    with pytest.raises(SystemExit, match="143"):
        jppo.run(tiny(), out=tmp_path, env=Stuck)
    assert saved_steps(tmp_path) == [32]


@pytest.mark.slow
def test_an_evaluation_is_given_up_and_made_on_the_resume(tmp_path):
    class Endless(HostWalk):
        def step(self, action):
            self._steps += 1
            if self._steps == 150:
                send()
            assert self._steps <= 150
            return self._obs(), 0.0, False, False, {}

    options = {"env": Toy(limit=3), "eval_every": 64, "eval_episodes": 1}
    with pytest.raises(KeyboardInterrupt):
        jppo.run(tiny(), out=tmp_path / "a", eval_env=Endless, **options)
    assert saved_steps(tmp_path / "a") == [64]
    assert "eval_return" not in log_of(tmp_path / "a")[-1]

    jppo.run(tiny(), out=tmp_path / "a", resume=True, allow_changes="eval_env", **options)
    jppo.run(tiny(), out=tmp_path / "b", **options)
    assert log_of(tmp_path / "a") == log_of(tmp_path / "b")
    assert checkpoints.Checkpoints(tmp_path / "a/checkpoints").score(64)[:2] == (True, 3)


def test_a_hangup_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signals.StopSignals() as stop:
        send(signal.SIGHUP)
    assert stop.number == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_also_reaches_the_workers_saves_the_run(tmp_path, number):
    options = ["--num-envs", "2", "--total-timesteps", "1e9", "--out", tmp_path / "run"]
    options += ["--env-workers", "2"]
    with subprocess.Popen(
        [sys.executable, "-m", "jppo", "train", "gymnasium/CartPole-v1", *options],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        log = tmp_path / "run/metrics.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        for member in family if number == signal.SIGTERM else ():  # as Slurm does
            member.send_signal(number)
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=240)[1]
    assert (process.returncode, b"Traceback" in errors) == (128 + number, False), errors
    assert (len(family), [x for x in family if x.is_running()]) == (3, [])
    assert saved_steps(tmp_path / "run") == [log_of(tmp_path / "run")[-1]["step"]]
