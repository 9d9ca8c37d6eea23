"""Whether a run that a release stored opens, acts and resumes as it did then."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.released import cases
from tests.toys import assert_close, log_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
_OF_ACTING = ("episode_length", "episodes", "learning_rate")
# The release learned wrongly in these runs. What that fault has no bearing on is still compared.
_UNAFFECTED = {
    # Its ratio and its entropy had the elements of the Box that an agent lacks.
    "team": (*_OF_ACTING, "episode_return", "explained_variance", "value_mean"),
    # Its dead units lost their pay, for which their last steps now wait.
    "smax": _OF_ACTING,
}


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
    compared = {
        key: expected["next_update"][key] for key in _UNAFFECTED.get(name, expected["next_update"])
    }
    assert_close({key: metrics[key] for key in compared}, compared, 1e-4)
    assert log_of(folder)[:-1] == log
