"""The configs of Brax and of Stable-Baselines3's zoo. The entries here are made up."""

import collections
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import yaml

import jppo
from jppo.config.factors import factor
from jppo.math.losses import value_loss
from jppo.ppo.stages import advantages
from tests.toys import Toy, assert_close, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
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


def has(config, **fields):
    assert {name: getattr(config, name) for name in fields} == fields


def test_a_brax_config_carries_over_with_its_sizes():
    config = jppo.Config.from_brax(BRAX, env="brax/ant")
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
    config = jppo.Config.from_brax(BRAX | {"network_factory": network}, **fields)
    has(config, hidden_sizes=(8,), activation="elu", actor_obs=("sensors",), num_epochs=1)
    assert config.env_kwargs == {"episode_length": 300, "action_repeat": 2, "backend": "spring"}


def test_an_entry_of_the_zoo_carries_over_with_its_sizes(tmp_path):
    (path := tmp_path / "ppo.yml").write_text(ZOO)
    config = jppo.Config.from_sb3(path, env="gymnasium/Pendulum-v1")
    has(config, total_timesteps=105 * 96, num_envs=2, num_steps=48, num_minibatches=3, num_epochs=7)
    has(config, learning_rate=2e-3, anneal_lr=True, clip_eps=0.1, schedules={"clip_eps": "linear"})
    has(config, value_coef=0.8, entropy_coef=1e-3, init_std=1, activation="relu")
    has(config, hidden_sizes=(32,), critic_hidden_sizes=(48, 16))
    has(config, normalize_obs=True, obs_clip=5, normalize_reward=False, reward_clip=None)
    has(jppo.Config.from_sb3(path, entry="base"), num_epochs=10, normalize_obs=False)
    with pytest.raises(ValueError, match=r"Did you mean 'Pendulum-v1'.+entry="):
        jppo.Config.from_sb3(path, env="gymnasium/Pendulum-v0")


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


def test_a_change_drops_the_converted_fields_that_it_makes_useless():
    config = jppo.Config.from_brax(BRAX, action_distribution="beta", normalize_obs=False)
    has(config, squash_actions=False, state_dependent_std=False, obs_clip=10)
    has(jppo.Config.from_brax(BRAX, shared_torso=True), critic_hidden_sizes=None)
    with pytest.raises(ValueError, match="squash_actions has no effect"):
        jppo.Config.from_brax(BRAX, action_distribution="beta", squash_actions=True)


def brax(more=None, network=None, **fields):
    return jppo.Config.from_brax(BRAX | {"network_factory": network} | (more or {}), **fields)


def sb3(more=None, **fields):
    entry = {"n_timesteps": 1000, "n_envs": 4, "n_steps": 32, "batch_size": 64}
    return jppo.Config.from_sb3(entry | (more or {}), **fields)


LSTM = {"policy": "MlpLstmPolicy"}
SQUASHED = {"use_sde": True, "policy_kwargs": "dict(squash_output=True)"}
ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"


