"""TD3+BC against plain torch, written from the paper, on the same rows and the same noise."""

import copy
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jppo
from jppo.math.trees import take
from jppo.offline.agent import Batch
from jppo.offline.train import make_offline_trainer
from jppo.policy.parts import Parts
from tests.offline.data import columns
from tests.toys import assert_close, shaken

STEPS, BATCH, BOUND = 6, 32, 2.0


def mlp(torso, head):
    layers = [(torso[f"dense_{i}"]["kernel"].T, torso[f"dense_{i}"]["bias"]) for i in range(2)]
    modules = []
    for weight, bias in [*layers, (head["kernel"], head["bias"])]:
        linear = torch.nn.Linear(*weight.shape[::-1])
        linear.weight.data, linear.bias.data = (torch.tensor(np.array(x)) for x in (weight, bias))
        modules += [linear, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules[:-1])


def networks(actor, critics):
    return [
        mlp(actor["actor"]["mlp"], actor["policy"]),
        *(mlp(c["mlp"], c["value"]) for c in critics),
    ]


def weights(modules):
    return [p.detach().numpy() for module in modules for p in module.parameters()]


def in_torch(live, data, config, rows, noises):
    """Returns the target networks and the losses, and trains `live` in place."""
    (actor, *critics), targets, losses = live, copy.deepcopy(live), []
    actor_adam, critic_adam = (
        torch.optim.Adam(
            itertools.chain(*(m.parameters() for m in side)), config.learning_rate, eps=1e-5
        )
        for side in ([actor], critics)
    )
    mean, std = data.obs.mean(0), np.sqrt(data.obs.var(0) + 1e-8)
    obs, next_obs = (torch.tensor((x - mean) / std) for x in (data.obs, data.next_obs))

    def q(critic, s, a):
        return critic(torch.cat([s, a], dim=1))[:, 0]

    def walk(row):
        total = 0.0
        for k in range(config.n_step):
            total += config.gamma**k * data.rewards[row + k]
            if data.ended[row + k]:
                break
        return total, 0.0 if data.terminated[row + k] else config.gamma ** (k + 1), row + k

    for step, (batch, noise) in enumerate(zip(rows, noises, strict=True), 1):
        s, a = obs[batch], torch.tensor(data.actions[batch] / BOUND)
        sums, discounts, lasts = map(np.array, zip(*map(walk, batch), strict=True))
        with torch.no_grad():
            smoothing = (config.policy_noise * torch.tensor(noise)).clamp(
                -config.noise_clip, config.noise_clip
            )
            later = (targets[0](next_obs[lasts]).tanh() + smoothing).clamp(-1, 1)
            value = torch.min(*(q(critic, next_obs[lasts], later) for critic in targets[1:]))
            y = (
                torch.tensor(sums, dtype=value.dtype)
                + torch.tensor(discounts, dtype=value.dtype) * value
            )
        loss = sum(torch.nn.functional.mse_loss(q(critic, s, a), y) for critic in critics)
        critic_adam.zero_grad()
        loss.backward()
        critic_adam.step()
        losses.append([loss.item(), np.nan])
        if step % config.policy_delay == 0:
            chosen = actor(s).tanh()
            value = q(critics[0], s, chosen)
            loss = -config.alpha / value.abs().mean().detach() * value.mean()
            loss = loss + torch.nn.functional.mse_loss(chosen, a)
            actor_adam.zero_grad()
            loss.backward()
            actor_adam.step()
            losses[-1][1] = loss.item()
            for trailing, current in zip(weights(targets), weights(live), strict=True):
                trailing += config.tau * (current - trailing)
    return targets, np.array(losses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x64", "n_step", "tolerance"), [(True, 1, 1e-8), (True, 3, 1e-8), (False, 3, 2e-5)]
)
def test_six_steps(x64, n_step, tolerance):
    config = jppo.OfflineConfig(
        algorithm="td3bc", hidden_sizes=(16, 16), n_step=n_step, tau=0.1, policy_noise=0.6
    )
    logged = columns()
    logged["actions"] = np.vstack([[BOUND, BOUND], BOUND * logged["actions"][1:]])
    rows = np.random.default_rng(0).integers(60, size=(STEPS, BATCH))
    with jax.enable_x64(x64):
        data, keys = jppo.load_dataset(logged), jax.random.split(jax.random.key(1), STEPS)
        trainer = make_offline_trainer(config, data, Parts())
        prepared = jax.jit(trainer.prepare)(data)
        state = shaken(jax.jit(trainer.init)(jax.random.key(0), prepared))
        state.extras["targets"]["actor"] = state.learner.params
        live = networks(state.learner.params, state.extras["critics"])

        def step(state, draws):
            batch = Batch(
                rows=draws[0],
                data=take(prepared.dataset, draws[0]),
                columns=take(prepared.columns, draws[0]),
            )
            state, metrics = trainer.algorithm.step(
                trainer.agent(state, prepared), state, batch, draws[1]
            )
            state = state.replace(learner=state.learner.replace(steps=state.learner.steps.add(1)))
            return state, jnp.stack([metrics["value_loss"], metrics["policy_loss"]])

        state, losses = jax.device_get(jax.lax.scan(step, state, (rows, keys)))
        noises = [np.array(jax.random.normal(key, (BATCH, 2))) for key in keys]

    targets, expected = in_torch(live, data, config, rows, noises)
    assert np.isnan(losses).tolist() == [[False, True], [False, False]] * 3  # the actor waits
    assert_close(losses, expected, tolerance, nan_ok=True)
    assert_close(
        weights(networks(state.learner.params, state.extras["critics"])), weights(live), tolerance
    )
    assert_close(weights(networks(**state.extras["targets"])), weights(targets), tolerance)
