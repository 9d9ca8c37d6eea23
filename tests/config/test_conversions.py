"""The configs of Brax and of Stable-Baselines3's zoo. The entries here are made up."""

import functools
import warnings

import jax
import pytest

import jppo

BRAX = {
    "num_timesteps": 100_000,
    "episode_length": 300,
    "action_repeat": 2,
    "num_envs": 128,
    "unroll_length": 5,
    "batch_size": 16,
    "num_minibatches": 8,
    "num_updates_per_batch": 3,
    "discounting": 0.97,
    "learning_rate": 1e-3,
    "entropy_cost": 0.02,
    "reward_scaling": 10,
    "normalize_observations": True,
}
ZOO = """
base: &base
  n_timesteps: !!float 1e4
  policy: MlpPolicy
  n_envs: 2
  n_steps: 48
  batch_size: 32
Pendulum-v1:
  <<: *base
  normalize: "{'norm_obs': True, 'norm_reward': False, 'clip_obs': 5}"
  n_epochs: 7
  learning_rate: lin_2e-3
  clip_range: lin_0.1
  vf_coef: 0.4
  ent_coef: 1e-3
  policy_kwargs: "dict(log_std_init=0, activation_fn=nn.ReLU,
                       net_arch=dict(pi=[32], vf=[48, 16]))"
"""


def lost(convert, *args, **fields):
    """The config, and the text of the warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = convert(*args, **fields)
    assert all(warning.filename == __file__ for warning in caught)
    return config, " ".join(str(warning.message) for warning in caught)


def has(config, **fields):
    assert {name: getattr(config, name) for name in fields} == fields


def test_a_brax_config_carries_over_with_its_sizes():
    config, warning = lost(jppo.Config.from_brax, BRAX, env="brax/ant")
    assert not warning
    has(config, num_envs=128, num_steps=5, num_minibatches=8, num_epochs=3)
    has(config, total_timesteps=79 * 640, env_kwargs={"episode_length": 300, "action_repeat": 2})
    has(config, gamma=0.97, learning_rate=1e-3, anneal_lr=False, entropy_coef=0.02, clip_eps=0.3)
    has(config, reward_scale=10, normalize_reward=False, normalize_obs=True, obs_clip=None)
    has(config, hidden_sizes=(32,) * 4, critic_hidden_sizes=(256,) * 5, activation="swish")
    has(config, squash_actions=True, state_dependent_std=True, max_grad_norm=None, value_coef=0.5)


def test_a_brax_network_factory_and_fields_on_top():
    network = functools.partial(
        dict, policy_hidden_layer_sizes=(8,), activation=jax.nn.elu, policy_obs_key="sensors"
    )
    fields = {"num_epochs": 1, "env_kwargs": {"backend": "spring"}}
    config, _ = lost(jppo.Config.from_brax, BRAX | {"network_factory": network}, **fields)
    has(config, hidden_sizes=(8,), activation="elu", actor_obs=("sensors",), num_epochs=1)
    assert config.env_kwargs == {"episode_length": 300, "action_repeat": 2, "backend": "spring"}


def test_what_brax_has_and_jppo_has_not_is_named():
    more = {"batch_size": 64, "num_evals": 10, "entropy_costs": 1, "network_factory": {"odd": 2}}
    config, warning = lost(jppo.Config.from_brax, BRAX | more)
    has(config, num_steps=20, minibatch_size=64 * 5)
    for words in ("unroll_length=5", "num_evals=10", "close to", "network_factory.odd=2"):
        assert words in warning


def test_an_entry_of_the_zoo_carries_over_with_its_sizes(tmp_path):
    (path := tmp_path / "ppo.yml").write_text(ZOO)
    config, warning = lost(jppo.Config.from_sb3, path, env="gymnasium/Pendulum-v1")
    assert not warning
    has(config, total_timesteps=105 * 96, num_envs=2, num_steps=48, num_minibatches=3, num_epochs=7)
    has(config, learning_rate=2e-3, anneal_lr=True, clip_eps=0.1, schedules={"clip_eps": "linear"})
    has(config, value_coef=0.8, entropy_coef=1e-3, init_std=1, activation="relu")
    has(config, hidden_sizes=(32,), critic_hidden_sizes=(48, 16))
    has(config, normalize_obs=True, obs_clip=5, normalize_reward=False, reward_clip=None)
    has(jppo.Config.from_sb3(path, entry="base"), num_epochs=10, normalize_obs=False)
    with pytest.raises(ValueError, match=r"Did you mean 'Pendulum-v1'.+entry="):
        jppo.Config.from_sb3(path, env="gymnasium/Pendulum-v0")


def test_what_the_zoo_has_and_jppo_has_not_is_named_and_never_run(tmp_path):
    entry = {
        "n_timesteps": 1000,
        "n_steps": 100,
        "batch_size": 48,
        "use_sde": True,
        "env_wrapper": "my.Wrapper",
        "policy_kwargs": f"dict(ortho_init=False, extra=open({str(tmp_path / 'made')!r}, 'w'))",
    }
    config, warning = lost(jppo.Config.from_sb3, entry)
    has(config, minibatch_size=50)
    for words in ("batch_size=48", "use_sde", "my.Wrapper", "ortho_init", "policy_kwargs.extra"):
        assert words in warning
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("convert", "settings", "message"),
    [
        (jppo.Config.from_brax, {"num_envs": 4}, "needs num_timesteps"),
        (jppo.Config.from_brax, BRAX | {"num_envs": 100}, "multiple of num_envs=100"),
        (jppo.Config.from_brax, BRAX | {"batch_size": "many"}, "batch_size"),
        (jppo.Config.from_brax, BRAX | {"network_factory": len}, "network_factory must be"),
        (jppo.Config.from_brax, None, "Only a playground/ task"),
        (jppo.Config.from_brax, [1], "must be a mapping"),
        (jppo.Config.from_sb3, {"n_envs": 4}, "needs n_timesteps"),
        (
            jppo.Config.from_sb3,
            {"n_timesteps": 9, "policy_kwargs": "dict("},
            "no Python expression",
        ),
        (jppo.Config.from_sb3, {"n_timesteps": 9, "learning_rate": "lin_x"}, "learning_rate"),
        (jppo.Config.from_sb3, {"n_timesteps": 9, "policy": "Mine"}, "policy"),
    ],
)
def test_a_config_that_cannot_be_converted_is_explained(convert, settings, message):
    with pytest.raises(ValueError, match=message):
        convert(settings)


def test_the_actor_sees_only_its_entry_whatever_the_critics_is_called():
    settings = BRAX | {"network_factory": {"value_obs_key": "critic"}}
    config, warning = lost(jppo.Config.from_brax, settings)
    has(config, actor_obs=("state",))
    assert "value_obs_key" in warning


def test_a_change_drops_the_converted_fields_that_it_makes_useless():
    config = jppo.Config.from_brax(BRAX, action_distribution="beta", normalize_obs=False)
    has(config, squash_actions=False, state_dependent_std=False, init_std=1, obs_clip=10)
    has(jppo.Config.from_brax(BRAX, shared_torso=True), critic_hidden_sizes=None)
    with pytest.raises(ValueError, match="squash_actions has no effect"):
        jppo.Config.from_brax(BRAX, action_distribution="beta", squash_actions=True)
