"""The encoder for sets, the scores of items, and the statistics of padded lists."""

import flax.linen as nn
import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.envs.sequences import padded_space
from jppo.policy.acting import first_history, forward, step_inputs
from jppo.policy.model import make_model
from jppo.policy.networks import probes
from jppo.policy.normalization import empty_obs_moments
from jppo.policy.parts import Parts
from tests.toys import assert_close, tiny

ITEM = gym.Dict(place=gym.Box(-1, 1, (2,)), kind=gym.Discrete(3))
SEEN = gym.Dict(jobs=gym.Sequence(ITEM), clock=gym.Box(0, 1, (1,)))
A, B, C = ({"place": [x, -x / 2], "kind": i} for i, x in enumerate((0.9, -0.4, 0.2)))


def policy_for(actions, most=4, seen=SEEN, parts=None, **fields):
    """With made-up weights, which are the same wherever their shapes are."""
    env = detached("lists", padded_space(seen, most), spaces.from_gym(actions))
    config = jppo.Config(hidden_sizes=(8,), **fields)
    model, rng = make_model(config.model, env, parts or Parts()), np.random.default_rng(0)
    like = jax.eval_shape(model.network.init, jax.random.key(0), 1.0)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.2, x.shape)), like)
    moments = None
    if config.normalize_obs:
        empty = empty_obs_moments(env.observation_space, model.config)
        moments = jax.tree.map(lambda x: x + 1, empty)
    return jppo.Policy(model=model, params=params, steps=None, obs_moments=moments)


def batch_of(policy, *lists):
    obs = {"jobs": lists, "clock": np.full((len(lists), 1), 0.5)}
    return jppo.policy.policy.checked_obs(policy.model, obs, (len(lists),))


@jax.jit
def outputs(policy, obs):
    """The policy's outputs and then the value, `[N, ...]`."""
    history = first_history(policy.model, len(jax.tree.leaves(obs)[0]))
    found = forward(policy, history.carry, step_inputs(obs, history))[1]
    return jnp.concatenate([*jax.tree.leaves(found.policy), found.values["reward"][:, None]], 1)


def differ(a, b):
    return np.abs(np.asarray(a) - b).max() > 1e-4


@pytest.mark.parametrize("memory", ["none", "stack"])
def test_a_set_has_no_order_but_has_a_count(memory):
    policy = policy_for(gym.Discrete(3), ordered_items=False, memory=memory)
    found = outputs(policy, batch_of(policy, [A, B, C], [C, A, B], [A], [A, A], [B], []))
    assert_close(found[0], found[1])
    assert all(differ(found[2], found[i]) for i in (0, 3, 4, 5))


def test_neither_the_amount_of_padding_nor_its_contents_count():
    short, long = (policy_for(gym.Discrete(3), most, normalize_obs=True) for most in (3, 7))
    lists = [A, B, C], [B], []
    obs = batch_of(long, *lists)
    jobs = obs["jobs"]
    jobs["items"]["place"][jobs["is_item"] == 0] = np.nan
    jobs["items"]["kind"][jobs["is_item"] == 0] = 2
    assert_close(outputs(long, obs), outputs(short, batch_of(short, *lists)))


@pytest.mark.slow
def test_an_empty_set_has_finite_gradients_and_the_kernel_agrees():
    policy = policy_for(gym.Discrete(3))
    obs = batch_of(policy, [], [A, B])

    def gradient(policy):
        return jax.jit(jax.grad(lambda p: outputs(policy.replace(params=p), obs).sum()))

    plain = gradient(policy)(policy.params)
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves(plain))
    assert_close(gradient(policy.replace(model=policy.model.fast))(policy.params), plain, 1e-4)


@pytest.mark.parametrize(
    ("actions", "layout", "swapped"),
    [
        (gym.Discrete(5), "pick_from_one", [0, 2, 1, 3, 4]),
        (gym.MultiDiscrete([2, 3]), "pick", [1, 0, 3, 2, 4]),
        (gym.MultiDiscrete([2, 2, 2]), "for_each", [2, 3, 0, 1, 4, 5]),
        (gym.Box(-1, 1, (2, 2)), "for_each", [2, 3, 0, 1, 4, 5, 6, 7]),
    ],
)
def test_swapping_two_items_swaps_their_scores_and_keeps_the_value(actions, layout, swapped):
    policy = policy_for(actions)
    others = {"policy", "by_place", "pick", "pick_from_one", "for_each"} - {layout}
    params = jax.tree.map_with_path(
        lambda path, x: x * all(key.key not in others for key in path), policy.params
    )
    found = outputs(policy.replace(params=params), batch_of(policy, [A, B, C], [B, A, C]))
    assert differ(found[0], found[1])
    assert_close(found[1], found[0][np.array([*swapped, -1])])


