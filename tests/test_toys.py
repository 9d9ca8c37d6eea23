import numpy as np
import pytest

from tests.toys import assert_close, assert_same


@pytest.mark.parametrize("check", [assert_close, assert_same])
def test_nan_equals_nan_only_on_request(check):
    tree = {"loss": np.array([1.0, np.nan])}
    with pytest.raises(AssertionError):
        check(tree, tree)
    check(tree, tree, nan_ok=True)
