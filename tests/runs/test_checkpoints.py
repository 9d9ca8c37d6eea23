import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jppo.config.plain import Unstored
from jppo.runs.storage import files
from jppo.runs.storage.arrays import from_arrays, to_arrays
from jppo.runs.storage.checkpoints import Checkpoint, Checkpoints
from tests.toys import assert_same


def save(checkpoints, step, score, keep=2):
    checkpoints.save(Checkpoint(step=step, arrays={"x": np.array([step])}), score, keep)


def test_any_tree_comes_back_whatever_its_keys_are_called(tmp_path):
    tree = {
        "../../escape": jnp.ones(2, jnp.bfloat16),
        "a.b": np.array(True),
        "a": {"b": np.zeros((0, 3), np.uint8), "é $": (np.float32("nan"), None)},
        "key": jax.random.split(jax.random.key(5)),
    }
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    checkpoints.save(Checkpoint(step=1, arrays=to_arrays(tree)), None, 1)
    found = from_arrays(checkpoints.load().arrays, tree)
    assert (found.pop("key") == tree.pop("key")).all()
    assert_same(*jax.tree.map(np.float32, (found, tree)), nan_ok=True)
    assert [p.name for p in tmp_path.iterdir()] == ["checkpoints"]


def test_the_last_few_and_the_best_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step, score in enumerate([(False, 99.0), (True, 5.0), (True, 1.0), None, (True, 2.0)], 8):
        save(checkpoints, step, score)
    assert checkpoints.steps() == [12, 11, 9]
    assert [checkpoints.load(which).step for which in ("last", "best", "11")] == [12, 9, 11]
    with pytest.raises(
        ValueError, match=r"no checkpoint 10: give last, best or one of \[12, 11, 9\]"
    ):
        checkpoints.load(10)


def test_a_flipped_bit_is_caught_and_no_good_checkpoint_is_an_error(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, None)
    path = next(tmp_path.glob("1/state/d/*"))
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"No checkpoint can be read.+does not match its checksum"):
        checkpoints.load()


def test_records_are_strict_json_for_any_value():
    value = {"a": (np.arange(2), float("-inf")), "f": len, "o": object()}
    found = files.from_json(files.to_json(value))
    assert found == {
        "a": [[0, 1], -np.inf],
        "f": Unstored("len"),
        "o": Unstored("object"),
    }
    assert files.to_json(found) == files.to_json(value)
    assert "Infinity" not in files.to_json(value)
