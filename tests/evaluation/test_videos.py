import ctypes.util

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

import jppo
from jppo.envs import opengl
from jppo.evaluation import videos
from tests.toys import Dial, Walk, tiny


class Lamp(Dial):
    """It gets brighter by its `gain` with each of 200 steps. Its picture has odd sides."""

    max_episode_steps = 200

    def render(self, state, params):
        return np.full((201, 203, 3), state * params["gain"], np.uint8)


@pytest.fixture(scope="module")
def result():
    return jppo.run(tiny(hidden_sizes=(4,)), env=Lamp(), progress=False)


def watch(path):
    """The brightness of each frame, and the seconds that they take together."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            frames = [(x.convert("L"), x.info["duration"]) for x in ImageSequence.Iterator(gif)]
        return [np.mean(x) for x, _ in frames], sum(time for _, time in frames) / 1000
    with av.open(path) as file:
        frames = [np.mean(frame.to_image()) for frame in file.decode(video=0)]
        return frames, file.duration / av.time_base


@pytest.mark.parametrize("ending", [".mp4", ".gif"])
@pytest.mark.parametrize(("fps", "every"), [(30, 1), (200, 4)])
def test_a_video_shows_the_episode_at_its_rate(result, ending, fps, every, tmp_path):
    path = tmp_path / f"lamp{ending}"
    jppo.save_video(result, path, fps=fps, max_steps=120, env_params={"gain": 2})
    brightness, seconds = watch(path)
    np.testing.assert_allclose(brightness, 2 * np.arange(0, 120, every), atol=3)
    assert seconds == pytest.approx(120 / fps, abs=0.011)


def test_a_function_is_filmed_too(tmp_path):
    action = np.zeros(Lamp.action_space.shape, Lamp.action_space.dtype)
    options = {"env": Lamp(), "max_steps": 5, "env_params": {"gain": 20}}
    jppo.save_video(lambda obs: action, tmp_path / "a.gif", **options)
    np.testing.assert_allclose(watch(tmp_path / "a.gif")[0], 20 * np.arange(5), atol=3)


def lit(level, spark):
    frame = np.full((200, 200, 3), level)
    frame[0, 0] = spark
    return frame


def on_one_canvas(levels):
    canvas = np.zeros((4, 4, 1))
    for level in levels:
        canvas[:] = level
        yield canvas


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([lit(0.8, 1), lit(0.6, 1.01), lit(0.4, 3), lit(0.2, np.nan)], [204, 153, 102, 51]),
        ([lit(0.2, np.inf), lit(-0.5, 1)], [51, 0]),
        ([lit(0.9, 0), lit(10.0, 0), lit(200.0, 0), lit(0.4, 0)], [1, 10, 200, 0]),  # a fade-in
        ([lit(300, 0), lit(-5, 0)], [255, 0]),
        ([np.ones((4, 4), bool), np.zeros((4, 4), bool)], [255, 0]),
        (on_one_canvas([0.2, 0.4]), [51, 102]),
    ],
)
def test_all_frames_share_one_scale_and_are_clipped_to_it(frames, expected, tmp_path):
    (path := tmp_path / "a.gif").write_bytes(videos.as_gif(frames, 10))
    np.testing.assert_allclose(watch(path)[0], expected, atol=0.1)


@pytest.mark.parametrize("frame", [None, "ansi", np.zeros((3, 8, 8)), np.zeros((0, 8, 3))])
def test_a_frame_that_is_no_picture_is_refused(frame):
    with pytest.raises(ValueError, match=r"render must return numbers of the shape \[height"):
        videos.as_gif([frame], 10)


def test_a_video_that_cannot_be_made_is_explained_and_leaves_no_file(result, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.mp4 or \.gif"):
        jppo.save_video(result, tmp_path / "a.avi")
    with pytest.raises(ValueError, match="can't render itself"):
        jppo.save_video(result, tmp_path / "a.mp4", env=Dial())
    with pytest.raises(ValueError, match="fps"):
        jppo.save_video(result, tmp_path / "a.mp4", env=Walk(), fps=0)
    assert not list(tmp_path.iterdir())


def test_without_a_display_opengl_is_looked_for_or_asked_for(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("MUJOCO_GL", "DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ctypes.util, "find_library", {"OSMesa": "libOSMesa.so"}.get)
    assert opengl.backend() == "osmesa"
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(ValueError, match="apt install libegl1"):
        opengl.backend()
    monkeypatch.setenv("MUJOCO_GL", "EGL")
    assert opengl.backend() == "egl"
