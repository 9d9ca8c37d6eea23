"""Runs in the suites' own environments, as a release stored them."""

import pytest

from tests.released import cases
from tests.released.checks import check_stored


@pytest.mark.parametrize("name", cases.SUITE_RUNS)
def test_a_stored_run_acts_and_resumes_as_it_did(name, tmp_path):
    check_stored("aabaea9", name, tmp_path)
