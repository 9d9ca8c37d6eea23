"""Giving jppo's real `learn` and a torch model the same weights, batch and minibatch order."""

import functools
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from gymnax.environments import spaces

import jppo
from jppo.migrations import FORMER_DEFAULTS
from jppo.policy.acting import History
from jppo.ppo import epochs
from tests.parity import torch_ppo
from tests.toys import BOX, Toy, assert_close, random_rollout, with_learner

STEPS, ENVS = 32, 8
SIZES = {
    "num_steps": STEPS,
    "num_envs": ENVS,
    "hidden_sizes": (torch_ppo.HIDDEN, torch_ppo.HIDDEN),
    "num_devices": 1,
}
# In float32 the two sides round differently in each of up to 320 steps.
TOLERANCE = {"float64": 1e-8, "float32": 2e-5}


@dataclass
class Outcome:
    """`gradients` are those that reach the optimizer, with a leading axis of steps."""

    losses: dict
    gradients: dict | None
    params: dict


def assert_parity(ours, theirs, tolerance):
    assert_close({name: ours.losses[name] for name in theirs.losses}, theirs.losses, tolerance)
    if ours.gradients is not None:
        assert_close(ours.gradients, theirs.gradients, tolerance)
    assert_close(ours.params, theirs.params, tolerance)


def export(torsos, policy, value, log_std, gradients=False):
    """torch's parameters, or their gradients, in jppo's layout.

    `torsos` maps each role to its linear layers and its recurrent layer, if any.
    """

    def read(p):
        return (p.grad if gradients else p).detach().numpy().copy()

    def torso(layers, rnn):
        dense = [{"kernel": read(layer.weight).T, "bias": read(layer.bias)} for layer in layers]
        tree = {"mlp": {f"dense_{i}": layer for i, layer in enumerate(dense)}}
        if rnn is not None:
            layer = {"input": {"kernel": read(rnn.weight_ih_l0).T, "bias": read(rnn.bias_ih_l0)}}
            if isinstance(rnn, torch.nn.RNNBase):
                layer["recurrent_kernel"] = read(rnn.weight_hh_l0).T
            if isinstance(rnn, torch.nn.GRU):
                layer["recurrent_bias"] = read(rnn.bias_hh_l0)[-rnn.hidden_size :]
            tree["memory"] = {"layer_0": layer}
        return tree

    tree = {role: torso(*parts) for role, parts in torsos.items()}
    for name, head in {"policy": policy, "value": value}.items():
        tree[name] = {"kernel": read(head.weight), "bias": read(head.bias)}
    return tree if log_std is None else tree | {"log_std": read(log_std)}


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def recording_adam(steps):
    """Adam that also keeps the gradients of each of its `steps` in its state."""

    def init(params):
        return 0, jax.tree.map(lambda p: jnp.zeros((steps, *p.shape), p.dtype), params)

    def update(grads, state, params=None):
        return grads, (
            state[0] + 1,
            jax.tree.map(lambda r, g: r.at[state[0]].set(g), state[1], grads),
        )

    record = optax.GradientTransformation(init, update)
    return lambda rate: optax.chain(record, optax.adam(rate, eps=1e-5))


def away_from_the_clips(run):
    """Run on the first batch with which no value in torch comes within 1e-5 of a clip's bound.

    The gradient jumps at a bound, so that close to one, float32's rounding decides it, and two
    correct programs part ways. Only torch's side is watched, so this can't hide a fault in jppo.
    """

    @functools.wraps(run)
    def retrying(*args, **kwargs):
        for seed in range(5):
            with _WatchClips() as watch:
                outcomes = run(*args, **kwargs, seed=seed)
            if watch.margin > 1e-5:
                return outcomes
        raise RuntimeError("Every batch came close to a clip's bound.")

    return retrying


class _WatchClips(torch.overrides.TorchFunctionMode):
    margin = np.inf

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.clamp, torch.Tensor.clamp) and len(args) == 3:
            x, low, high = args
            if x.dtype == torch.float32:
                self.margin = min(self.margin, (x - low).abs().min(), (x - high).abs().min())
        return func(*args, **kwargs or {})


def off_policy_rollout(evaluate, continuous, dtype, seed, most_log_ratio=np.inf):
    """A rollout whose ratios and values fall on both sides of every clip."""
    rng = np.random.default_rng(1 + seed)
    rollout = random_rollout(STEPS, ENVS, seed=seed, box_actions=continuous)
    if not continuous:
        rollout = rollout.replace(actions=rng.integers(3, size=(STEPS, ENVS)))
    rollout = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, rollout)
    rollout = rollout.replace(rewards=rollout.rewards / 4 - 1)
    with torch.no_grad():
        log_probs = evaluate(torch.as_tensor(rollout.obs), torch.as_tensor(rollout.actions)).numpy()
    log_ratio = rng.normal(size=log_probs.shape) * rng.choice([0.15, 1.5], size=log_probs.shape)
    assert (log_ratio > np.log(5)).sum() > 8
    log_ratio = np.minimum(log_ratio, most_log_ratio)
    return rollout.replace(log_probs=(log_probs - log_ratio).astype(dtype))


