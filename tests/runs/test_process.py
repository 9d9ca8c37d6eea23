"""`setup` changes the whole process, so these tests start their own."""

import os
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

import jppo
from jppo.compile import devices
from jppo.runs import process


def run(code, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=inherited | env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_changes_nothing_and_setup_then_does(tmp_path):
    code = """
        import os, sys, jax, jaxlib.xla_client
        before = dict(jax.config.values), dict(os.environ)
        import jppo
        jppo.Config(env="CartPole-v1").hyperparams
        assert all(jax.config.values[k] == v for k, v in before[0].items())
        assert dict(os.environ) == before[1]
        assert not {"gymnax", "torch"} & set(sys.modules)

        for _ in range(2):
            jppo.setup(cpu_devices=3)  # which would raise, had a backend started
        jppo.setup()
        assert dict(os.environ) == before[1]  # which child processes inherit
        options = jaxlib.xla_client.CompileOptions().SerializeAsString()
        assert b"cpu-parallel-task-assigner" in options
        print(jax.device_count(), jax.config.jax_compilation_cache_dir)
    """
    done = run(code, XDG_CACHE_HOME=str(tmp_path), XLA_FLAGS="--xla_cpu_prefer_vector_width=128")
    assert done.stdout.strip() == f"3 {tmp_path / 'jppo' / 'xla'}"
    assert "Warning" not in done.stderr


@pytest.mark.slow
def test_all_devices_can_solve_large_batches_of_linear_systems_at_once():
    code = """
        import os, gymnasium, jax, jax.numpy as jnp, jppo
        jppo.setup(2, compilation_cache=False)

        class Solving:
            observation_space = gymnasium.spaces.Box(-9, 9, (12,))
            action_space = gymnasium.spaces.Discrete(2)

            def reset(self, key):
                return jnp.ones(12), jnp.ones(12)

            def step(self, key, x, action):
                x = jnp.linalg.inv(jnp.eye(12) + jnp.outer(x, x) + action).sum(axis=0)
                return x, x, 1.0, False, False, {}

        config = dict(num_envs=2048, num_steps=16, total_timesteps=2048 * 160, num_devices=2)
        print(int(jppo.make_train(config, env=Solving())(jax.random.key(0)).state.learner.steps))
        assert "PJRT_NPROC" not in os.environ
    """
    assert int(run(code).stdout) == 2048 * 160


def test_the_users_own_flags_are_kept(monkeypatch):
    seen = []
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=128")
    monkeypatch.setattr(
        process.xla_client, "CompileOptions", lambda: seen.append(os.environ["XLA_FLAGS"])
    )
    process._set_compiler_flags()
    assert seen[0].startswith("--xla_cpu_prefer_vector_width=128 --xla_cpu_scheduler_type=")
    assert "=512" not in seen[0]


@pytest.mark.slow
def test_no_library_call_changes_the_process_for_good(tmp_path):
    code = f"""
        import logging, os, signal, jax, jppo

        def surroundings():
            loggers = [logging.root, logging.getLogger("absl"), logging.getLogger("jax")]
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            logs = [(x.level, list(x.handlers), list(x.filters)) for x in loggers]
            return dict(jax.config.values) | dict(os.environ) | dict(logs=logs, handlers=handlers)

        import absl.logging, gymnax
        before = surroundings()
        config = dict(env="gymnasium/CartPole-v1", num_envs=2, total_timesteps=256)
        jppo.run(config, out={str(tmp_path)!r}, tensorboard=True, eval_every=256)
        jppo.save_video({str(tmp_path)!r}, {str(tmp_path / "a.gif")!r}, max_steps=2)
        after = surroundings()
        changed = {{name for name in before if before[name] != after[name]}}
        added = {{name for name in os.environ if name not in before}}
        assert not changed | added, changed | added
    """
    run(code)


def test_setup_after_jax_has_started():
    code = """
        import jax, jppo
        jax.devices()
        jppo.setup(compilation_cache=False)
        try:
            jppo.setup(cpu_devices=2)
        except RuntimeError as error:
            print(error)
    """
    done = run(code)
    assert "JAX has already started, with 1 CPU device" in done.stdout
    assert "UserWarning: JAX has already started" in done.stderr


@pytest.mark.parametrize(("limit", "cores"), [("max 100000", 8), ("250000 100000", 2), ("5 10", 1)])
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, limit, cores):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(devices, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert devices.usable_cores() == cores


def test_a_bad_number_of_devices():
    with pytest.raises(ValueError, match="cpu_devices must be a whole number of at least 1"):
        jppo.setup(cpu_devices=0)


def test_the_cache_has_a_size_limit_and_drops_what_an_earlier_release_left(tmp_path):
    old = tmp_path / "jit_old-0-cache"
    with old.open("wb") as file:
        file.truncate(2 * 10**9)  # which takes no room
    code = f"""
        import jax, jppo
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jppo.setup(compilation_cache={str(tmp_path)!r})
        jax.jit(jax.numpy.sin)(1.0)
    """
    assert "Warning" not in run(code).stderr
    assert [path.name.split("-")[0] for path in tmp_path.glob("*-cache")] == ["jit_sin"]


@pytest.mark.slow
def test_gymnaxs_drawing_libraries_are_imported_only_to_draw():
    code = """
        import sys, jax, jppo
        jppo.make_ppo({"env": "Pong-misc"})
        assert not {"seaborn", "pandas", "matplotlib.pyplot"} & set(sys.modules)
        import gymnax, matplotlib.pyplot
        env, params = gymnax.make("Pong-misc")
        env.render(env.reset(jax.random.key(0), params)[1], params)
        assert sys.modules["seaborn"].__file__ and matplotlib.pyplot.get_fignums()
    """
    run(code)


def test_a_cache_entry_that_was_cut_short_is_replaced(tmp_path):
    code = f"""
        import pathlib, jax, jppo
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jppo.setup(compilation_cache={str(tmp_path)!r})
        jax.jit(jax.numpy.sin)(1.0)
        (entry,) = pathlib.Path({str(tmp_path)!r}).glob("*-cache")
        size = entry.stat().st_size
        for kept in (size // 2, 0):
            entry.write_bytes(entry.read_bytes()[:kept])
            jax.clear_caches()
            jax.jit(jax.numpy.sin)(1.0)
            assert entry.stat().st_size > 0.9 * size
    """
    assert "Warning" not in run(code).stderr


def test_every_jax_that_can_be_installed_is_one_that_setup_knows():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (limits,) = [x for x in project["dependencies"] if x.startswith("jax>")]
    first, end = map(int, re.fullmatch(r"jax>=0\.(\d+)\.\d+,<0\.(\d+)", limits).groups())
    assert tuple(f"0.{minor}." for minor in range(first, end)) == devices._TRIED_JAXLIB
