"""Real processes that are stopped, killed, or left without room on the disk."""

import signal
import subprocess

import pytest

from benchmarks import kills
from tests.toys import log_of, saved_steps

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def test_kills_and_signals_lose_nothing(tmp_path):
    command, broken = kills.command(updates=400), tmp_path / "broken"
    kills.finish(command, tmp_path / "whole")
    for in_a_save in (False, True, False):
        kills.interrupt(command, broken, signal.SIGKILL, lines=30, in_a_save=in_a_save)
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143)):
        assert kills.interrupt(command, broken, number, lines=3) == status
        assert saved_steps(broken)[-1] == log_of(broken)[-1]["step"] < 400 * 64
    kills.finish(command, broken)
    assert kills.differences(tmp_path / "whole", broken) == []


def test_a_disk_that_fills_up(tmp_path):
    little_room = ["bash", "-c", 'ulimit -f 60 && exec "$@"', "-"]  # 60 KiB for any one file
    command = [*little_room, *kills.command(updates=400), "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert f"step {saved_steps(tmp_path)[-1]:,} is kept" in done.stderr
    assert "Traceback" not in done.stderr
    assert log_of(tmp_path)[-1]["step"] >= saved_steps(tmp_path)[-1]
