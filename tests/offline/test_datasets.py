import io
import pickle
import zipfile

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import jppo
from jppo.envs import spaces
from tests.offline.data import columns
from tests.toys import assert_same


def test_every_source_and_spelling_gives_the_same_dataset(tmp_path):
    plain = columns(**{"infos/goal": np.arange(120.0).reshape(60, 2)})
    expected = jppo.load_dataset(plain)
    assert expected.extras["infos/goal"][7].tolist() == [14, 15]

    varied = plain | {
        "rewards": plain["rewards"][:, None].astype(">f8"),
        "terminals": plain["terminals"].astype(np.float32)[:, None],
        "timeouts": [*plain["timeouts"][:-1].astype(int), 0],  # the last episode is unfinished
        "metadata/weights": np.zeros((7, 7)),
        "version": np.array(2),
    }
    np.savez_compressed(tmp_path / "a.npz", **varied)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(varied | {"metadata/algorithm": "SAC"})
    jppo.save_dataset(expected, tmp_path / "saved")
    halves = [{k: x[part] for k, x in plain.items()} for part in (slice(30), slice(30, None))]
    for source in (
        varied,
        tmp_path / "a.npz",
        str(tmp_path / "a.hdf5"),
        tmp_path / "saved",
        halves,
    ):
        assert_same(jppo.load_dataset(source), expected)
    with pytest.raises(FileExistsError):
        jppo.save_dataset(expected, tmp_path / "saved")
    assert_same(jppo.load_dataset(tmp_path / "saved"), expected)


def test_without_next_observations_a_cut_off_row_is_only_a_successor():
    data = jppo.load_dataset(
        {
            "observations": np.arange(7.0),
            "actions": np.arange(7.0) % 2,
            "rewards": np.arange(7),
            "terminals": [0, 1, 0, 0, 0, 0, 0],
            "timeouts": [0, 0, 0, 0, 1, 0, 0],
            "who": np.array([*"abcdeé", "g"]),
        }
    )
    assert data.obs.tolist() == data.rewards.tolist() == [0, 1, 2, 3, 5]
    assert data.next_obs[~data.terminated].tolist() == [1, 3, 4, 6]
    assert data.truncated.tolist() == [False, False, False, True, True]
    assert [bytes(row).rstrip(b"\0").decode() for row in data.extras["who"]] == [*"abcdé"]
    assert data.spaces.action == spaces.Discrete(2)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_by_object_id_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def episode(steps, terminated):
        obs = np.float32(np.arange(steps + 1) + 10 * steps)[:, None]
        ends = [False] * (steps - 1)
        return EpisodeBuffer(
            observations={"x": obs, "mission": ["go" * steps] * (steps + 1)},
            actions=np.arange(steps) % 2,
            rewards=[1.0] * steps,
            terminations=[*ends, terminated],
            truncations=[*ends, not terminated],
            infos={"clock": np.arange(steps + 1)},
        )

    made = minari.create_dataset_from_buffers(
        "toy/walk-v0",
        [episode(2, True), episode(3, False)],
        observation_space=gymnasium.spaces.Dict(
            x=gymnasium.spaces.Box(0, 99, (1,)), mission=gymnasium.spaces.Text(9)
        ),
        action_space=gymnasium.spaces.Discrete(4),
    )
    for source in (made, "toy/walk-v0", tmp_path / "toy/walk-v0"):
        with pytest.warns(UserWarning, match="'mission' of the observations is text"):
            data = jppo.load_dataset(source)
        assert bytes(data.extras["text/observations/mission"][-1]) == b"gogogo"
        assert data.obs["x"].ravel().tolist() == [20, 21, 30, 31, 32]
        assert data.next_obs["x"].ravel().tolist() == [21, 22, 31, 32, 33]
        assert (np.flatnonzero(data.terminated), np.flatnonzero(data.truncated)) == ([1], [4])
        assert data.extras["infos/clock"].tolist() == [1, 2, 1, 2, 3]
        assert data.spaces.action == spaces.Discrete(4)


