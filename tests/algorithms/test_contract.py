"""Each shipped variant with a memory: on two devices, in a sweep, on a host, and resumed."""

import shutil

import jax
import numpy as np
import pytest

import jppo
from jppo import algorithms
from jppo.math.trees import take
from tests.host_toys import HostWalk
from tests.toys import Walk, assert_close, assert_same, differ, log_of, tiny

# With one minibatch, the samples of a gradient step don't depend on the number of devices.
CONFIG = tiny(
    memory="gru",
    memory_size=4,
    memory_feedback=True,
    hidden_sizes=(4,),
    normalize_obs=True,
    num_minibatches=1,
    learning_rate=0.03,
    num_devices=1,
)
RND = algorithms.rnd(sizes=(4, 2), steps=2)
# Each algorithm, one of its hyperparameters with another value, and a metric that it adds.
VARIANTS = {
    "spo": (algorithms.spo(), {"spo_eps": 0.01}, "policy_loss"),
    "kl_penalty": (algorithms.kl_penalty(), {"kl_target": 1e-9}, "kl_beta"),
    "rnd": (RND, {"rnd_gamma": 0.1}, "rnd_bonus"),
    "lagrangian": (algorithms.lagrangian(0, info_key="height"), {"cost_limit": 99}, "episode_cost"),
    "spo with rnd": (jppo.combine(algorithms.spo(), RND), {"rnd_weight": 9}, "rnd_bonus"),
}


def outcome(result):
    return jax.device_get((result.state.learner, result.metrics))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_contract(name, tmp_path):
    algorithm, other, metric = VARIANTS[name]
    parts, folder = {"env": Walk(), "algorithm": algorithm}, tmp_path / "run"
    on_two = CONFIG.replace(num_devices=2)
    unbroken = jppo.run(on_two, 0, folder, checkpoint_every=64, progress=False, **parts)
    log = log_of(folder)
    assert np.isfinite([row[metric] for row in log]).all()
    assert not np.any(unbroken.metrics["skipped_updates"])
    assert_same(jppo.load_policy(folder).params, unbroken.state.learner.params)
    assert jppo.plot(folder, metrics=metric).axes[0].get_title("left") == metric

    shutil.rmtree(folder / "checkpoints/128")
    resumed = jppo.run(on_two, out=folder, resume=True, progress=False, **parts)
    assert_same((resumed.state, resumed.metrics), (unbroken.state, unbroken.metrics))
    assert log_of(folder) == log

    # Each run of a sweep is on one device, so the first also shows that two devices equal one.
    settings = [{key: algorithm.hyperparams[key] for key in other}, other]
    sweep = jppo.run_sweep(CONFIG, settings, seeds=1, progress=False, **parts)
    assert_close(take(outcome(sweep), 0), outcome(unbroken), 1e-4)
    assert differ(take(sweep.state.learner.params, 1), take(sweep.state.learner.params, 0))
    assert len(jppo.summarize(sweep, sweep.labels, metric=metric).rows) == 2

    # `HostWalk` is `Walk`, stepped by Python.
    hosted = jppo.run(CONFIG, 0, env=HostWalk, algorithm=algorithm, progress=False)
    assert not hosted.metrics.pop("env_restarts").any()
    assert_close(outcome(hosted), outcome(unbroken), 1e-4)