def test_a_head_of_ones_own_can_tell_the_places():
    policy = policy_for(gym.Discrete(4), parts=Parts(policy_head=nn.Dense(4)))
    found = outputs(policy, batch_of(policy, [A, B], [B, A]))
    assert differ(found[0, :4], found[1, :4])
    assert_close(found[0, 4], found[1, 4])


def test_an_encoder_of_ones_own_gets_zeros_as_padding():
    class Sum(nn.Module):
        def __call__(self, obs):
            assert obs["jobs"]["is_item"].shape[1:] == obs["jobs"]["items"]["kind"].shape[1:]
            return obs["jobs"]["items"]["place"].sum(axis=1)

    parts = Parts(encoder=Sum())
    short, long = (policy_for(gym.Discrete(3), n, SEEN, parts, normalize_obs=True) for n in (2, 5))
    assert_close(outputs(long, batch_of(long, [A])), outputs(short, batch_of(short, [A])))


def test_a_list_may_be_for_the_critic_alone():
    policy = policy_for(gym.Discrete(3), critic_keys=("jobs",))
    found = outputs(policy, batch_of(policy, [A], [B, C]))
    assert_close(found[0, :3], found[1, :3])
    assert differ(found[0, 3], found[1, 3])


def test_a_list_of_grids_is_no_image_and_an_image_beside_it_is():
    grid = gym.Box(0, 1, (6, 6))
    seen = gym.Tuple([gym.Sequence(grid), gym.Box(0, 1, (6, 6, 2)), gym.Sequence(ITEM)])
    policy = policy_for(gym.Discrete(2), 6, seen)
    assert sorted(policy.params["actor"]) == ["encoder", "mlp", "set_0", "set_1"]
    assert len(policy.params["actor"]["encoder"]) == 1


def test_act_takes_one_list_as_it_comes_or_a_padded_batch():
    policy = policy_for(gym.Box(-9, 9, (2,)), seen=gym.Sequence(ITEM), scale_actions=False)
    space = policy.model.env.observation_space
    obs = probes.random_values(space, (2,), np.random.default_rng(0))
    obs["is_item"] = np.array([[1, 1, 0, 0], [0, 0, 0, 0]])
    own = [jax.tree.map(lambda x, i=i: x[0, i], obs["items"]) for i in range(2)]
    assert_close(np.stack([policy.act(own)[0], policy.act(())[0]]), policy.act(obs)[0])
    with pytest.raises(ValueError, match="obs has 5 items, but max_items allows it 4"):
        policy.act([A] * 5)


def test_fields_without_effect_are_refused():
    for fields in ({"max_items": 3}, {"ordered_items": False}):
        with pytest.raises(ValueError, match="no effect here: it needs a Sequence"):
            jppo.make_ppo(tiny(env="CartPole-v1", **fields))
    with pytest.raises(ValueError, match="an environment that Python steps"):
        jppo.make_ppo(tiny(max_items=3), env=Best())


class Best:
    """One step, which pays for naming the item with the largest first number, and its side."""

    observation_space = gym.Dict(items=gym.Box(4, 6, (6, 2)), is_item=gym.MultiBinary(6))
    action_space = gym.Discrete(12)

    def reset(self, key):
        first, second = jax.random.split(key)
        is_item = jnp.arange(6) < jax.random.randint(first, (), 0, 7)
        items = jax.random.uniform(second, (6, 2), minval=4, maxval=6)
        obs = {"items": jnp.where(is_item[:, None], items, -99), "is_item": is_item}
        return obs, obs

    def step(self, key, obs, action):
        best = obs["items"][:, 0].argmax()
        right = 2 * best + (obs["items"][best, 1] > 5)
        return obs, obs, action == right, True, False, {}


@pytest.mark.slow
def test_statistics_pool_the_real_items_of_valid_steps_on_all_devices():
    ppo = jppo.make_ppo(tiny(normalize_obs=True, num_devices=2), env=Best())
    state, rollout = ppo.collect(ppo.init(jax.random.key(0)))
    valid = np.arange(32).reshape(8, 4) % 3 > 0
    moments = ppo.policy(ppo.learn(state, rollout.replace(valid=valid))[0]).obs_moments
    real = np.asarray(rollout.obs["items"])[valid[..., None] & (rollout.obs["is_item"] != 0)]
    assert int(moments["items"].count) == len(real)
    assert_close((moments["items"].mean, moments["items"].var), (real.mean(0), real.var(0)))


@pytest.mark.slow
def test_it_learns_a_way_of_pointing_that_has_no_score_of_its_own():
    """A policy that can't tell the places scores at most 0.5."""
    config = jppo.Config(total_timesteps=30_000, num_steps=32, num_epochs=2, normalize_obs=True)
    result = jax.jit(jppo.make_train(config, env=Best()))(jax.random.key(0))
    assert result.metrics["episode_return"][-5:].mean() > 0.8
