"""Whoever steps the environments, a rollout has the same bits, and is the one that JAX gathers."""

import random
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jppo
from jppo.hosted.workers.pool import WorkerEnvs
from tests.extending.test_acting import ALTERNATING
from tests.host_toys import HostWalk
from tests.hosted.test_hosted import MEMORY, collect_on_host
from tests.toys import Walk, assert_close, assert_same, shaken, tiny


class Own(nn.Module):
    is_sorted: bool = False

    @nn.compact
    def __call__(self, obs):
        x = nn.tanh(nn.Dense(8)(obs))
        if self.is_sorted:  # by a call into this process
            x = x + jax.pure_callback(
                np.sort, x, jax.lax.stop_gradient(x), vmap_method="expand_dims"
            )
        return nn.Dense(2)(x), nn.Dense(1)(x)


def path(name, fields, parts, *, is_whole=True, slow=True):
    return pytest.param(fields, parts, is_whole, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("fields", "parts", "is_whole"),
    [
        path("memory", MEMORY, {}, slow=False),
        path("a block for each", {"hidden_sizes": (256, 256), "activation": "elu"}, {}),
        path("own network", {"hidden_sizes": (64, 64)}, {"network": Own()}),
        path("callback", {"hidden_sizes": (64, 64)}, {"network": Own(True)}, is_whole=False),
        path("act", MEMORY, {"algorithm": ALTERNATING}, is_whole=False),
    ],
)
def test_workers_gather_the_rollout_that_jax_does(fields, parts, is_whole):
    config = tiny(info_keys=("height",), num_envs=16, **fields)
    ppo = jppo.make_ppo(config, env=Walk(), **parts)
    state, expected = ppo.collect(ppo.collect(shaken(ppo.init(jax.random.key(0)), 0.1))[0])
    job, ours, rollout = collect_on_host(config, HostWalk, 2, workers=3, **parts)
    assert isinstance(job._source._envs, WorkerEnvs)
    assert (job._source._actor is None, job._source._perceptron) == (is_whole, None)
    assert_close(rollout, expected)
    assert_close(ours.collector, state.collector.replace(env_state=()))
    assert_same(collect_on_host(config, HostWalk, 2, workers=0, **parts)[1:], (ours, rollout))


@pytest.mark.slow
def test_each_environment_has_its_own_random_streams_even_of_the_global_generators():
    import torch

    class Dice(HostWalk):
        """It has nested spaces and a mask, and draws from each generator that people use."""

        observation_space = spaces.Dict(
            draws=spaces.Box(0, 1, (4,)), board=spaces.Box(0, 255, (40, 40, 1), np.uint8)
        )
        action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])

        def __init__(self):
            self._maze, self._draw = np.random.rand(), random.random

        def reset(self, *, seed=None, options=None):
            super(HostWalk, self).reset(seed=seed)
            return self._observe()

        def step(self, action):
            assert action[0] != self._illegal
            obs, info = self._observe()
            return obs, action[1].sum(), np.random.rand() < 0.1, random.random() < 0.1, info

        def _observe(self):
            draws = np.float32(
                [self._maze, np.random.rand(), self._draw(), self.np_random.random()]
            )
            draws[1] = (draws[1] + torch.rand(()).item()) % 1
            board, self._illegal = (
                self.np_random.integers(256, size=(40, 40, 1)),
                random.randrange(3),
            )
            mask = np.arange(3) != self._illegal, None
            return {"draws": draws, "board": board.astype(np.uint8)}, {"action_mask": mask}

    before = np.random.get_state()[1].copy(), random.getstate()
    here, there = (
        collect_on_host(tiny(num_steps=48, total_timesteps=192), Dice, workers=n)[2] for n in (0, 3)
    )
    assert_same(here, there)
    draws = np.asarray(here.obs["draws"])
    assert len(np.unique(draws[..., 0])) == 4
    assert len(np.unique(draws[..., 1:])) == draws[..., 1:].size
    assert (np.random.get_state()[1] == before[0]).all()
    assert random.getstate() == before[1]


@pytest.mark.slow
def test_workers_get_their_program_also_when_the_compilation_cache_is_full(tmp_path):
    script = f"""if True:
        import jax, jppo
        jppo.setup(compilation_cache={str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        config = jppo.Config(env="gymnasium/CartPole-v1", num_steps=8, total_timesteps=128)
        config = config.replace(layer_norm=True)  # which NumPy leaves to XLA
        for workers in (0, 1, 1):
            jax.clear_caches()
            print(jppo.run(config, env_workers=workers, progress=False).metrics["entropy"].tolist())
    """
    lines = subprocess.check_output([sys.executable, "-c", script], timeout=300).splitlines()
    assert lines == [lines[0]] * 3
