"""Jobs in other processes: they get the user's code as it is, and survive kills and preemptions."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest
import submitit
from gymnax.environments.classic_control import cartpole

import jppo
from jppo.experiments.executing import local
from jppo.experiments.executing.processes import Context
from jppo.runs.storage.folder import Folder
from tests.host_toys import HostWalk
from tests.toys import log_of, saved_steps, tiny

pytestmark = pytest.mark.slow
ROOT = os.path.dirname(jppo.__path__[0])
SCRIPT = """
import ctypes, sys
import flax.linen as nn, gymnasium, jax, jax.numpy as jnp, jppo
from flax import struct

class Params(struct.PyTreeNode):
    wind: float = 0.0

@struct.dataclass
class State:
    place: jax.Array

class Line:
    observation_space, action_space = gymnasium.spaces.Box(-9, 9), gymnasium.spaces.Discrete(2)
    default_params, max_episode_steps = Params(), 5

    def reset(self, key, params):
        return jnp.zeros(1), State(jnp.zeros(1))

    def step(self, key, state, action, params):
        place = state.place + action - params.wind
        return place, State(place), place[0], False, False, {}

class Encoder(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(4)(obs)

class Crashing(gymnasium.Env):
    observation_space, action_space = Line.observation_space, Line.action_space
    steps = 0

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            ctypes.string_at(0)
        return [0.0], 0.0, False, False, {}

gymnasium.register("Crashing-v0", Crashing, disable_env_checker=True)
config = jppo.Config(total_timesteps=32 * 2000, num_envs=4, num_steps=8, hidden_sizes=())
line = {"env": Line(), "encoder": Encoder()}
settings = [line | {"env.wind": 0.5}, line | {"env.wind": 1.0}]
settings += [{"env": "gymnasium/Crashing-v0", "total_timesteps": 128}]
jppo.run_experiment(config, settings, seeds=1, out=sys.argv[1], env_workers=0)
"""


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_rows(folder):
    return Folder(folder).log.exists() and Folder(folder).log.stat().st_size


def test_a_study_from_standard_input_outlives_a_crash_and_a_kill(tmp_path):
    def start(out):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"PYTHONPATH": ROOT}
        process = subprocess.Popen([sys.executable, "-", out], cwd=tmp_path, env=env, **pipes)
        process.stdin.write(SCRIPT)
        process.stdin.close()
        return process

    with start("a") as killed:
        wait_for(lambda: killed.poll() is not None or has_rows(tmp_path / "a/batches/1"))
        family = psutil.Process(killed.pid).children(recursive=True)
        killed.kill()
        assert "at a time, each on" in killed.stdout.read()  # until none of them holds the pipe
    assert family
    assert {x.status() for x in psutil.wait_procs(family, timeout=3)[1]} <= {psutil.STATUS_ZOMBIE}
    assert 0 < saved_steps(tmp_path / "a/batches/1")[-1] < 32 * 2000
    for out in "ab":
        with start(out) as process:
            assert "failed: Its process ended with the signal SIGSEGV" in process.stdout.read()
    resumed, unbroken = (jppo.load_runs(tmp_path / x).query("env == 'Line'") for x in "ab")
    assert ({*resumed.status}, len(resumed)) == ({"done"}, 4000)
    assert resumed.drop(columns=["run", "seconds"]).equals(
        unbroken.drop(columns=["run", "seconds"])
    )
    ends = resumed.dropna(subset="episode_return").groupby("env.wind").episode_return.last()
    assert ends.round().tolist() == [pytest.approx(7.5, abs=1), 0]


def test_what_another_process_would_lack_stays_here_unless_it_was_asked_for(
    tmp_path, monkeypatch, capsys
):
    lock, config = threading.Lock(), tiny(env="CartPole-v1")
    own = {"seeds": 1, "out": tmp_path, "dry_run": True}
    jppo.run_experiment(tiny(), env=lambda: HostWalk(wild=lock.locked()), **own)
    assert "in this process, since another process can't have" in capsys.readouterr().out
    monkeypatch.setattr(cartpole.CartPole, "is_terminal", lambda *_: False, raising=False)
    with pytest.raises(jppo.InputError, match=r"CartPole.is_terminal has been changed.+'here'"):
        jppo.run_experiment(config, executor=ThreadPoolExecutor(), **own)


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or os.cpu_count() < 2, reason="needs 2 cores"
)
def test_local_jobs_have_their_own_cores_and_gpus_and_fit_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    place = "os.sched_getaffinity(0), os.environ['CUDA_VISIBLE_DEVICES'], jax.device_count()"
    with local.LocalProcesses(local.Slots(2, 1, gpus=("3", "5")), Context(), {}) as executor:
        first, second = (x.result() for x in [executor.submit(eval, place) for _ in range(2)])
    assert (len(first[0]), len(first[0] | second[0]), first[2]) == (1, 2, 1)
    assert {first[1], second[1]} == {"3", "5"}
    monkeypatch.setattr(local.devices, "usable_cores", lambda: 16)
    monkeypatch.setenv("JPPO_MEMORY_GB", "24")
    assert local.choose_slots(3, 0, None, 1)[:2] == (3, 5)
    assert local.choose_slots(99, 5e9, None, 1)[:2] == (4, 4)
    assert local.choose_slots(1, 0, 2, 1)[:2] == (1, 2)  # as before a kill


def test_a_preempted_job_saves_and_goes_on_when_submitit_requeues_it(tmp_path):
    jobs, folder = [], tmp_path / "study/setting/seed-0"

    class Recording(submitit.LocalExecutor):
        def _internal_process_submissions(self, submissions):
            jobs.extend(submitted := super()._internal_process_submissions(submissions))
            return submitted

    def preempt():
        wait_for(lambda: has_rows(folder))
        (task,) = psutil.Process(int(jobs[0].job_id)).children()
        task.send_signal(signal.SIGUSR2)  # as Slurm does

    executor = Recording(tmp_path / "logs")
    executor.update_parameters(timeout_min=10)
    (thread := threading.Thread(target=preempt)).start()
    config = tiny(total_timesteps=32 * 400, hidden_sizes=())
    options = {"env": HostWalk, "env_workers": 0, "keep_checkpoints": 9}
    table = jppo.run_experiment(
        config, seeds=1, out=tmp_path / "study", executor=executor, **options
    )
    thread.join()
    assert ({*table.status}, len(jobs)) == ({"done"}, 1)
    assert "Calling checkpoint method" in jobs[0].stdout()
    assert len(saved_steps(folder)) == 2
    assert [row["step"] for row in log_of(folder)] == list(range(32, 32 * 401, 32))
    assert not (folder / "set-aside").exists()  # so no update was done twice


@pytest.mark.parametrize("kind", ["ray", "forks"])
def test_ray_and_a_pool_of_forks_train(kind, tmp_path, monkeypatch, request):
    executor = "ray"
    if kind == "ray":
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("PYTHONPATH", ROOT)
        import ray

        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
        request.addfinalizer(ray.shutdown)
    else:
        request.addfinalizer((executor := ProcessPoolExecutor(1)).shutdown)
    config = tiny(env="gymnasium/CartPole-v1", hidden_sizes=())
    table = jppo.run_experiment(config, seeds=1, out=tmp_path, executor=executor)
    assert ([*table.status], table.step.max()) == (["done"] * 4, 128)
