import contextlib
import functools

import gymnasium
import jax
import numpy as np
import pytest

import jppo
from jppo.math.trees import take
from jppo.policy.parts import Parts
from jppo.runs.jobs.hosted import HostJob
from jppo.runs.options import RunOptions
from tests.host_toys import HostWalk, vector
from tests.toys import Walk, assert_close, assert_same, log_of, saved_steps, shaken, tiny

MEMORY = {"memory": "lstm", "memory_size": 8, "memory_feedback": True, "normalize_obs": True}


def collect(job, state):
    """The first half of a job's update."""
    source, trainer = job._source, job.trainer
    return trainer.jit(source.as_rollout)(trainer.length, *source.take_steps(state))


def learn(job, state, rollout):
    return jppo.PPO(job.trainer).learn(state, rollout)


def collect_on_host(config, env, times=1, workers=None, shake=shaken, **parts):
    options = RunOptions(env_workers=workers)
    with contextlib.closing(HostJob(config, 0, Parts(env=env, **parts), None, options)) as job:
        state = shake(job.start(), 0.1)
        for _ in range(times):
            state, rollout = collect(job, state)
        return job, state, rollout


@pytest.mark.parametrize("fields", [{}, MEMORY])
def test_the_host_gathers_the_rollout_that_jax_does(fields):
    config = tiny(info_keys=("height",), num_envs=16, **fields)
    ppo = jppo.make_ppo(config, env=Walk())
    state, expected = ppo.collect(ppo.collect(shaken(ppo.init(jax.random.key(0)), 0.1))[0])
    assert expected.terminated.any()
    assert (expected.truncated & ~expected.terminated).any()
    for env in (HostWalk, vector("SameStep", 16)):
        _, ours, rollout = collect_on_host(config, env, times=2)
        assert_close(rollout, expected)
        assert_close(ours.collector, state.collector.replace(env_state=()))


@pytest.mark.slow
def test_the_step_that_only_resets_counts_for_nothing():
    config = tiny(num_steps=32, num_minibatches=1, num_epochs=1, clip_eps=1e-5, **MEMORY)
    late = vector("NextStep")
    vector("SameStep")  # which overwrites the metadata that the two share
    job, state, rollout = collect_on_host(config, late)
    np.testing.assert_array_equal(~rollout.valid[1:], rollout.ended[:-1])
    real = take(rollout.replace(history=None), rollout.valid)
    assert set(real.totals.episode_length[real.truncated].tolist()) == {5}
    assert real.obs[:, 1].max() == 1  # never a final observation, whose clock may read 1.25

    state, metrics = learn(job, state, rollout)
    assert int(state.learner.steps) == int(state.learner.statistics.obs.count) == len(real.obs)
    assert_close(state.learner.statistics.obs.mean, real.obs.mean(axis=0))
    assert metrics["clip_fraction"] == 0  # the memory is replayed as it was gathered


def test_a_late_reset_still_values_the_final_observation():
    job, state, rollout = collect_on_host(tiny(num_steps=32), vector("NextStep"))
    cut = np.asarray(rollout.truncated & ~rollout.terminated)
    finals = rollout.obs[cut] + np.stack(
        [2 * rollout.actions[cut] - 1.0, 0.25 + 0 * rollout.actions[cut]], 1
    )
    expected = jppo.PPO(job.trainer).act(state, finals, jax.random.key(0)).value
    assert cut.any()
    assert_close(rollout.next_values[cut], expected)


@pytest.mark.slow
def test_it_trains_evaluates_saves_and_resumes(tmp_path):
    config = tiny(total_timesteps=1600, learning_rate=1e-2, info_keys=("ones/sometimes", "absent"))
    options = {"out": tmp_path, "env": HostWalk, "eval_every": 800, "eval_episodes": 3}
    first = jppo.run(config, callback=lambda row: row["step"] == 800, **options)
    assert_same(jppo.load_policy(tmp_path).params, first.state.learner.params)
    result = jppo.run(config, resume=True, **options)
    rows = log_of(tmp_path)
    assert [row["step"] for row in rows] == list(range(32, 1601, 32))
    assert (rows[-1]["eval_return"], rows[-1]["eval_length"]) == (0.5, 2)  # straight up
    assert (rows[-1]["info/ones/sometimes"], rows[-1]["info/absent"]) == (1, None)
    assert jppo.evaluate(result, 5, env=vector("NextStep", 2)).returns.tolist() == [0.5] * 5


def test_a_mask_in_the_info_is_obeyed():
    with contextlib.closing(
        HostJob(tiny(env="gymnasium/Taxi-v4", num_steps=32), 0, Parts())
    ) as job:
        _, rollout = collect(job, job.start())
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for state, action in zip(
        rollout.obs["observation"].ravel(), rollout.actions.ravel(), strict=True
    ):
        assert taxi.action_mask(int(state))[action]


@pytest.mark.slow
def test_seeds_repeat_and_differ():
    def first_obs(seed):
        with contextlib.closing(HostJob(tiny(env="gymnasium/CartPole-v1"), seed, Parts())) as job:
            return {tuple(row) for row in job.start().collector.obs}

    assert first_obs(0) == first_obs(0)
    assert len(first_obs(0) | first_obs(1)) == 8


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_bug_in_a_step_shows_its_line_at_once_and_after_a_save(tmp_path, workers):
    config = tiny(env_kwargs={"fail_at": 20})
    message = r'failed with OSError: the robot is unplugged.+host_toys.py", line \d+, in step'
    with pytest.raises(RuntimeError, match=f"(?s){message}.+checkpoint of step 64 is kept"):
        jppo.run(config, out=tmp_path, env=HostWalk, env_workers=workers)
    assert saved_steps(tmp_path) == [log_of(tmp_path)[-1]["step"]] == [64]


HOST = tiny(env="gymnasium/CartPole-v1")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jppo.make_train(HOST), "stepped by Python.+jppo.run"),
        (lambda: jppo.make_train(tiny(), env=vector("NextStep")), "stepped by Python.+jppo.run"),
        (lambda: jppo.run_sweep(HOST, seeds=2), "one seed at a time"),
        (lambda: jppo.run(HOST.replace(num_devices=2)), "one device"),
        (lambda: jppo.run(HOST.replace(env="gymnasium/CartPol-v1")), "Did you mean"),
        (lambda: jppo.run(HOST.replace(env_kwargs={"colour": 1})), "refused.+colour"),
        (lambda: jppo.run(tiny(), env=vector("NextStep", 3)), "holds 3.+num_envs=4"),
        (lambda: jppo.run(tiny(), env=vector("Disabled")), "must reset itself"),
        (lambda: jppo.run(tiny(), env=vector("NextStep"), eval_every=1), "Give it eval_env"),
        (lambda: jppo.run(tiny(), env=vector("NextStep"), env_workers=1), "env_workers has no eff"),
        (lambda: jppo.run(tiny(), env=Walk(), env_timeout=1), "env_timeout has no effect"),
        (lambda: jppo.run(HOST, env_workers=0, env_timeout=1), "env_workers=0 turns off"),
        (lambda: jppo.run(HOST, env_workers=-1), "env_workers must be"),
        (lambda: jppo.run(tiny(), env=functools.partial(Walk)), "must return a gymnasium.Env"),
    ],
)
def test_what_can_not_carry_over_is_said(call, message):
    with pytest.raises(ValueError, match=message):
        call()
