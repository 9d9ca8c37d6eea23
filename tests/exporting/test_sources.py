"""The exports to C, NumPy and torch."""

import ctypes
import pickle
import shutil
import subprocess
import sys

import flax.linen as nn
import gymnasium.spaces as gym
import jax
import numpy as np
import pytest

import jppo
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.exporting import c_files, numpy_files
from jppo.exporting.describing import describe
from jppo.exporting.formats import _sensors
from jppo.policy.networks.probes import random_values
from tests.exporting.exported import CASES, SMALL, VECTOR
from tests.toys import assert_close, tiny

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2"]
WIDE = gym.Box(np.float32([100, 0, -np.inf]), np.float32([900, np.inf, np.inf]))
MIXED = gym.Dict(a=gym.MultiDiscrete([2, 3]), b=WIDE, c=gym.MultiBinary(2), d=gym.Discrete(3))
ITS_MASKS = gym.Dict(a=gym.MultiBinary((2, 3)), c=gym.MultiDiscrete([3, 3]), d=gym.MultiBinary(3))
DEPTH, FRAMES = gym.Box(0, 50, (2, 7, 7)), gym.Box(0, 255, (2, 18, 20, 3), np.uint8)
MORE = {
    "mixed": (
        gym.Dict(x=gym.Tuple([VECTOR, gym.MultiDiscrete([2, 4])]), action_mask=ITS_MASKS),
        MIXED,
        {"activation": "gelu", "memory": "gru", "memory_feedback": True, **SMALL},
    ),
    "camera": (
        gym.Dict(depth=DEPTH, joints=VECTOR, secret=VECTOR),
        gym.Tuple([gym.MultiBinary(3), VECTOR]),
        {"memory": "stack", "memory_window": 2, "memory_layers": 2, "critic_keys": ("secret",)}
        | {"activation": "elu", "image_features": 6, **SMALL},
    ),
    "frames": (FRAMES, VECTOR, {"shared_torso": True, "activation": "swish"}),
    "linear": (VECTOR, WIDE, {"hidden_sizes": (), "normalize_obs": False, "clip_actions": False}),
    "gsde": (VECTOR, gym.Box(10, 50, (2,)), {"algorithm": "gsde"}),
    "pqn": (VECTOR, gym.Discrete(4), {"algorithm": "pqn"}),
    "deep": (VECTOR, VECTOR, {"memory": "lstm", "memory_layers": 2, "activation": "relu", **SMALL}),
}
EXPRESSIBLE = {k: x for k, x in CASES.items() if k not in ("set", "transformer")} | MORE
STEPS, ENVS = 12, 8


def policy_of(obs_space, action_space, fields, **parts):
    """With random weights that are scaled to their layer, and without compiling any training."""
    env = detached("made up", spaces.from_gym(obs_space), spaces.from_gym(action_space))
    ppo, rng = jppo.make_ppo(tiny(**fields), env=env, **parts), np.random.default_rng(0)
    like = ppo.policy(jax.eval_shape(ppo.init, jax.random.key(0)))

    def weight(x):
        return np.float32(rng.normal(size=x.shape) * (2 if x.ndim > 1 else 0.1) / x.size**0.3)

    return jax.tree.map(lambda x: np.full(x.shape, 2, x.dtype), like).replace(
        params=jax.tree.map(weight, like.params),
        obs_moments=jax.tree.map(
            lambda x: rng.uniform(0.1, 1, x.shape).astype(x.dtype), like.obs_moments
        ),
    )


def episodes(policy):
    """Observations as the file takes them, rewards, and the policy's actions, `[T, B, ...]`."""
    rng = np.random.default_rng(1)
    obs = random_values(policy.model.env.observation_space, (STEPS, ENVS), rng)
    rewards = 5 * rng.normal(size=(STEPS, ENVS)).astype(np.float32)

    def step(history, now):
        action, history = policy.act(now[0], history)
        return history.observe(reward=now[1], ended=np.zeros(ENVS)), action

    first = jppo.policy.acting.first_history(policy.model, ENVS)
    actions = jax.lax.scan(step, first, (obs, np.roll(rewards, -1, 0)))[1]
    assert all(len(np.unique(x)) > 1 for x in jax.tree.leaves(actions))
    return jax.device_get((_sensors(policy).narrow(obs), rewards, actions))


def played(act, graph, obs, rewards):
    carry, found = np.zeros((ENVS, graph.carry_size), np.float32), []
    for t in range(STEPS):
        now = jax.tree.map(lambda x, t=t: x[t], obs)
        given = [now, carry, rewards[t]][: len(graph.outputs) + graph.takes_reward]
        action, carry = act(*given) if graph.carry_size else (act(*given), carry)
        found.append(action)
    return jax.tree.map(lambda *x: np.stack(x), *found)


def flat(tree):
    rows = [np.reshape(x, (STEPS, ENVS, -1)) for x in jax.tree.leaves(tree)]
    return np.concatenate(rows, axis=2, dtype=np.float32)


