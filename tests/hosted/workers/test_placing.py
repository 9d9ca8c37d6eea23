"""How many workers there are, and that they have the environments which this process would."""

import contextlib
import importlib
import itertools
import linecache
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import cartpole

import jppo
from jppo.hosted.make import Recipe
from jppo.hosted.workers import placing
from jppo.hosted.workers.choosing import Timing, Work, best_count, try_out
from jppo.hosted.workers.placing import Placement
from tests.host_toys import HostWalk
from tests.toys import tiny

LONG = Work(steps=10**9, envs=4, per_request=128)


@pytest.mark.parametrize(
    ("timing", "steps", "per_request", "cores", "count"),
    [
        (Timing(1e-5, 1e-5), 40_000, 128, 2, 0),
        (Timing(1e-5, 1e-5), 10**6, 128, 2, 2),
        (Timing(1e-5, 1e-5), 10**6, 1, 2, 0),
        (Timing(1e-4, 1e-4), 10**6, 128, 5, 4),  # a fifth would not shorten the longest share
        (Timing(1e-4, 1e-4), 10**6, 128, 64, 16),
        (Timing(1e-3, 5e-5), 10_000, 128, 2, 16),
        (Timing(1e-3, 1e-3), 10_000, 128, 1, 0),
        (Timing(1e-3, 1e-3), 10**6, 128, 1, 1),
        (Timing(1e-3, 4e-3), 10_000, 128, 4, 0),  # it has threads of its own
    ],
)
def test_the_count_follows_the_cores_and_the_step(timing, steps, per_request, cores, count):
    assert best_count(timing, Work(steps, 16, per_request), cores) == count


def numbered(source):
    def make():
        env = HostWalk()
        env.number = next(source)
        return env

    return make


@pytest.mark.parametrize("source", [iter(range(4)), (x for x in range(4))])
def test_a_factory_that_counts_stays_here_and_is_called_once_for_each(source):
    with contextlib.closing(Placement(Recipe(None, numbered(source)), LONG, None, None)) as placed:
        assert [env.number for env in placed.settle()._envs.envs] == [0, 1, 2, 3]
        assert (placed.workers, placed.reason) == (0, "they change data that they share")


def test_steps_that_share_data_stay_here_but_a_cache_is_no_obstacle():
    generator, cache = np.random.default_rng(0), {}

    class Noisy(HostWalk):
        def step(self, action):
            return super().step(generator.integers(2))

    class Cached(HostWalk):
        def __init__(self):
            super().__init__(wild=cache.setdefault("loaded", False))

    assert try_out(Recipe(None, Noisy), LONG).timing is None
    assert try_out(Recipe(None, Cached), LONG).timing.seconds > 0


def test_what_can_not_be_sent_stays_here_unless_workers_were_asked_for():
    lock = threading.Lock()
    recipe = Recipe(None, lambda: HostWalk(wild=lock.locked()))
    with contextlib.closing(Placement(recipe, LONG, None, None)) as placed:
        assert placed.settle().reset(0).shape == (4, 2)
        assert (placed.workers, "can't be pickled" in placed.reason) == (0, True)
    with pytest.raises(ValueError, match=r"can't run in a worker, since .+lock.+env_workers=0"):
        Placement(recipe, LONG, 2, None)


MODULE = """
from tests.host_toys import HostWalk
PAY = 1.0
class Paid(HostWalk):
    def step(self, action):
        return self._obs(), PAY, False, False, {}
"""


