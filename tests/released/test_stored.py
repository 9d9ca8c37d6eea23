"""What users stored with a release opens, acts and resumes as it did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jppo
from tests.released import cases, randomness
from tests.toys import assert_close, assert_same, log_of

STORED = Path(__file__).parents[1] / "fixtures/ea2e56c"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stored_run_acts_and_resumes_as_it_did(name, tmp_path, monkeypatch, each_path):
    randomness.install(monkeypatch)
    folder = shutil.copytree(STORED / name, tmp_path / name)
    expected, log = EXPECTED[name], log_of(folder)
    assert len(np.unique(expected["actions"])) > 1
    assert_close(np.array(cases.greedy_actions(name, folder)), np.array(expected["actions"]))

    metrics = cases.next_update(name, folder, STORED / "dataset.npz")
    assert_close(
        {key: metrics[key] for key in expected["next_update"]}, expected["next_update"], 1e-4
    )
    assert log_of(folder)[:-1] == log


def test_a_stored_dataset_loads_whole():
    dataset = jppo.load_dataset(STORED / "dataset.npz")
    for name, column in EXPECTED["dataset"].items():
        assert_same(getattr(dataset, name), np.array(column))
    assert dataset.spaces.action.high == 2
