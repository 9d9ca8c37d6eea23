"""PPO in plain torch, as the reference. It shares no code with jppo."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

HIDDEN, MEMORY = 8, 6


@dataclass(frozen=True)
class Settings:
    """By default the standalone dual-clip variant. `quirks=False` follows the papers."""

    quirks: bool = True
    normalize: bool = False
    dual_clip: float | None = 5.0
    clip_value: bool = True
    max_grad_norm: float | None = None
    clip_like_torch: bool = True  # by max_norm / (norm + 1e-6), where jppo has no 1e-6
    clip_eps: float = 0.2
    learning_rate: float = 3e-4
    entropy_coef: float = 0.01
    spo_eps: float | None = None  # either of these replaces the clipped objective
    kl_beta: float | None = None


class MinGRU(nn.Module):
    """One step at a time, with the interface and the names of torch's own recurrent layers."""

    def __init__(self, inputs, size):
        super().__init__()
        linear = nn.Linear(inputs, 2 * size)
        self.weight_ih_l0, self.bias_ih_l0 = linear.weight, linear.bias

    def forward(self, x, h):
        z, candidate = nn.functional.linear(x, self.weight_ih_l0, self.bias_ih_l0).chunk(2, -1)
        h = torch.lerp(h, candidate, z.sigmoid())
        return h, h


class Torso(nn.Module):
    def __init__(self, memory):
        super().__init__()
        kinds = {"lstm": nn.LSTM, "gru": nn.GRU, "mingru": MinGRU}
        self.rnn = kinds[memory](2, MEMORY) if memory else None
        self.first, self.second = (
            nn.Linear(MEMORY if memory else 2, HIDDEN),
            nn.Linear(HIDDEN, HIDDEN),
        )
        if isinstance(self.rnn, nn.RNNBase):
            # Where torch has two biases that add up, each would take an Adam step. Only the
            # GRU's last third is a bias of its own, so the rest stay at zero.
            own = torch.arange(len(self.rnn.bias_hh_l0)) >= (2 if memory == "gru" else 4) * MEMORY
            self.rnn.bias_hh_l0.data *= own
            self.own_bias = own

    def forward(self, x, starts, carry):
        """`x` is [steps, chunks, 2]; `carry` is a tensor [chunks, MEMORY], or a pair."""
        if self.rnn is not None:
            state, outputs = [part[None] for part in carry], []
            for x_t, start in zip(x, starts, strict=True):
                state = [part * ~start[None, :, None] for part in state]
                y, state = self.rnn(x_t[None], tuple(state) if len(state) == 2 else state[0])
                state = list(state) if isinstance(state, tuple) else [state]
                outputs.append(y[0])
            x = torch.stack(outputs)
        return torch.tanh(self.second(torch.tanh(self.first(x))))


class ActorCritic(nn.Module):
    def __init__(self, continuous, memory=None, shared=False):
        super().__init__()
        self.actor = Torso(memory)
        self.critic = self.actor if shared else Torso(memory)
        self.policy, self.value = nn.Linear(HIDDEN, 2 if continuous else 3), nn.Linear(HIDDEN, 1)
        self.log_std = nn.Parameter(torch.tensor([-0.3, 0.2])) if continuous else None

    def forward(self, obs, actions, starts=None, carries=(None, None)):
        """Log-probabilities, entropies, values and the policy."""
        output = self.policy(self.actor(obs, starts, carries[0]))
        if self.log_std is None:
            policy = torch.distributions.Categorical(logits=output)
        else:
            normal = torch.distributions.Normal(output, self.log_std.exp())
            policy = torch.distributions.Independent(normal, 1)
        values = self.value(self.critic(obs, starts, carries[1]))[..., 0]
        return policy.log_prob(actions), policy.entropy(), values, policy