@pytest.mark.slow
def test_a_worker_has_what_a_script_has_changed_in_its_own_module(tmp_path, monkeypatch):
    (tmp_path / "paid.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "paid", importlib.import_module("paid"))
    monkeypatch.setattr("paid.PAY", 7.0)
    spec = gymnasium.envs.registration.EnvSpec("Paid-v0", "paid:Paid")
    monkeypatch.setitem(gymnasium.registry, "Paid-v0", spec)
    recipe = Recipe(None, lambda: gymnasium.make("Paid-v0", wild=False))
    with contextlib.closing(Placement(recipe, LONG, 2, None)) as placed:
        placed.settle().reset(0)
        assert placed.settle().step(np.zeros(4, int), False).reward.tolist() == [7] * 4


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["patch", "memory"])
def test_what_only_a_worker_shows_brings_the_environments_back(obstacle, monkeypatch):
    if obstacle == "patch":
        monkeypatch.setattr(cartpole.CartPoleEnv, "close", lambda self: None)
    else:
        monkeypatch.setattr(placing, "_memory_limit", lambda workers: 1000)
    recipe = Recipe(None, lambda: gymnasium.make("CartPole-v1"))
    with contextlib.closing(Placement(recipe, LONG, None, None)) as placed:
        assert placed.workers > 0
        assert placed.settle().reset(0).shape == (4, 4)
        assert placed.workers == 0
        assert {"patch": "CartPoleEnv.close", "memory": "GB"}[obstacle] in placed.reason


@pytest.mark.slow
def test_a_callback_that_changes_the_environment_reaches_it(monkeypatch):
    monkeypatch.setattr(placing, "best_count", lambda *_: 2)
    level, levels = {"pay": 0.0}, itertools.count(1)

    class Paid(HostWalk):
        def step(self, action):
            return self._obs(), level["pay"], True, False, {}

    options = {"env": Paid, "callback": lambda row: level.update(pay=next(levels))}
    metrics = jppo.run(tiny(), eval_every=32, eval_episodes=2, **options).metrics
    assert metrics["episode_return"].tolist() == metrics["eval_return"].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="the callback changes data that it reads"):
        jppo.run(tiny(), env_workers=1, **options)


@pytest.mark.slow
def test_a_change_to_shared_data_that_only_the_run_shows_is_not_split(monkeypatch):
    monkeypatch.setattr(placing, "best_count", lambda *_: 2)
    monkeypatch.setattr("jppo.hosted.workers.choosing._MOST_STEPS", 2)
    ended = []

    class Counting(HostWalk):
        def step(self, action):
            self._state[1] += 1
            if is_over := self._state[1] == 6:
                ended.append(0)
            return self._obs(), len(ended) * is_over, is_over, False, {}

    returns = jppo.run(tiny(), env=Counting).metrics["episode_return"].tolist()
    assert (returns, len(ended)) == ([2.5, 6.5, 12.5, 18.5], 20)
    with pytest.warns(UserWarning, match="Each worker has its own copy"):
        jppo.run(tiny(), env=Counting, env_workers=2)


@pytest.mark.slow
def test_a_scripts_cached_and_jitted_functions_its_log_and_its_lines_reach_a_worker(caplog):
    source = """if True:
        @functools.lru_cache
        def pay(x):
            return double(x)

        double = jax.jit(lambda x: 2 * x)

        class Mine(HostWalk):
            def step(self, action):
                logging.getLogger("simulator").info("stepped by %s", action)
                return self._obs(), float(pay(3)) // (1 - int(action)), False, False, {}
    """
    script = {"__name__": "__main__", "HostWalk": HostWalk}
    script |= {name: sys.modules[name] for name in ("functools", "logging", "jax")}
    linecache.cache["<cell>"] = 0, None, source.splitlines(keepends=True), "<cell>"
    exec(compile(source, "<cell>", "exec"), script)
    caplog.set_level("INFO", "simulator")
    with contextlib.closing(Placement(Recipe(None, script["Mine"]), LONG, 2, None)) as placed:
        placed.settle().reset(0)
        caplog.clear()
        assert placed.settle().step(np.zeros(4, int), False).reward.tolist() == [6] * 4
        assert caplog.messages == ["stepped by 0"] * 4
        with pytest.raises(RuntimeError, match=r'"<cell>", line 11, in step\n.+pay\(3\)'):
            placed.settle().step(np.ones(4, int), False)
