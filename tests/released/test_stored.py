"""What users stored with a release opens, acts and resumes as it did then."""

import numpy as np
import pytest

import jppo
from tests.released import cases, randomness
from tests.released.checks import FIXTURES, check_stored, expected_of
from tests.toys import assert_same


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_run_of_the_first_release(name, tmp_path, monkeypatch, each_path):
    randomness.install(monkeypatch)
    check_stored("ea2e56c", name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.RUNS | cases.LATER_RUNS)
def test_a_run_of_the_second_release(name, tmp_path):
    check_stored("aabaea9", name, tmp_path)


@pytest.mark.parametrize("release", ["ea2e56c", "aabaea9"])
def test_a_stored_dataset_loads_whole(release):
    dataset = jppo.load_dataset(FIXTURES / release / "dataset.npz")
    for name, column in expected_of(release)["dataset"].items():
        assert_same(getattr(dataset, name), np.array(column))
    assert dataset.spaces.action.high == 2
