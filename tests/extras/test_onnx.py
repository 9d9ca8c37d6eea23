import pytest

from tests.evaluation.exported import CASES, check_export


@pytest.mark.parametrize("case", CASES)
def test_onnx_gives_the_same_actions_without_jppo(case, tmp_path):
    check_export(case, tmp_path / "policy.onnx")
