"""Python environments that observe lists, from a run to all that follows it."""

import gymnasium
import numpy as np
import pytest

import jppo
from jppo.hosted.make import open_envs
from tests.list_toys import Jobs, Tokens
from tests.toys import assert_same, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def played(env, kwargs, most=4):
    envs = open_envs(None, kwargs, env, 2, max_items=most)
    first, actions = envs.reset(0), np.zeros(2, np.int32)
    return first, [
        (step.obs, step.final_obs) for step in (envs.step(actions, False) for _ in "1234")
    ]


def test_stacked_or_not_and_ready_made_or_not_they_observe_the_same():
    expected = played(Jobs, {})
    assert len({x["jobs"]["is_item"].sum() for x, _ in expected[1]}) > 1
    assert_same(played(Jobs, {"stack": True}), expected)
    for stack in (False, True):
        makers = [lambda stack=stack: Jobs(stack)] * 2
        ready = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
        assert_same(played(ready, {}), expected)


def test_a_list_that_is_written_into_again_is_copied():
    first, steps = played(Tokens, {})
    assert first.keys() == {"observation", "action_mask"}
    counts = [[int(x["observation"]["is_item"][0].sum()) for x in step] for step in steps]
    assert counts == [[1, 1], [2, 2], [0, 3], [1, 1]]


def test_the_maximum_must_be_stated_and_kept():
    with pytest.raises(ValueError, match=r"'jobs' .* is a Sequence.* Set max_items=N"):
        jppo.run(tiny(), env=Jobs)
    with pytest.raises(ValueError, match="observation has 3 items, but max_items allows it 2"):
        jppo.check_env(Tokens, max_items=2)


@pytest.mark.slow
def test_a_run_learns_to_pick_and_keeps_its_maximum(tmp_path, monkeypatch):
    name, out = "gymnasium/Jobs-v0", tmp_path / "run"
    spec = gymnasium.envs.registration.EnvSpec("Jobs-v0", Jobs, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Jobs-v0", spec)
    config = jppo.Config(env=name, total_timesteps=8192, num_steps=32, normalize_obs=True, gamma=0)
    jppo.run(config.replace(max_items=6), out=out, progress=False, env_workers=2)
    assert jppo.evaluate(out, 32, greedy=True).mean_return > 2.6  # of 3, and by chance 1.4

    jobs = tuple({"size": [x], "kind": 0} for x in (4.2, 5.9, 4.6))
    obs = {"jobs": jobs, "clock": [0], "action_mask": [1, 1, 1, 1, 0]}
    assert jppo.load_policy(out).act(obs)[0] == 2
    assert jppo.run(config, out=out, resume=True, progress=False).config.max_items == 6

    jppo.save_dataset(jppo.record(out, 8, greedy=True), tmp_path / "data.npz")
    offline = jppo.OfflineConfig(env=name, algorithm="bc", gradient_steps=2, steps_per_update=2)
    assert offline.normalize_obs
    clone = jppo.run_offline(offline, tmp_path / "data.npz", progress=False).policy
    seen = jppo.load_dataset(tmp_path / "data.npz").obs["jobs"]
    sizes = seen["items"]["size"][seen["is_item"] == 1]
    assert clone.obs_moments["jobs"]["items"]["size"].mean == pytest.approx(sizes.mean(), 1e-5)
    assert len(jppo.evaluate(clone, 2, greedy=True).returns) == 2
