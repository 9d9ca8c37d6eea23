"""`load_runs` on what is already there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jppo
from tests.toys import Toy, assert_same, log_of, tiny

STORED = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("release", ["ea2e56c", "aabaea9"])
def test_every_run_of_a_release_is_in_the_table_with_its_log(release):
    table, count = jppo.load_runs(STORED / release, STORED / release / "sweep"), 0
    for record in (STORED / release).rglob("run.json"):
        labels, rows = json.loads(record.read_text())["runs"], log_of(record.parent)
        for i, label in enumerate(labels or [{}]):
            own = table[table.run == (f"{record.parent}#{i}" if labels else str(record.parent))]
            assert [*own.step] == [row["step"] for row in rows]
            logged = [
                row["skipped_updates"][i] if labels else row["skipped_updates"] for row in rows
            ]
            assert [*own.skipped_updates] == logged
            assert all(own[name].eq(x).all() for name, x in label.items())
            count += 1
    assert table.run.nunique() == count
    assert table.seconds.isna().all()
    assert {"ppo", "awr", "td3bc"} <= {*table.algorithm}
    sweep = STORED / release / "sweep"
    assert_same(jppo.load_policy(f"{sweep}#1").params, jppo.load_policy(sweep, run=1).params)


@pytest.mark.slow
def test_namesakes_are_told_apart_and_other_programs_files_are_passed_over(tmp_path):
    for seed, pay in enumerate([1.0, 1.0, 2.0]):
        env = Toy(reward=lambda state, action, pay=pay: pay, limit=2)
        jppo.run(
            tiny(),
            seed,
            tmp_path / f"deep/{seed}",
            env=env,
            callback=lambda row, seed=seed: seed == 1,
        )
    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.json").write_text("{}")
    runs = jppo.load_runs(tmp_path).groupby("run").last()
    assert [*runs.env] == ["Toy", "Toy", "Toy #2"]
    assert ([*runs.status], {*runs.budget}) == (["done", "unfinished", "done"], {128})
    np.testing.assert_array_equal(runs.episode_return, [2, 2, 4])
    shutil.rmtree(tmp_path / "deep")
    with pytest.raises(jppo.InputError, match="holds no run"):
        jppo.load_runs(tmp_path)