def played_in_c(path, name, graph, obs, rewards):
    subprocess.run(
        ["gcc", *STRICT, "-shared", "-fPIC", path, "-o", f"{path}.so", "-lm"], check=True
    )
    act, given = (
        ctypes.CDLL(f"{path}.so")[f"{name}_act"],
        flat([obs, rewards][: 1 + graph.takes_reward]),
    )
    actions = np.zeros((STEPS, ENVS, graph.action.size), np.float32)
    for env, carry in enumerate(np.zeros((ENVS, graph.carry_size), np.float32)):
        for t in range(STEPS):
            arrays = np.ascontiguousarray(given[t, env]), carry, actions[t, env]
            act(*(ctypes.c_void_p(x.ctypes.data) if x.size else None for x in arrays))
    return actions


@pytest.mark.parametrize(
    "case",
    [
        c if c in ("mixed", "camera") else pytest.param(c, marks=pytest.mark.slow)
        for c in EXPRESSIBLE
    ],
)
def test_all_three_give_the_policys_actions_over_whole_episodes(case, tmp_path):
    from jppo.exporting import torch_modules

    policy = policy_of(*EXPRESSIBLE[case])
    graph, (obs, rewards, actions) = describe(policy, _sensors(policy), "C"), episodes(policy)
    in_torch = torch_modules.on_arrays(torch_modules.as_module(graph))
    for act in (numpy_files.load(numpy_files.write(graph)), in_torch):
        assert_close(played(act, graph, obs, rewards), actions, 1e-4)
    (path := tmp_path / "p.c").write_text(c_files.write(graph, "p")[0])
    assert_close(played_in_c(path, "p", graph, obs, rewards), flat(actions), 1e-4)
    cortex = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-Wdouble-promotion"]
    for compiler in filter(lambda x: shutil.which(x[0]), (["clang"], cortex)):
        subprocess.run([*compiler, *STRICT, "-c", path, "-o", tmp_path / "p.o"], check=True)


def test_names_stay_text(tmp_path):
    key = 'a*/ "\\\n??/ é'
    policy = policy_of(gym.Dict({key: VECTOR}), gym.Dict({key: VECTOR}), {"hidden_sizes": (4,)})
    signature = jppo.export(policy, tmp_path / "2 fast(); int x.c")
    assert signature.startswith("void policy_2_fast____int_x_act(const float *obs, float *carry, ")
    (tmp_path / "2 fast(); int x.h").rename(tmp_path / "p.h")
    main = "int main(void) { float o[POLICY_2_FAST____INT_X_OBS_SIZE] = {1, 0, 0}, a[3];"
    main += 'policy_2_fast____int_x_act(o, NULL, a); printf("%f %f %f", a[0], a[1], a[2]); }'
    (tmp_path / "main.c").write_text(f'#include <stdio.h>\n#include "p.h"\n{main}\n')
    subprocess.run(["gcc", *STRICT, *tmp_path.glob("*.c"), "-o", tmp_path / "a", "-lm"], check=True)
    printed = subprocess.run([tmp_path / "a"], capture_output=True, check=True).stdout
    expected = policy.act(obs := {key: np.float32([1, 0, 0])})[0]
    assert_close(np.array(printed.split(), float), expected[key])

    jppo.export(policy, tmp_path / "p.py")
    act = numpy_files.load((tmp_path / "p.py").read_text())
    assert_close(act(obs), expected)
    with pytest.raises(ValueError, match=r"Expected the shape \(3,\)"):
        act({key: np.zeros((3, 1))})


@pytest.mark.parametrize("name", ["train.py", "train.c", "train.h"])
def test_the_users_own_source_is_never_replaced(name, tmp_path):
    (own := tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name} is no export of jppo"):
        jppo.export(None, own.with_suffix(own.suffix.replace(".h", ".c")))
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("case", "parts", "named"),
    [
        ("set", {}, "a Sequence in the observation"),
        ("transformer", {}, "memory='transformer'"),
        ("cnn", {"encoder": nn.Dense(3)}, "encoder=Dense"),
    ],
)
def test_what_the_graph_cannot_express_is_refused_by_name(case, parts, named, tmp_path):
    with pytest.raises(ValueError, match=f"An export to C can't express {named}"):
        jppo.export(policy_of(*CASES[case], **parts), tmp_path / "p.c")
    assert not [*tmp_path.iterdir()]


ALONE = """
import pickle, sys
sys.modules.update(jppo=None, jax=None)
import torch, mine

obs, rewards = pickle.load(open("given", "rb"))
found = [mine.act(obs, None, rewards)[0]]
given = torch.tensor(obs), torch.zeros(len(obs), mine.CARRY_SIZE), torch.tensor(rewards)
for module in (torch.export.load("p.pt2").module(), torch.load("module", weights_only=False)):
    found.append(module(*given)[0].numpy())
pickle.dump(found, open("found", "wb"))
"""


@pytest.mark.slow
def test_the_files_and_the_module_need_neither_jppo_nor_jax(tmp_path):
    import torch

    obs, rewards, actions = episodes(policy := policy_of(*CASES["lstm"]))
    for name in ("mine.py", "mine.py", "p.pt2"):  # an export may replace another
        assert "carry: float32[batch, 20], reward" in jppo.export(policy, tmp_path / name)
    torch.save(module := jppo.to_torch(policy), tmp_path / "module")
    (tmp_path / "given").write_bytes(pickle.dumps((obs[0], rewards[0])))
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True, timeout=300)
    assert_close(pickle.loads((tmp_path / "found").read_bytes()), 3 * [actions[0]])
    one = module(torch.tensor(obs[0, 0]), torch.zeros(module.carry_size), torch.tensor(0.0))
    assert one[0].numpy() == actions[0, 0]