def returns_of(data, gamma=0.99, lam=0.95):
    """The lambda-return, by its own recursion rather than by that of the advantages."""
    returns = torch.zeros_like(data["rewards"])
    for t in reversed(range(len(returns))):
        ahead = data["next_values"][t]
        if t + 1 < len(returns):
            mixed = ahead + lam * (returns[t + 1] - data["values"][t + 1])
            ahead = torch.where(data["truncated"][t], ahead, mixed)
        returns[t] = data["rewards"][t] + gamma * ahead * ~data["terminated"][t]
    return returns


def losses(settings, outputs, batch, old_policy):
    (log_probs, entropy, values, policy), eps = outputs, settings.clip_eps
    advantages, log_ratio = batch["advantages"], log_probs - batch["log_probs"]
    ratio = log_ratio.exp()
    surrogate = torch.min(ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages)
    if settings.dual_clip is not None:
        bounded = torch.max(surrogate, settings.dual_clip * advantages)
        surrogate = bounded if settings.quirks else torch.where(advantages < 0, bounded, surrogate)
    extra = {}
    if settings.spo_eps is not None:
        surrogate = (
            ratio * advantages - advantages.abs() * (ratio - 1).square() / 2 / settings.spo_eps
        )
    if settings.kl_beta is not None:
        kl = torch.distributions.kl_divergence(old_policy, policy)
        surrogate, extra = ratio * advantages - settings.kl_beta * kl, {"kl": kl.mean()}

    error = (values - batch["returns"]).square()
    if settings.clip_value:
        clipped = batch["values"] + (values - batch["values"]).clamp(-eps, eps)
        choose = torch.min if settings.quirks else torch.max
        error = choose(error, (clipped - batch["returns"]).square())
    return extra | {
        "policy_loss": -surrogate.mean(),
        "value_loss": 0.5 * error.mean(),
        "entropy": entropy.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": ((ratio - 1).abs() > eps).to(ratio.dtype).mean(),
    }


def update(model, settings, data, order, carries=None, chunk_length=1, before_step=lambda: None):
    """One whole update, in place. Returns the means of the losses over all minibatches.

    `data` holds [T, B] tensors. Each row of `order` is a minibatch of chunks, numbered c * B + b.
    """
    data = data | {"returns": returns_of(data)}
    advantages = data["returns"] - data["values"]
    if settings.normalize and settings.quirks:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
    elif settings.normalize:
        advantages = (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()
    data["advantages"] = advantages

    optimizer, logs = torch.optim.Adam(model.parameters(), settings.learning_rate, eps=1e-5), []
    old_model = copy.deepcopy(model)
    for chunks in order:
        c, b = np.divmod(chunks, advantages.shape[1])
        t = c * chunk_length + np.arange(chunk_length)[:, None]
        batch = {name: x[t, b] for name, x in data.items()}
        first = [[part[c, b] for part in carry] for carry in carries] if carries else (None, None)
        inputs = batch["obs"], batch["actions"], batch["starts"], first
        with torch.no_grad():
            old_policy = old_model(*inputs)[3] if settings.kl_beta else None
        terms = losses(settings, model(*inputs), batch, old_policy)
        bonus = settings.entropy_coef * terms["entropy"]
        optimizer.zero_grad()
        (terms["policy_loss"] + 0.5 * terms["value_loss"] - bonus).backward()
        for torso in {model.actor, model.critic}:
            if isinstance(torso.rnn, nn.RNNBase):
                torso.rnn.bias_hh_l0.grad *= torso.own_bias
        terms["grad_norm"] = _clip(list(model.parameters()), settings)
        before_step()
        optimizer.step()
        logs.append({name: x.item() for name, x in terms.items()})
    return {name: np.mean([log[name] for log in logs]) for name in logs[0]}


def _clip(parameters, settings):
    if settings.max_grad_norm is not None and settings.clip_like_torch:
        return nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
    norm = torch.cat([p.grad.ravel() for p in parameters]).norm()
    for p in parameters if settings.max_grad_norm is not None else ():
        p.grad *= min(1, settings.max_grad_norm / norm.item())
    return norm
