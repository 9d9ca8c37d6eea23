"""Policies of every kind, and a check of an export in a process that never imports jppo."""

import subprocess
import sys

import gymnasium.spaces as gym
import jax
import numpy as np

import jppo
from jppo.envs import spaces
from jppo.envs.base import detached
from tests.toys import assert_close, shaken, tiny

VECTOR, SMALL = gym.Box(-1, 1, (3,)), {"memory_size": 8, "hidden_sizes": (8,)}
MASKED = gym.Dict(place=gym.Discrete(5), speed=VECTOR, action_mask=gym.MultiBinary(6))
CASES = {
    "mlp": (VECTOR, gym.Box(-2, 3, (2,)), {"normalize_obs": True, "squash_actions": True}),
    "masked": (MASKED, gym.Discrete(6), {"normalize_obs": True}),
    "cnn": (gym.Box(0, 255, (6, 6, 2), np.uint8), gym.MultiDiscrete([2, 3]), {}),
    "gru": (VECTOR, VECTOR, {"memory": "gru", "normalize_obs": True, **SMALL}),
    "lstm": (VECTOR, gym.Discrete(3), {"memory": "lstm", "memory_feedback": True, **SMALL}),
    "mingru": (VECTOR, VECTOR, {"memory": "mingru", "memory_layers": 2, **SMALL}),
    "beta": (VECTOR, gym.Box(-2, 3, (2,)), {"action_distribution": "beta", "layer_norm": True}),
    "robot": (
        VECTOR,
        VECTOR,
        {"state_dependent_std": True, "squash_actions": True, "critic_hidden_sizes": (4,)},
    ),
    "student": (
        VECTOR,
        VECTOR,
        {"actor_obs": ("0", "2"), "memory": "gru", "normalize_obs": True, **SMALL},
    ),
    "set": (
        gym.Dict(items=gym.Box(-1, 1, (4, 2)), is_item=gym.MultiBinary(4)),
        gym.Discrete(5),
        {"normalize_obs": True, "memory": "stack", "memory_window": 2},
    ),
    "stack": (VECTOR, VECTOR, {"memory": "stack", "memory_window": 3}),
    "transformer": (VECTOR, VECTOR, {"memory": "transformer", "memory_window": 3, **SMALL}),
}
PLAYER = """
import sys
import numpy as np

path, given = sys.argv[1], dict(np.load(sys.argv[2]))
if path.endswith(".onnx"):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    shapes = {x.name: x.shape for x in session.get_inputs()}
    act = lambda inputs: session.run(None, inputs)
else:
    import jax

    exported = jax.export.deserialize(bytearray(open(path, "rb").read()))
    names = [*(n for n in given if n != "reward"), "carry", "reward"]
    shapes = {name: x.shape for name, x in zip(names, exported.in_avals)}

    def act(inputs):
        args, _ = exported.in_tree.unflatten([inputs[name] for name in shapes])
        return jax.tree.leaves(exported.call(*args))

state = {"carry": np.zeros((3, shapes["carry"][1]), np.float32)} if "carry" in shapes else {}
actions = []
for t in range(6):
    action, *carry = act({name: x[t] for name, x in given.items() if name in shapes} | state)
    actions.append(action)
    if carry:
        state["carry"] = np.array(carry[0])
        state["carry"][0] *= t != 2  # the first episode ends
assert "jppo" not in sys.modules
np.save(sys.argv[3], actions)
"""


def check_export(case, path):
    obs_space, action_space, fields = CASES[case]
    env = detached(case, spaces.from_gym(obs_space), spaces.from_gym(action_space))
    ppo = jppo.make_ppo(tiny(**fields), env=env)
    policy = ppo.policy(shaken(ppo.init(jax.random.key(0)), 0.2))
    params = policy.params
    if case == "lstm":  # its outputs are so small that a bias would decide every greedy action
        params = jax.tree.map_with_path(lambda path, x: x * (path[-1].key != "bias"), params)
    policy = policy.replace(
        params=params, obs_moments=jax.tree.map(lambda x: x + 1, policy.obs_moments)
    )
    jppo.export(policy, path)

    batched = gym.Tuple([obs_space] * 18, seed=0).sample()
    obs = jax.tree.map(lambda *x: np.reshape(x, (6, 3, *np.shape(x[0]))), *map(_plain, batched))
    obs = jax.tree.map(lambda s, x: x.astype(spaces.dtype(s)), env.observation_space, obs)
    rewards, history, expected = np.float32(np.random.default_rng(0).normal(size=(6, 3))), None, []
    for t in range(6):
        action, history = policy.act(jax.tree.map(lambda x, t=t: x[t], obs), history)
        history = history.observe(reward=rewards[(t + 1) % 6], ended=[t == 2, False, False])
        expected.append(action)

    obs = obs[..., [0, 2]] if case == "student" else obs
    named = {f"obs.{k}": x for k, x in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    np.savez(path.with_name("inputs.npz"), **named, reward=rewards)
    files = [path, path.with_name("inputs.npz"), path.with_name("actions.npy")]
    subprocess.run([sys.executable, "-c", PLAYER, *files], check=True, timeout=300)
    assert len(np.unique(np.array(expected))) > 1
    assert_close(np.load(files[2]), np.array(expected))


def _plain(value):
    return dict(value) if isinstance(value, dict) else value
