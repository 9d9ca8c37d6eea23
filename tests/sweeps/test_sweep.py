import re

import jax
import numpy as np
import pytest

import jppo
from jppo.compile import footprint
from jppo.sweeps.layout import lay_out
from tests.toys import Toy, ToyParams, assert_close, assert_same, tiny

TOY = Toy(limit=5, reward=lambda s, action: action * s.secret)
CONFIG = tiny(target_kl=0.01, normalize_obs=True, hidden_sizes=(8,))
KEYS = jax.random.split(jax.random.key(0), 5)
RATES = np.array([0, 1e-3, 1e-2, 3e-2, 1e-3])
LIMITS = np.array([5, 5, 3, 2, 7])


def run_of(result, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], result)


@pytest.fixture(scope="module")
def alone():
    train, hyperparams = jax.jit(jppo.make_train(CONFIG, env=TOY)), CONFIG.hyperparams
    return [
        train(key, hyperparams.replace(learning_rate=rate), ToyParams(limit, 2.0))
        for key, rate, limit in zip(KEYS, RATES, LIMITS, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("num_devices", "runs_per_batch"), [(2, 2), (8, None)])
def test_each_run_is_the_run_done_alone(alone, num_devices, runs_per_batch):
    config = CONFIG.replace(num_devices=num_devices)
    sweep = jax.jit(jppo.make_sweep(config, env=TOY, runs_per_batch=runs_per_batch))
    result = sweep(KEYS, config.hyperparams.replace(learning_rate=RATES), ToyParams(LIMITS, 2.0))
    assert result.metrics["episodes"].shape == (5, 4)
    for i, expected in enumerate(alone):
        assert_close(run_of(result, i), expected, 1e-4)


@pytest.mark.slow
def test_a_diverging_run_leaves_the_others_alone_and_new_values_cause_no_trace():
    traces, sweep = [], jppo.make_sweep(CONFIG.replace(num_devices=2), env=TOY)
    counted = jax.jit(lambda *args: traces.append(None) or sweep(*args))

    def run(keys, rates, scales):
        return counted(keys, CONFIG.hyperparams.replace(learning_rate=rates), ToyParams(5, scales))

    healthy = run(KEYS, RATES, np.ones(5))
    sick = run(KEYS, RATES * [1, 1e35, 1, 1, 1], np.array([1, 1, 1, np.nan, 1]))
    assert np.any(sick.metrics["skipped_updates"], axis=1).tolist() == [0, 1, 0, 0, 0]
    assert sick.metrics["dropped_episodes"][3].all()
    rows = jppo.summarize(sick, [{"run": i} for i in range(5)]).rows
    assert {row["run"] for row in rows if row["diverged"]} == {1, 3}
    assert rows[-1]["iqm"] == -np.inf
    assert_same(run_of(sick, [0, 2, 4]), run_of(healthy, [0, 2, 4]))
    run(jax.random.split(jax.random.key(1), 5), RATES[::-1], np.zeros(5))
    assert len(traces) == 1


@pytest.mark.slow
def test_32_seeds_of_orthogonal_layers_finish():
    """Batched, their QR factorizations can wait on each other for good."""
    sweep = jppo.make_sweep(tiny(env="CartPole-v1", num_devices=1))
    result = jax.jit(sweep)(jax.random.split(jax.random.PRNGKey(0), 32))
    kernels = np.asarray(result.state.learner.params["actor"]["mlp"]["dense_1"]["kernel"])
    assert len({kernel.tobytes() for kernel in kernels}) == 32


@pytest.mark.slow
def test_a_sweep_too_large_for_memory_runs_in_batches(monkeypatch):
    monkeypatch.setattr("jppo.sweeps.layout._CACHE_BYTES", 10**12)  # so that only memory decides
    config = tiny(num_envs=64, num_steps=32, total_timesteps=2048, num_devices=1)
    keys = jax.random.split(jax.random.key(0), 24)

    def needs(memory):
        monkeypatch.setattr(footprint, "device_bytes", lambda _: memory)
        compiled = jax.jit(jppo.make_sweep(config, env=TOY)).lower(keys).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert needs(30e6) < 30e6 < needs(1e12)
    with pytest.raises(ValueError, match=r"need about 0.00\d+ GB, but it has 0.001 GB"):
        needs(1e6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((KEYS[0],), "one key for each run"),
        ((KEYS, CONFIG.hyperparams.replace(gamma=[0.9, 1])), "5 keys takes one value or 5"),
        ((KEYS, CONFIG.hyperparams.replace(init_std=RATES + 1)), "init_std has no effect"),
        ((KEYS, None, ToyParams(5, np.ones(3))), "env_params.scale has shape (3,)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jppo.make_sweep(CONFIG, env=TOY)(*arguments)


@pytest.mark.parametrize(
    ("runs", "state", "batches"),
    [(16, 10**4, 1), (16, 120_000, 2), (16, 10**7, 4), (17, 10**7, 1), (3, 10**7, 1)],
)
def test_on_a_cpu_a_batch_stays_in_the_cache_unless_that_takes_padding(runs, state, batches):
    layout = lay_out(lambda: (1, 1, state), runs, 1, None)
    assert layout.batches == (batches if jax.default_backend() == "cpu" else 1)