@pytest.mark.parametrize(
    ("convert", "more", "words", "instead"),
    [
        (brax, {"entropy_costs": 1}, "entropy_costs=1 .+close to entropy_cost", None),
        (brax, {"seed": 3}, "seed=3 .give it to the run", None),
        (brax, {"wrap_env_fn": len}, "wrap_env_fn=len", None),
        (brax, {"network_factory": {"odd": 2}}, "network_factory.odd=2", None),
        (brax, {"network_factory": functools.partial(len)}, "network_factory=len", None),
        (brax, {"network_factory": {"distribution_type": "normal"}}, "noise_std_type", None),
        (brax, {"network_factory": {"activation": "mish"}}, "mish", {"activation": "gelu"}),
        (brax, {"learning_rate_schedule": "ADAPTIVE_KL"}, "ADAPTIVE_KL", {"adaptive_kl": 0.01}),
        (sb3, {"callback": "my.Call", "env_wrapper": "my.Wrapper"}, "my.Wrapper.+my.Call", None),
        (sb3, {"policy_kwargs": "dict(squash_output=True)"}, "squash_output.+use_sde", None),
        (sb3, SQUASHED | {"ent_coef": 0.1}, "ent_coef=0.1", {"entropy_coef": 0.1}),
        (sb3, {"env_wrapper": [ATARI]}, "AtariWrapper.+envpool/", None),
        (sb3, {"policy_kwargs": "dict(ortho_init=False)"}, "policy_kwargs.ortho_init", None),
        (sb3, {"normalize": {"gamma": 0.9}}, "normalize.gamma", None),
        (sb3, LSTM | {"frame_stack": 2}, "frame_stack=2", None),
        (sb3, {"batch_size": 48}, "batch_size=48", {"num_minibatches": 2}),
        (sb3, LSTM | {"n_steps": 48}, "chunk_length to 16", {"chunk_length": 16}),
        (sb3, {"policy": "CnnLstmPolicy"}, "CnnLstmPolicy", {"hidden_sizes": ()}),
        (
            sb3,
            {"policy_kwargs": "dict(net_arch=[8, dict(pi=[4])])"},
            "net_arch",
            {"hidden_sizes": 8},
        ),
        (sb3, {"env_kwargs": "dict(g=[np.pi])"}, "env_kwargs.g", {"env_kwargs": {"g": 3}}),
    ],
)
def test_what_has_no_equal_is_refused_unless_a_field_takes_its_place(convert, more, words, instead):
    with pytest.raises(ValueError, match=f"no equal.+{words}"):
        convert(more)
    if instead:
        assert convert(more, **instead) == convert(more, **instead).replace(**instead)


