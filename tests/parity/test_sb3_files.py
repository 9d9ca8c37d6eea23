"""Models that the real Stable-Baselines3 has saved."""

import io
import json
import pickle
import zipfile
from collections import OrderedDict

import gymnasium
import gymnasium.spaces as gym
import jax
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import jppo
from jppo.cli import main
from jppo.policy.acting import decide
from tests.toys import assert_close

VECTOR, IMAGE = gym.Box(-5, 9, (3,)), gym.Box(0, 255, (44, 52, 3), np.uint8)
SMALL_IMAGE, BYTES = gym.Box(0, 255, (4, 5, 3), np.uint8), gym.Box(0, 9, (4,), np.uint8)
UNSORTED = gym.Dict(OrderedDict(z=VECTOR, camera=IMAGE, a=gym.Discrete(3)))
NARROW = {"features_extractor_kwargs": {"cnn_output_dim": 8}, "share_features_extractor": False}
RELU = {"activation_fn": torch.nn.ReLU, "net_arch": {"pi": [8], "vf": [4, 6]}}
CASES = {
    "normalized": ("Mlp", VECTOR, gym.Box(-0.5, 3, (2,)), {"policy_kwargs": RELU}, {"clip_obs": 1}),
    "dict": ("MultiInput", UNSORTED, VECTOR, {"policy_kwargs": NARROW}, {"norm_obs_keys": ["z"]}),
    "cnn": ("Cnn", IMAGE, gym.Discrete(4), {}, None),
    "frames": ("Cnn", gym.Box(0, 255, (4, 44, 44), np.uint8), VECTOR, {}, None),
    "flat image": ("Mlp", SMALL_IMAGE, gym.MultiDiscrete([2, 3]), {}, None),
    "bytes": ("Mlp", BYTES, gym.MultiBinary(3), {}, {"norm_obs": False}),
    "gsde": (
        "Mlp",
        VECTOR,
        VECTOR,
        {"use_sde": True, "policy_kwargs": {"squash_output": True}},
        None,
    ),
}


class Noise(gymnasium.Env):
    def __init__(self, observations=VECTOR, actions=VECTOR):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


def saved(path, kind="Mlp", observations=VECTOR, actions=VECTOR, options=None, normalize=None):
    env = DummyVecEnv([lambda: Noise(observations, actions)])
    env = env if normalize is None else VecNormalize(env, **normalize)
    model = PPO(f"{kind}Policy", env, n_steps=8, batch_size=8, n_epochs=1, seed=0, **options or {})
    model.learn(8)
    with torch.no_grad():
        for x in model.policy.action_net.parameters():
            x *= 50
    model.save(path)
    return model


@pytest.mark.parametrize(
    "case", [c if c == "normalized" else pytest.param(c, marks=pytest.mark.slow) for c in CASES]
)
def test_the_actor_and_the_critic_give_the_same(case, tmp_path):
    _, observations, actions, _, normalize = CASES[case]
    model = saved(path := tmp_path / "model.zip", *CASES[case])
    live = model.get_vec_normalize_env()
    given = normalize if case == "bytes" else live
    result = jppo.load_sb3(path, lambda: Noise(observations, actions), normalization=given)
    obs = jax.tree.map(lambda *x: np.stack(x), *(observations.sample() for _ in range(16)))
    seen = live.normalize_obs(obs) if live else obs
    assert_close(result.policy.act(obs)[0], model.predict(seen, deterministic=True)[0], 1e-4)
    values = model.policy.predict_values(model.policy.obs_to_tensor(seen)[0]).detach()[:, 0]
    ours = decide(result.policy, dict(obs) if case == "dict" else obs, None, None).value
    assert_close(ours, values.numpy(), 1e-4)
    assert result.config.normalize_reward == bool(live)


@pytest.mark.slow
def test_the_command_line_imports_with_arrays_and_a_run_starts_from_that(tmp_path, capsys):
    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    model = PPO("MlpPolicy", env, n_steps=64, learning_rate=0, clip_range=0.1, gamma=0.9, seed=0)
    model.learn(64).save(path := tmp_path / "model.zip")
    words = ["import", str(path), "--env", "Pendulum-v1", "--out", str(out := tmp_path / "run")]
    with pytest.raises(SystemExit):
        main(words)
    assert "trained under VecNormalize" in capsys.readouterr().err
    assert not out.exists()
    np.savez(tmp_path / "n.npz", **vars(env.obs_rms), return_var=env.ret_rms.var)
    main([*words, "--normalization", str(tmp_path / "n.npz")])

    config = jppo.load_config(out / "run.json")
    assert (config.learning_rate, config.clip_eps, config.gamma) == (0, 0.1, 0.9)
    obs, policy = np.float32([0.6, 0.8, 3]), jppo.load_policy(out)
    assert_close(policy.act(obs)[0], model.predict(env.normalize_obs(obs), deterministic=True)[0])
    tuned = jppo.run(config, init_from=out, progress=False)
    assert_close(tuned.policy.params, policy.params)
    assert int(tuned.state.learner.statistics.returns.count) == 2 * 64 + 1


class Own(FlattenExtractor):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activation_fn": torch.nn.LeakyReLU}, "no activation that equals torch's LeakyReLU"),
        ({"activation_fn": lambda: torch.nn.ReLU()}, "name it as activation="),
        ({"features_extractor_class": Own}, "no equal of its features_extractor_class"),
        ({"normalize_images": False}, "no equal of its normalize_images"),
    ],
)
def test_what_only_its_code_could_tell_is_refused(arguments, message, tmp_path):
    PPO("MlpPolicy", Noise(), policy_kwargs=arguments).save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match=message):
        jppo.load_sb3(path, Noise)


@pytest.mark.slow
def test_another_method_or_environment_is_refused(tmp_path):
    A2C("MlpPolicy", Noise()).save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match="not one of PPO"):
        jppo.load_sb3(path, Noise)
    saved(path)
    with pytest.raises(ValueError, match=r"observations are \[3\].+has Box\[4\] of uint8"):
        jppo.load_sb3(path, lambda: Noise(BYTES))
    with pytest.raises(ValueError, match="the low bound of its actions is"):
        jppo.load_sb3(path, lambda: Noise(VECTOR, gym.Box(-1, 1, (3,))))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_in_the_file_is_run(tmp_path, monkeypatch):
    PPO("MlpPolicy", Noise()).save(path := tmp_path / "model.zip")
    data = json.loads(zipfile.ZipFile(path).read("data"))
    torch.save({"weight": Touches(mark := tmp_path / "ran")}, weights := io.BytesIO())
    monkeypatch.setattr(pickle, "loads", lambda *_: mark.touch())
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("data", json.dumps(data))
        file.writestr("policy.pth", weights.getvalue())
    with pytest.raises(ValueError, match="more than tensors"):
        jppo.load_sb3(path, Noise)
    assert not mark.exists()
