import shutil

import pytest

import jppo
from tests.toys import tiny

# Memory and every normalizer, so that a checkpoint which forgets anything shows.
CONFIG = tiny(
    env="CartPole-v1",
    total_timesteps=384,
    memory="gru",
    memory_size=8,
    hidden_sizes=(8,),
    normalize_obs=True,
    advantage_norm="running",
    adaptive_kl=0.01,
)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The result and the folder of 12 updates of `CONFIG`, with a checkpoint after every second."""
    folder = tmp_path_factory.mktemp("unbroken")
    return jppo.run(CONFIG, 3, folder, checkpoint_every=33, progress=False), folder


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of that folder, to do harm to."""
    return shutil.copytree(unbroken[1], tmp_path / "run")
