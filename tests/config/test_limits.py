"""Sizes past any real use are refused at once and by name, and so is a run too large for memory."""

import itertools

import jax.numpy as jnp
import pytest
from gymnasium.spaces import Box

import jppo
from jppo.compile import footprint
from jppo.policy.parts import Parts
from jppo.runs.jobs.compiled import agent_job
from tests.toys import Toy, tiny

LONG = {"env": "CartPole-v1", "total_timesteps": 1e15}
HOST = LONG | {"env": "gymnasium/CartPole-v1"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jppo.Config(num_epochs=1e6), "num_epochs .+ at most 100,000"),
        (lambda: jppo.Config(memory="gru", memory_layers=1e6), "memory_layers .+ at most 256"),
        (lambda: jppo.Config(memory="gru", memory_size=1e9), "memory_size .+ at most"),
        (lambda: jppo.Config(memory="stack", memory_window=1e4), "memory_window .+ at most 4,096"),
        (lambda: jppo.Config(hidden_sizes=[1e9]), "hidden_sizes .+ up to 1,048,576"),
        (lambda: jppo.Config(hidden_sizes=[1] * 5000), "hidden_sizes .+ at most 4,096 items"),
        (lambda: jppo.OfflineConfig(memory="gru", history_length=1e9), "history_length"),
        (lambda: jppo.make_train(LONG), "total_timesteps=.+use jppo.run"),
        (lambda: jppo.make_sweep(LONG), "total_timesteps="),
        (
            lambda: jppo.make_offline({"gradient_steps": 2e9, "steps_per_update": 1}),
            "gradient_steps=",
        ),
        (lambda: jppo.plan_sweep(LONG, seeds=1e9), "seeds .+ at most 1,000,000"),
        (lambda: jppo.plan_sweep(LONG, seeds=itertools.count()), "seeds has at least"),
        (lambda: jppo.plan_sweep(LONG, jppo.grid({"gamma": [0, 1]}), seeds=1e6), "2,000,000 runs"),
        (lambda: jppo.grid(dict.fromkeys("abcdefghi", range(10))), "1,000,000,000 settings"),
        (lambda: jppo.random_search({"gamma": [1]}, 1e9), "count .+ at most"),
        (lambda: jppo.run(HOST | {"num_envs": 1e7}), "num_envs .+ at most 65,536"),
        (
            lambda: jppo.run(
                HOST | {"num_envs": 2048, "env_kwargs": {"vectorization_mode": "async"}}
            ),
            "env_workers .+ at most 1,024",
        ),
    ],
)
def test_an_absurd_size_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("JPPO_MEMORY_GB", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(footprint, "_CGROUPS", tmp_path)
    monkeypatch.setattr(footprint, "_OWN_CGROUPS", tmp_path / "own")
    return tmp_path


@pytest.mark.parametrize(
    ("own", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_any_enclosing_control_group_counts(machine, own, limit):
    (machine / "own").write_text(f"9:cpu:/other\n{own}\n")
    (machine / limit).parent.mkdir(parents=True)
    (machine / limit).write_text("1000000\n")
    assert footprint.main_memory_bytes() == 1_000_000


def test_slurms_limit_counts_and_the_user_has_the_last_word(machine, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "3")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert footprint.main_memory_bytes() == 6 * 2**20
    with pytest.raises(ValueError, match="JPPO_MEMORY_GB=inf"):
        footprint.check_fits(10**9, 1, "")
    monkeypatch.setenv("JPPO_MEMORY_GB", "inf")
    footprint.check_fits(10**15, 1, "")
    monkeypatch.setenv("JPPO_MEMORY_GB", "lots")
    with pytest.raises(ValueError, match="JPPO_MEMORY_GB must be a positive number"):
        footprint.main_memory_bytes()


def test_copies_on_the_host_are_not_charged_to_an_accelerator(monkeypatch):
    monkeypatch.setattr(footprint.devices, "are_cpus", lambda: False)
    monkeypatch.setattr(footprint, "device_bytes", lambda count: 10**9)
    monkeypatch.setattr(footprint, "main_memory_bytes", lambda: 4 * 10**9)
    footprint.check_fits(10**9, 1, "", in_main_memory=2 * 10**9)
    with pytest.raises(ValueError, match=r"5.0 GB of main memory, but this machine has 4.0"):
        footprint.check_fits(10**9, 1, "", in_main_memory=5 * 10**9)


def test_four_devices_each_need_a_quarter(monkeypatch):
    needs = []
    monkeypatch.setattr(footprint, "check_fits", lambda needed, *_: needs.append(needed))
    env = Toy(observe=lambda s: jnp.full(1000, s.secret), observations=Box(-1, 1, (1000,)))
    for count in (1, 4):
        config = tiny(num_envs=2**14, num_steps=2, total_timesteps=2**15, num_devices=count)
        agent_job(config, 0, Parts(env=env))
    assert needs[1] / needs[0] == pytest.approx(0.25, abs=0.02)
