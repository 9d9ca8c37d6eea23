"""Normalization in jppo's real `learn`, against torch's BatchNorm1d over the pooled rollout."""

import jax
import numpy as np
import torch

import jppo
from tests.parity.torch_ppo import returns_of
from tests.toys import Toy, assert_close, random_rollout, tiny


def raw_advantages(rollout):
    data = {k: torch.as_tensor(x) for k, x in vars(rollout).items() if isinstance(x, np.ndarray)}
    return (returns_of(data) - data["values"]).reshape(-1, 1)


def batch_norm(features, **options):
    return torch.nn.BatchNorm1d(features, eps=1e-8, affine=False, dtype=torch.float64, **options)


def check_normalization(num_devices, mode):
    """Three rollouts in float64. The expected advantages ride along as extras."""

    def error(params, minibatch, predictions):
        return abs(minibatch.advantages - minibatch.extras)

    options = {"advantage_momentum": 0.4} if mode == "running" else {}
    config = tiny(
        num_envs=8,
        gamma=0.99,
        gae_lambda=0.95,
        num_devices=num_devices,
        advantage_norm=mode,
        normalize_obs=True,
        normalize_reward=False,
        **options,
    )
    rollouts = [random_rollout(8, 8, seed=seed) for seed in range(3)]
    norm = batch_norm(1)
    with jax.enable_x64(True):
        ppo = jppo.make_ppo(config, env=Toy(), extra_loss=error)
        state = ppo.init(jax.random.key(0))
        for k, rollout in enumerate(rollouts):
            norm.momentum = max(1 / (k + 1), 0.4)
            expected = norm.train()(raw_advantages(rollout))
            if mode == "running":
                expected = norm.eval()(raw_advantages(rollout))
            state, metrics = ppo.learn(
                state, rollout.replace(extras=expected.numpy().reshape(8, 8))
            )
            assert float(metrics["extra_loss"]) < 1e-12

    seen = batch_norm(2, momentum=1.0)
    seen(torch.as_tensor(np.concatenate([r.obs.reshape(-1, 2) for r in rollouts])).double())
    ours = state.learner.statistics.obs
    assert int(ours.count) == 192
    assert_close(np.asarray(ours.mean), seen.running_mean.numpy(), 1e-8)
    assert_close(np.asarray(ours.var), seen.running_var.numpy() * 191 / 192, 1e-8)
