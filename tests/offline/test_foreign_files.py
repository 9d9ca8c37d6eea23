"""Someone's dataset can neither run code nor lead to other files."""

import io
import json

import gymnasium.spaces as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from PIL import Image

import jppo
from tests.offline.data import columns
from tests.toys import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def made(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(observations, space):
        ends = {"terminations": [False, True], "truncations": [False, False]}
        episode = EpisodeBuffer(observations=observations, actions=[0, 0], rewards=[1.0, 2], **ends)
        spaces = {"observation_space": space, "action_space": gym.Discrete(2)}
        dataset = minari.create_dataset_from_buffers("toy-v0", [episode], **spaces)
        return dataset, tmp_path / "toy-v0/data"

    return make


def test_the_environment_that_a_dataset_names_is_never_made(made, tmp_path):
    dataset, folder = made(np.eye(3, 4, dtype=np.float32), gym.Box(-9, 9, (4,)))
    expected = jppo.load_dataset(dataset, env="CartPole-v1")
    about = json.loads((folder / "metadata.json").read_text())
    del about["observation_space"], about["action_space"]
    spec = {"id": "Toy-v0", "entry_point": "os:mkdir", "kwargs": {"path": str(tmp_path / "made")}}
    about["env_spec"] = json.dumps(spec | {"additional_wrappers": []})
    (folder / "metadata.json").write_text(json.dumps(about))
    with pytest.raises(ValueError, match=r"states no spaces.+env="):
        jppo.load_dataset(folder)
    assert_same(jppo.load_dataset(folder, env="CartPole-v1"), expected)
    (folder / "metadata.json").write_text(json.dumps(about | {"data_format": "arrow"}))
    with pytest.raises(ValueError, match="could run code"):
        jppo.load_dataset(folder, env="CartPole-v1")
    assert not (tmp_path / "made").exists()


def test_frames_are_read_as_minari_reads_them_but_only_as_jpeg(made):
    frames = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    space = gym.Tuple((gym.Box(0, 255, (32, 32, 3), np.uint8), gym.Discrete(3)))
    dataset, folder = made((frames, np.arange(3)), space)
    assert_same(jppo.load_dataset(folder), jppo.load_dataset(dataset))

    Image.fromarray(frames[0]).save(other := io.BytesIO(), "BMP")
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        del file[name := "episode_0/observations/_index_0"]
        file[name] = np.tile(np.frombuffer(other.getvalue(), np.uint8), (3, 1))
    with pytest.raises(ValueError, match="cannot identify image"):
        jppo.load_dataset(folder)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_never_reads_another_file(way, made, tmp_path):
    _, folder = made(np.zeros((3, 1), np.float32), gym.Box(0, 1, (1,)))
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["x"] = np.zeros(60)
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file.update(columns())
    for path, source in [(tmp_path / "plain.h5",) * 2, (folder / "main_data.hdf5", folder)]:
        with h5py.File(path, "a") as file:
            if way == "link":
                file["extra"] = h5py.ExternalLink(other, "x")
            elif way == "storage":
                file.create_dataset("extra", (60,), "u1", external=[(other, 0, 60)])
            else:
                layout = h5py.VirtualLayout((60,), float)
                layout[:] = h5py.VirtualSource(other, "x", (60,))
                file.create_virtual_dataset("extra", layout)
        with pytest.raises(ValueError, match=r"'extra' in .+ from another file"):
            jppo.load_dataset(source)


def test_no_column_that_ends_episodes_is_passed_over(tmp_path):
    steps = columns(6, terminals=np.zeros(6), timeouts=None, next_observations=None)
    ids = np.array([*"aaabbb"], object)
    with h5py.File(tmp_path / "text.h5", "w") as file:
        file.update(steps | {"episode_id": ids})
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file.update(steps | {"log/cut": np.arange(6) == 2, "timeouts": h5py.SoftLink("/log/cut")})
    for name in ("text.h5", "linked.h5"):
        assert jppo.load_dataset(tmp_path / name).truncated.tolist() == [False, True] * 2
    np.savez(tmp_path / "a.npz", **steps, episode_id=ids)
    with pytest.raises(ValueError, match=r"'episode_id' .+ never unpickles"):
        jppo.load_dataset(tmp_path / "a.npz")
