import json
import time

import numpy as np
import pytest

import jppo
from jppo.compile import programs
from tests.host_toys import HostWalk
from tests.toys import Toy, log_of, tiny, untimed


def test_only_the_updates_count_and_a_resume_goes_on_from_them(tmp_path, monkeypatch):
    now, compile_ = [0.0], programs._compile

    def wait(seconds):
        now[0] += seconds

    class Slow(HostWalk):
        def step(self, action):
            wait(0.25)
            return super().step(action)

    clock = type("Clock", (), {"perf_counter": lambda: now[0]})
    monkeypatch.setattr(programs, "time", clock)
    monkeypatch.setattr(programs, "_compile", lambda *given: wait(100) or compile_(*given))
    options = {"out": tmp_path, "env": Slow, "env_workers": 0, "eval_every": 64, "resume": True}
    jppo.run(tiny(), callback=lambda row: wait(100) or row["step"] == 64, **options)
    result = jppo.run(tiny(), allow_changes="env", **options)
    assert [row["seconds"] for row in log_of(tmp_path, timed=True)] == pytest.approx(
        [8, 16, 24, 32]
    )
    assert "seconds" not in result.metrics


@pytest.mark.slow
def test_a_sweeps_runs_share_its_time_and_a_log_without_any_gets_none(tmp_path):
    start, options = time.perf_counter(), {"out": tmp_path, "env": Toy(), "seeds": 3}
    jppo.run_sweep(tiny(), callback=lambda row: row["step"] == 64, **options)
    rows = log_of(tmp_path, timed=True)
    assert len({*rows[-1]["seconds"]}) == 1
    assert 0 < sum(rows[0]["seconds"]) < sum(rows[1]["seconds"]) < time.perf_counter() - start
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(untimed(x)) + "\n" for x in rows))
    jppo.run_sweep(tiny(), resume=True, **options)
    assert (
        np.ravel([row["seconds"] for row in log_of(tmp_path, timed=True)[2:]]).tolist()
        == [None] * 6
    )
