"""Against Stable-Baselines3's own `PPO.train()` and rollout buffer, which work in float32."""

from unittest import mock

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

import jppo
from tests.parity import bridge
from tests.parity.bridge import ENVS, STEPS

EPOCHS, MINIBATCHES, RATE = 3, 4, 3e-3

pytestmark = pytest.mark.usefixtures("each_path")


class Spaces(gymnasium.Env):
    def __init__(self, continuous):
        self.observation_space = gymnasium.spaces.Box(-10, 10, (2,))
        self.action_space = self.observation_space if continuous else gymnasium.spaces.Discrete(3)


def make_model(continuous, max_grad_norm, target_kl):
    model = sb3.PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: Spaces(continuous)] * ENVS),
        n_steps=STEPS,
        batch_size=STEPS * ENVS // MINIBATCHES,
        n_epochs=EPOCHS,
        learning_rate=RATE,
        ent_coef=0.01,
        vf_coef=0.25,
        max_grad_norm=max_grad_norm or np.inf,
        target_kl=target_kl,
        policy_kwargs={"net_arch": list(bridge.SIZES["hidden_sizes"]), "ortho_init": False},
        seed=0,
        device="cpu",
    )
    model.set_logger(Logger(None, []))
    return model


def fill(buffer, rollout):
    """As SB3's collector does it: the value after a time limit is folded into the reward."""
    cut_short = rollout.truncated & ~rollout.terminated
    rewards = rollout.rewards + 0.99 * rollout.next_values * cut_short
    ended = rollout.terminated | rollout.truncated
    for t in range(STEPS):
        values, log_probs = (
            torch.as_tensor(rollout.values[t]),
            torch.as_tensor(rollout.log_probs[t]),
        )
        buffer.add(rollout.obs[t], rollout.actions[t], rewards[t], ended[t - 1], values, log_probs)
    buffer.compute_returns_and_advantage(torch.as_tensor(rollout.next_values[-1]), ended[-1])


@bridge.away_from_the_clips
def run_both(continuous, max_grad_norm=None, target_kl=None, record=True, *, seed):
    config = jppo.Config(
        **bridge.SIZES,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=RATE,
        gamma=0.99,
        gae_lambda=0.95,
        normalize_obs=False,
        entropy_coef=0.01,
        value_coef=2 * 0.25,
        max_grad_norm=max_grad_norm,
        target_kl=target_kl,
        normalize_reward=False,
        advantage_norm="minibatch",
        advantage_ddof=1,
        advantage_eps_mode="std",
    )
    model = make_model(continuous, max_grad_norm, target_kl)
    policy, nets = model.policy, model.policy.mlp_extractor
    torsos = {"actor": (nets.policy_net[::2], None), "critic": (nets.value_net[::2], None)}
    parts = (torsos, policy.action_net, policy.value_net, getattr(policy, "log_std", None))

    def evaluate(obs, actions):
        _, log_probs, _ = policy.evaluate_actions(obs.flatten(0, 1), actions.flatten(0, 1))
        return log_probs.reshape(STEPS, ENVS)

    rollout = bridge.off_policy_rollout(evaluate, continuous, "float32", seed)
    if target_kl is not None:  # on-policy, so that the KL starts from zero and grows
        log_probs = evaluate(torch.as_tensor(rollout.obs), torch.as_tensor(rollout.actions))
        rollout = rollout.replace(log_probs=log_probs.detach().numpy())
    order, _ = bridge.random_orders(config)
    ours = bridge.run_jppo(config, continuous, bridge.export(*parts), rollout, order, record)

    fill(model.rollout_buffer, rollout)
    gradients = []
    policy.optimizer.register_step_pre_hook(
        lambda *_: gradients.append(bridge.export(*parts, gradients=True))
    )
    env_major = (order % ENVS * STEPS + order // ENVS).reshape(EPOCHS, -1)
    with mock.patch("numpy.random.permutation", side_effect=list(env_major)):
        model.train()
    log = model.logger.name_to_value
    losses = {
        "policy_loss": log["train/policy_gradient_loss"],
        "value_loss": log["train/value_loss"] / 2,
        "entropy": -log["train/entropy_loss"],
        "clip_fraction": log["train/clip_fraction"],
        "explained_variance": log["train/explained_variance"],
    }
    return ours, bridge.Outcome(losses, bridge.stack(gradients), bridge.export(*parts))


def test_raw_gradients_losses_and_parameters(continuous):
    bridge.assert_parity(*run_both(continuous), bridge.TOLERANCE["float32"])


def test_with_gradient_clipping_and_jppos_own_adam(continuous):
    ours, theirs = run_both(continuous, max_grad_norm=0.5, record=False)
    assert ours.losses["grad_norm"] > 0.5
    bridge.assert_parity(ours, theirs, bridge.TOLERANCE["float32"])


def test_both_stop_at_the_same_minibatch():
    ours, theirs = run_both(continuous=True, target_kl=2e-3)
    assert 1 < len(theirs.gradients["log_std"]) < EPOCHS * MINIBATCHES
    bridge.assert_parity(ours, theirs, bridge.TOLERANCE["float32"])
