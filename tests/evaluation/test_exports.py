import pytest

from tests.evaluation.exported import CASES, check_export


@pytest.mark.parametrize(
    "case",
    [c if c in ("masked", "lstm") else pytest.param(c, marks=pytest.mark.slow) for c in CASES],
)
def test_stablehlo_gives_the_same_actions_without_jppo(case, tmp_path):
    check_export(case, tmp_path / "policy.stablehlo")