def spoiled(name, row, value, **kwargs):
    found = columns(**kwargs)
    found[name] = found[name].astype(float)
    found[name][row] = value
    return found


CARTPOLE = {"discrete": True, "observations": np.zeros((60, 4)), "next_observations": None}
PENDULUM = {"actions": np.zeros((60, 1))}


@pytest.mark.parametrize(
    ("source", "env", "message"),
    [
        (
            columns(rewards=None, Rewardz=np.zeros(60)),
            None,
            "no column 'rewards'. Rename 'Rewardz'",
        ),
        (columns(timeouts=None, was_truncated=np.zeros(60)), None, "Rename 'was_truncated'"),
        (columns(actions=np.zeros(59)), None, "'actions' has 59 rows, but 'observations' has 60"),
        (columns(weight=np.zeros(3)), None, "'weight' has 3 rows"),
        (columns(0), None, "empty"),
        (columns(rewards=np.zeros((60, 2))), None, r"'rewards' have shape \(2,\)"),
        (columns(rewards=np.array(["1"] * 60)), None, "'rewards' holds <U1"),
        (spoiled("rewards", 17, np.nan), None, "'rewards' holds nan in row 17"),
        (spoiled("rewards", 17, 1e300), None, "in row 17, which its space's float32 can't hold"),
        (spoiled("observations", (4, 2), np.inf), None, "'observations' holds inf in row 4"),
        (spoiled("next_observations", 5, np.nan), None, "'next_observations' holds nan in row 5"),
        (spoiled("terminals", 8, 0.5), None, "'terminals' holds 0.5 in row 8"),
        (
            spoiled("actions", 9, 2.5, **PENDULUM),
            "Pendulum-v1",
            "'actions' holds 2.5 in row 9, outside",
        ),
        (
            columns(**CARTPOLE, actions=np.arange(60) // 29),
            "CartPole-v1",
            "'actions' holds 2 in row 58",
        ),
        (
            spoiled("actions", 3, 0.5, **CARTPOLE, actions=np.zeros(60)),
            "gymnasium/CartPole-v1",
            "0.5 in row 3",
        ),
        (columns(), "CartPole-v1", r"'observations' have shape \(3,\), but must have \(4,\)"),
        ("nowhere.npz", None, "is neither a file nor a Minari dataset"),
    ],
)
def test_a_mistake_names_its_column_and_row(source, env, message):
    with pytest.raises(ValueError, match=message):
        jppo.load_dataset(source, env=env)


class Loud:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Loud()] * 60)
    np.savez(tmp_path / "a.npz", **columns(actions=objects))
    with pytest.raises(ValueError, match=r"'actions' .+ never unpickles"):
        jppo.load_dataset(tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", **columns(infos=objects))
    with pytest.warns(UserWarning, match="'infos' holds Python objects"):
        assert jppo.load_dataset(tmp_path / "b.npz").extras == {}
    for content, message in [
        (pickle.dumps(Loud()), "neither"),
        (b"", "is empty"),
        (b"PK\3\4", "damaged"),
    ]:
        (tmp_path / "c.npz").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jppo.load_dataset(tmp_path / "c.npz")


def test_too_much_data_is_refused_from_its_header(tmp_path):
    shape, header = (10**9, 1000), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"shape": shape, "descr": "<f4", "fortran_order": False}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("observations.npy", header.getvalue())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("observations", shape, "f4", chunks=(1, 1000))
    for name in ("a.npz", "a.h5"):
        with pytest.raises(ValueError, match=r"holds 4,000.0 GB.+ but there are [\d.]+ GB"):
            jppo.load_dataset(tmp_path / name)


def test_without_timeouts_an_episode_ends_where_the_next_row_does_not_follow():
    steps = {"observations": [0, 1, 7, 8, 3], "next_observations": [1, 2, 8, 9, 4]}
    data = jppo.load_dataset(columns(5, **steps, terminals=[0, 0, 0, 1, 0], timeouts=None))
    assert data.truncated.tolist() == [False, True, False, False, True]
