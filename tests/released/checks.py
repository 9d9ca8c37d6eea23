"""Whether a run that a release stored opens, acts and resumes as it did then."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.released import cases
from tests.toys import assert_close, log_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def expected_of(release):
    return json.loads((FIXTURES / release / "expected.json").read_text())


def check_stored(release, name, scratch):
    folder = shutil.copytree(FIXTURES / release / name, scratch / name)
    expected, log = expected_of(release)[name], log_of(folder)
    if "obs" in expected:
        actions = cases.sampled_actions(name, folder, expected["obs"])
    else:
        actions = cases.greedy_actions(name, folder)
    assert len(np.unique(expected["actions"])) > 1
    assert_close(np.array(actions), np.array(expected["actions"]))

    metrics = cases.next_update(name, folder, FIXTURES / release / "dataset.npz")
    assert_close(
        {key: metrics[key] for key in expected["next_update"]}, expected["next_update"], 1e-4
    )
    assert log_of(folder)[:-1] == log
