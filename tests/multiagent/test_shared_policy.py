"""One policy for agents that look alike, that have Boxes of their own sizes, or that are rivals."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.scipy import stats

import jppo
from jppo.envs.spaces import Box
from jppo.policy.networks.distributions import ActionDistribution
from tests.agent_toys import TWO, VECTOR, Crew, Unlike
from tests.toys import assert_close, tiny

KEY = jax.random.key(0)
UNIT_ENTROPY = 0.5 * np.log(2 * np.pi * np.e)
BOXES = Unlike(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (3,)))


class Paddles:
    """Both see one random screen, and are paid 1 if each goes to its own side."""

    names = ("left", "right")
    observation_spaces, action_spaces = dict.fromkeys(names, VECTOR), dict.fromkeys(names, TWO)

    def reset(self, key):
        return dict.fromkeys(self.names, jax.random.normal(key, (2,))), 0

    def step(self, key, state, actions):
        return *self.reset(key), actions["left"] < actions["right"], True, False, {}


def test_agents_that_see_the_same_learn_to_act_differently():
    config = tiny(total_timesteps=2048, num_envs=8, learning_rate=0.01, num_devices=1)
    result = jppo.make_train(config, env=Paddles())(KEY)
    assert result.metrics["episode_return"][-1] > 0.9


def test_agents_are_told_apart_if_their_observations_may_be_equal():
    class Coins(Paddles):
        def reset(self, key):
            coins = jax.random.bernoulli(key, shape=(2, 2)).astype(float)
            return dict(zip(self.names, coins, strict=True)), 0

    assert jppo.make_ppo(tiny(), env=Coins()).config.agent_id is True
    assert jppo.make_ppo(tiny(agent_id=False), env=Coins()).config.agent_id is False
    assert jppo.make_ppo(tiny(), env=Crew()).config.agent_id is False


@pytest.mark.parametrize("kind", ["Gaussian", "squashed Gaussian", "beta"])
def test_a_masked_box_is_the_distribution_of_its_own_elements(kind):
    numbers = jax.random.normal(KEY, (5, 1, 3))

    def measures(numbers, mask):
        space = Box(-1, 1, numbers.shape[-1:], np.float32)
        one, other = (
            ActionDistribution(space, (*x,), mask, kind) for x in (numbers[:2], numbers[2:4])
        )
        return jnp.stack([one.log_prob(numbers[4]), one.entropy(), one.kl(other)])

    wild, mask = numbers.at[..., 2].set(jnp.inf), jnp.array([[True, True, False]])
    assert_close(jax.jit(measures)(wild, mask), jax.jit(measures)(numbers[..., :2], None))
    gradient = jax.jit(jax.grad(lambda x: measures(x, mask).sum()))(wild)
    assert gradient[..., :2].all()
    assert not gradient[..., 2].any()


class Normal:
    def __init__(self, mean, is_joint):
        self._mean, self._total = mean, (lambda x: x.sum(-1)) if is_joint else lambda x: x

    def sample(self, key):
        return self._mean + jax.random.normal(key, self._mean.shape)

    def log_prob(self, action):
        return self._total(stats.norm.logpdf(action, self._mean))

    def entropy(self):
        return self._total(jnp.full_like(self._mean, UNIT_ENTROPY))


class Head(nn.Module):
    is_joint: bool

    @nn.compact
    def __call__(self, features):
        return Normal(nn.Dense(3, kernel_init=nn.initializers.zeros)(features), self.is_joint)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "parts"), [({}, {}), ({"agent_id": False}, {}), ({}, {"policy_head": Head(False)})]
)
def test_the_elements_that_an_agent_lacks_are_in_no_probability_or_entropy(fields, parts):
    ppo = jppo.make_ppo(tiny(learning_rate=0, num_devices=1, **fields), env=BOXES, **parts)
    state = ppo.init(KEY)
    params = jax.tree.map(jnp.zeros_like, state.learner.params)
    state, rollout = ppo.collect(state.replace(learner=state.learner.replace(params=params)))
    each = stats.norm.logpdf(rollout.actions)
    assert_close(rollout.log_probs[:, ::2], each[:, ::2, 0])
    assert_close(rollout.log_probs[:, 1::2], each[:, 1::2].sum(-1))
    _, metrics = ppo.learn(state, rollout)
    assert_close(metrics["entropy"], (1 + 3) / 2 * UNIT_ENTROPY)
    assert metrics["approx_kl"] < 1e-10


def test_a_joint_distribution_of_unlike_boxes_is_refused():
    with pytest.raises(ValueError, match="those that an agent lacks can't be left out"):
        jax.eval_shape(jppo.make_train(tiny(), env=BOXES, policy_head=Head(True)), KEY)


def with_sides(sides):
    return type("Rivals", (Crew,), {"agent_sides": sides})()


@pytest.mark.slow
def test_each_side_has_the_mean_return_of_those_that_took_part():
    class Rivals(Crew):
        agent_sides = {"home": ["steady", "early"], "guest": ["late"]}  # noqa: RUF012

        def present(self, state):
            return super().present(state) | {"late": (state[0] >= 1) & (state[1] < 0.5)}

    metrics = jppo.make_train(tiny(num_envs=16, num_devices=1), env=Rivals())(KEY).metrics
    returns = {name: x[0] for name, x in metrics.items() if name.startswith("episode_return/")}
    assert returns == {"episode_return/home": 201, "episode_return/guest": 30}
    assert 144 < metrics["episode_return"][0] < 201


@pytest.mark.parametrize(
    "sides",
    [2, {"all": Crew.names}, {"a": "early", "b": "late"}, {"a": ["early"], "b": ["late"]}],
)
def test_sides_must_hold_each_agent_once(sides):
    with pytest.raises(ValueError, match="two or more sides to lists of agents"):
        jppo.make_ppo(tiny(), env=with_sides(sides))


def test_a_teams_actions_are_always_clipped():
    with pytest.raises(ValueError, match="Leave clip_actions out"):
        jppo.make_ppo(tiny(clip_actions=False), env=BOXES)