def test_use_sde_becomes_the_algorithm_gsde():
    usual = {"sde_interval": 0, "log_std_init": 0, "full_std": True, "use_expln": False}
    assert sb3({"use_sde": True}) == sb3().replace(
        algorithm="gsde", algorithm_kwargs=usual, init_std=None
    )
    assert sb3(SQUASHED).squash_actions
    assert sb3({"sde_sample_freq": 4, "policy_kwargs": "dict(full_std=False)"}) == sb3()

    kwargs = "dict(log_std_init=-3.29, full_std=False, use_expln=True)"
    entry = {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": kwargs}
    own = {"sde_interval": 4, "log_std_init": -3.29, "full_std": False, "use_expln": True}
    assert (sb3(entry).algorithm_kwargs, sb3(entry).init_std) == (own, None)
    both = sb3(entry, algorithm="spo", algorithm_kwargs={"sde_interval": 2})
    assert (both.algorithm, both.algorithm_kwargs) == (("gsde", "spo"), own | {"sde_interval": 2})
    assert sb3(entry, algorithm=()) == sb3().replace(init_std=None)


def test_the_zoos_text_is_never_run(tmp_path):
    with pytest.raises(ValueError, match=r"policy_kwargs\.extra"):
        sb3({"policy_kwargs": f"dict(extra=open({str(tmp_path / 'made')!r}, 'w'))"})
    assert not (tmp_path / "made").exists()


def test_the_config_that_the_zoo_saves_is_read_without_running_it(tmp_path):
    kwargs = {"net_arch": (8, 4), "activation_fn": np.polynomial.Polynomial}
    entry = collections.OrderedDict(gamma=0.97, n_timesteps=5e4, policy_kwargs=kwargs)
    text = yaml.dump(entry).replace("numpy.polynomial.polynomial.Polynomial", "not_there.nn.ELU")
    (path := tmp_path / "config.yml").write_text(text)
    has(jppo.Config.from_sb3(path), gamma=0.97, hidden_sizes=(8, 4), activation="elu")
    path.write_text(f"gamma: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]")
    for read in (jppo.Config.from_sb3, jppo.Config.from_brax, jppo.load_config):
        with pytest.raises(ValueError, match=r"os\.mkdir"):
            read(path)
    assert not (tmp_path / "made").exists()


def test_brax_learns_from_as_many_sequences_with_any_number_of_envs():
    has(brax(), gae_length=None)
    has(brax(num_envs=32), num_steps=20, gae_length=5, minibatch_size=16 * 5)
    has(brax(num_envs=32, num_steps=7), gae_length=None, total_timesteps=224 * 224)
    has(brax(env_kwargs={"action_repeat": 1}), total_timesteps=157 * 640)
    has(brax({"num_evals": 4, "num_resets_per_eval": 10}), total_timesteps=90 * 640)
    with pytest.raises(ValueError, match="set num_steps too"):
        brax(num_envs=256)


def test_advantages_end_with_each_piece_of_gae_length():
    config, none = tiny(gae_length=2, gamma=0.5, gae_lambda=1), np.zeros(4)
    agent = SimpleNamespace(config=config, hyperparams=config.hyperparams)
    agent.with_return_flags = lambda rollout: rollout
    rollout = SimpleNamespace(
        rewards=none + 1, values=none, next_values=none + 8, terminated=none, truncated=none
    )
    assert advantages(agent, rollout)[0].tolist() == [7.5, 5, 7.5, 5]


def test_each_of_braxs_networks_sees_only_its_entry():
    config = brax(network={"value_obs_key": "all"}, num_devices=1)
    has(config, actor_obs=("state",), critic_obs=("all",))
    ppo = jppo.make_ppo(tiny(actor_obs="0", critic_obs="1"), env=Toy())
    params = jax.eval_shape(ppo.init, jax.random.key(0)).learner.params
    assert params["critic"]["mlp"]["dense_0"]["kernel"].shape[0] == 1


def test_braxs_normal_distribution_is_not_clipped():
    network = {"distribution_type": "normal", "noise_std_type": "log", "init_noise_std": 0.5}
    has(brax(network=network), clip_actions=False, squash_actions=False, init_std=0.5)
    has(brax(network=network, squash_actions=True), clip_actions=True)


def test_sb3s_minibatches_keep_their_size_and_their_sequences():
    has(sb3(num_envs=16), minibatch_size=64, total_timesteps=1024)
    has(sb3(LSTM), chunk_length=32)
    has(sb3(LSTM, num_steps=256), chunk_length=64, minibatch_size=64)
    has(sb3(LSTM, num_minibatches=8), chunk_length=16)
    has(sb3({"frame_stack": 3}), memory="stack", memory_window=3, chunk_length=1)
    has(sb3({"frame_stack": 3}, memory="gru"), chunk_length=None)


def test_sb3_clips_only_normalized_rewards_and_trains_on_the_clipped_value():
    has(sb3({"normalize": True}), reward_clip=10)
    has(sb3({"normalize": True}, normalize_reward=False), reward_clip=None)
    config = sb3({"clip_range_vf": 0.5})
    loss = value_loss([3.0], [0.0], [0.0], clip_eps=0.5, clip_mode=config.value_clip_mode)
    assert loss.tolist() == [0.125]


def test_a_function_of_the_remaining_progress_becomes_a_schedule():
    has(sb3({"learning_rate": lambda x: 0.5 * x}), learning_rate=0.5, anneal_lr=True, schedules={})
    has(sb3({"clip_range": lambda x: 0.5}), clip_eps=0.5, schedules={})

    def rate(remaining):  # which JAX can't trace
        return 0.1 if remaining > 0.8 else remaining**2

    config = sb3({"learning_rate": rate})
    progress = np.arange(config.num_updates) / config.num_updates
    found = config.learning_rate * factor(config.schedules["learning_rate"], progress)
    assert_close(found, np.array([rate(1 - x) for x in progress]))
    has(sb3({"learning_rate": rate}, anneal_lr=False), schedules={})
    with pytest.raises(ValueError, match=r"learning_rate\(0.375\) must be"):
        sb3({"learning_rate": lambda x: x - 0.5})


def test_schedules_on_top_add_to_the_converted_ones():
    entry, own = {"clip_range": "lin_0.2", "clip_range_vf": "lin_1"}, {"gamma": "cosine"}
    has(sb3(entry, schedules=own, value_clip=None), schedules=own | {"clip_eps": "linear"})
    has(sb3(entry, schedules={}), schedules={})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("value_loss_coef", "'value_coef'.+double"),
        ("decay_learning_rates", "Did you mean 'anneal_lr'"),
        ("NUM_TEST_ENVS", "Evaluation is set by"),
        ("entropy_coeffs", "Did you mean 'entropy_coef'"),
        ("value_clip_warmup", "'value_clip_warmup'. Choose from"),
    ],
)
def test_only_a_known_name_or_a_typing_error_gets_a_hint(name, message):
    with pytest.raises(ValueError, match=message):
        jppo.Config(**{name: 1})
