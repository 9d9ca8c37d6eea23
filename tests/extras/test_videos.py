"""Each suite that can draw itself does so, on a machine without a display."""

import av
import jax
import numpy as np
import pytest

import jppo
from jppo.envs import opengl
from tests.toys import tiny

# Each task, and its frames a second.
TASKS = {
    "brax/inverted_pendulum": 25,
    "playground/CartpoleSwingup": 50,
    "gymnasium/InvertedPendulum-v5": 25,
    "jumanji/Snake-v1": 8,
    "pgx/2048": 4,
    "craftax/Craftax-Classic-Symbolic-v1": 10,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", TASKS)
def test_a_video_shows_something_that_moves(task, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    if task.startswith(("brax", "playground", "gymnasium")):
        try:
            opengl.backend()
        except ValueError as error:
            pytest.skip(str(error))
    config = tiny(env=task, hidden_sizes=(4,), num_devices=1)
    if task.startswith("gymnasium"):
        policy = jppo.run(config, progress=False)
    else:
        ppo = jppo.make_ppo(config)
        policy = ppo.policy(ppo.init(jax.random.key(0)))
    jppo.save_video(policy, tmp_path / "a.mp4", max_steps=20, greedy=False)
    with av.open(tmp_path / "a.mp4") as file:
        assert file.streams.video[0].average_rate == TASKS[task]
        frames = np.array([frame.to_ndarray(format="gray") for frame in file.decode(video=0)], int)
    assert len(frames) > 1
    assert frames[0].std() > 5
    assert np.abs(frames[-1] - frames[0]).max() > 50
