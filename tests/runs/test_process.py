"""`setup` changes the whole process, so these tests start their own."""

import os
import subprocess
import sys
import textwrap

import pytest

import jppo
from jppo.runs import process


def run(code, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=inherited | env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_changes_nothing_and_setup_then_does(tmp_path):
    code = """
        import os, sys, jax
        before = dict(jax.config.values), dict(os.environ)
        import jppo
        jppo.Config(env="CartPole-v1").hyperparams
        assert all(jax.config.values[k] == v for k, v in before[0].items())
        assert dict(os.environ) == before[1]
        assert not {"gymnax", "torch"} & set(sys.modules)

        jppo.setup(cpu_devices=3)  # which would raise, had a backend started
        print(jax.device_count(), os.environ["XLA_FLAGS"], jax.config.jax_compilation_cache_dir)
        jppo.setup(cpu_devices=3)
        jppo.setup()
        print(jax.device_count(), os.environ["XLA_FLAGS"], jax.config.jax_compilation_cache_dir)
    """
    done = run(code, XDG_CACHE_HOME=str(tmp_path), XLA_FLAGS="--xla_cpu_prefer_vector_width=128")
    first, second = done.stdout.splitlines()
    assert first == second
    assert first.startswith("3 --xla_cpu_prefer_vector_width=128 --xla_cpu_scheduler_type=")
    assert "=512" not in first
    assert first.endswith(str(tmp_path / "jppo" / "xla"))
    assert "Warning" not in done.stderr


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
    monkeypatch.setattr(process, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert process._usable_cores() == cores


def test_a_bad_number_of_devices():
    with pytest.raises(ValueError, match="cpu_devices must be a whole number of at least 1"):
        jppo.setup(cpu_devices=0)