def random_orders(config):
    """The order of each device's own chunks, and the same minibatches numbered over all envs."""
    rng, envs = np.random.default_rng(2), ENVS // config.num_devices
    chunks = STEPS // (config.chunk_length or 1) * envs
    local = np.stack([rng.permutation(chunks) for _ in range(config.num_epochs)])
    local = local.reshape(config.num_epochs * config.num_minibatches, -1)
    shares = [local // envs * ENVS + d * envs + local % envs for d in range(config.num_devices)]
    return local, np.concatenate(shares, axis=1)


def run_jppo(config, continuous, params, rollout, order, record, algorithm=None):
    """jppo's `learn`, with only its random order replaced. `record=False` is its own Adam."""
    env = Toy(actions=BOX if continuous else spaces.Discrete(3))
    optimizer = recording_adam(len(order)) if record else None
    ppo = jppo.make_ppo(config, env=env, optimizer=optimizer, algorithm=algorithm)

    def learn(params, rollout):
        state = with_learner(ppo.init(jax.random.key(0)), params=params)
        state, metrics = ppo.learn(state, rollout)
        return state.learner, metrics

    with mock.patch.object(epochs, "minibatch_order", return_value=order):
        learner, metrics = jax.jit(learn)(params, rollout)
    count, gradients = learner.opt_state[0] if record else (0, None)
    gradients = jax.tree.map(lambda g: np.asarray(g)[: int(count)], gradients)
    return Outcome(*jax.device_get((metrics, gradients, learner.params)))


@away_from_the_clips
def run_both(
    config,
    settings,
    continuous,
    dtype="float64",
    record=True,
    *,
    algorithm=None,
    most_log_ratio=np.inf,
    seed,
):
    """The outcomes of jppo under `config`, and of the plain torch reference under `settings`."""
    torch.manual_seed(0)
    memory = None if config.memory == "none" else config.memory
    model = torch_ppo.ActorCritic(continuous, memory, config.shared_torso).to(getattr(torch, dtype))
    roles = (
        {"torso": model.actor}
        if config.shared_torso
        else {"actor": model.actor, "critic": model.critic}
    )
    torsos = {role: ((t.first, t.second), t.rnn) for role, t in roles.items()}
    parts = (torsos, model.policy, model.value, model.log_std)

    def evaluate(obs, actions):
        zeros = [torch.zeros(ENVS, torch_ppo.MEMORY, dtype=obs.dtype)] * (1 + (memory == "lstm"))
        return model(obs, actions, torch.zeros(STEPS, ENVS, dtype=bool), (zeros, zeros))[0]

    rollout = off_policy_rollout(evaluate, continuous, dtype, seed, most_log_ratio)
    data = {k: torch.as_tensor(x) for k, x in vars(rollout).items() if isinstance(x, np.ndarray)}
    ended = rollout.terminated | rollout.truncated
    starts = np.concatenate([np.arange(ENVS)[None] % 2 == 0, ended[:-1]])
    data["starts"], carries = torch.as_tensor(starts), None
    if memory:
        shape = (2, 1 + (memory == "lstm"), STEPS // config.chunk_length, ENVS, torch_ppo.MEMORY)
        actor, critic = np.random.default_rng(3).normal(size=shape).astype(dtype)
        carries = [list(torch.as_tensor(actor)), list(torch.as_tensor(critic))]
        carry = {
            role: {"layers": {"layer_0": tuple(parts) if memory == "lstm" else parts[0]}}
            for role, parts in {"actor": actor, "critic": critic}.items()
        }
        history = History(carry=carry, episode_start=starts[:: config.chunk_length])
        rollout = rollout.replace(history=history)

    local, order = random_orders(config)
    with jax.enable_x64(dtype == "float64"):
        ours = run_jppo(config, continuous, export(*parts), rollout, local, record, algorithm)

    gradients = []
    losses = torch_ppo.update(
        model,
        settings,
        data,
        order,
        carries,
        config.chunk_length or 1,
        before_step=lambda: gradients.append(export(*parts, gradients=True)),
    )
    return ours, Outcome(losses, stack(gradients), export(*parts))


def named(**fields):
    return jppo.Config.preset("torch_dual_clip", **SIZES | fields)


def by_the_papers(**fields):
    """jppo's default formulas, with every clip on, and the reference's settings for the same."""
    clips = {"dual_clip": 5.0, "value_clip": 0.2, "max_grad_norm": None}
    steps = {"num_epochs": 3, "num_minibatches": 4, "learning_rate": 3e-3, "entropy_coef": 0.01}
    config = jppo.Config(
        **FORMER_DEFAULTS | SIZES | clips | steps | {"normalize_reward": False} | fields
    )
    return config, torch_ppo.Settings(quirks=False, normalize=True, learning_rate=3e-3)
