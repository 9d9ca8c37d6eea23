"""Converted configs against the libraries that they come from."""

import functools
import inspect

import envpool
import pytest

import jppo

ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"


def defaults(function):
    found = inspect.signature(function).parameters.values()
    return {x.name: x.default for x in found if x.default is not x.empty}


def test_each_of_braxs_arguments_is_known_with_its_default():
    from brax.training.agents.ppo.networks import make_ppo_networks
    from brax.training.agents.ppo.train import train

    network = defaults(make_ppo_networks)
    del network["preprocess_observations_fn"]  # train sets it
    least = {"num_timesteps": 10**6, "action_repeat": 1}
    least |= {"progress_fn": None, "policy_params_fn": None}  # whose defaults do nothing
    for factory in (make_ppo_networks, functools.partial(make_ppo_networks, **network)):
        spelled_out = defaults(train) | least | {"network_factory": factory}
        assert jppo.Config.from_brax(spelled_out) == jppo.Config.from_brax(least)


def test_every_published_config_of_playground_converts_with_its_sizes():
    from mujoco_playground import registry
    from mujoco_playground.config import dm_control_suite_params

    refused = []
    for task in registry.ALL_ENVS:
        try:
            jppo.Config.from_brax(env=f"playground/{task}")
        except ValueError as error:
            refused.append(str(error))
    assert [reason for reason in refused if "has no PPO config" not in reason] == []
    assert len(refused) < len(registry.ALL_ENVS) / 10

    theirs = dm_control_suite_params.brax_ppo_config("CheetahRun")
    ours = jppo.Config.from_brax(env="playground/CheetahRun", num_envs=512)
    assert ours.minibatch_size == theirs.batch_size * theirs.unroll_length
    assert ours.gae_length == theirs.unroll_length


def test_the_zoos_atari_entry_becomes_the_pools_own_arguments():
    entry = {"policy": "CnnPolicy", "n_timesteps": 1e4, "frame_stack": 3}
    wrapper = {ATARI: {"terminal_on_life_loss": False, "screen_size": 42}}
    zoo = {"atari": entry | {"env_wrapper": [wrapper]}}
    config = jppo.Config.from_sb3(zoo, env="envpool/Pong-v5")
    spec = envpool.make_spec("Pong-v5", **config.env_kwargs)
    assert (config.memory, spec.gymnasium_observation_space.shape) == ("none", (3, 42, 42))
    assert (spec.config.reward_clip, spec.config.episodic_life) == (True, False)
    assert jppo.Config.from_sb3(entry, env="envpool/CartPole-v1").memory == "stack"
    with pytest.raises(ValueError, match="AtariWrapper"):
        jppo.Config.from_sb3(zoo, env="gymnasium/ALE/Pong-v5")
