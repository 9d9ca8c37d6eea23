"""Known answers for the code of docs/guides/recipes.md. tests/test_docs.py trains with it."""

import ast
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jppo
from tests.manual import PAGES, blocks
from tests.toys import Toy, assert_close, assert_same, random_rollout, shaken, tiny, with_learner

KEY = jax.random.key(0)
EVERY_STEP = np.ones((8, 4), bool)
UNIT_OF_4 = {"normalize_reward": False, "reward_scale": 0.25}


def recipe(heading):
    """What one section defines after the page's start alone, without its calls that train."""
    start, *sections = re.split(r"(?m)^## ", PAGES["docs/guides/recipes.md"])
    [section] = [text for text in sections if text.startswith(f"{heading}\n")]
    module = ast.parse("\n".join(code for _, code in blocks(start + section)))
    module.body = [statement for statement in module.body if not isinstance(statement, ast.Expr)]
    names = {"__name__": "recipes"}
    exec(compile(module, heading, "exec"), names)
    return SimpleNamespace(**names)


def started(algorithm, optimizer=None, **fields):
    config = tiny(**{"hidden_sizes": (5, 3), "num_epochs": 1, "anneal_lr": False} | fields)
    ppo = jppo.make_ppo(config, env=Toy(limit=3), algorithm=algorithm, optimizer=optimizer)
    return ppo, ppo.init(KEY)


def bandit(**fields):
    """Each step is an episode, so its target is its reward."""
    return random_rollout(8, 4, terminated=EVERY_STEP, truncated=~EVERY_STEP, **fields)


def test_the_soft_clip_has_the_plain_policy_gradient_at_a_ratio_of_1_and_none_far_away():
    gated = recipe("A new objective").gated
    agent = SimpleNamespace(hyperparams=SimpleNamespace(**gated.hyperparams))

    def loss(log_ratio):
        minibatch = SimpleNamespace(log_probs=0.0, advantages=3.0)
        return gated.policy_loss(agent, minibatch, SimpleNamespace(log_probs=log_ratio))[0]

    assert_close([jax.grad(loss)(0.0), jax.grad(loss)(2.0)], [-3, 0])


def vtrace_at(ratios, rollout):
    now = SimpleNamespace(log_probs=rollout.log_probs + np.log(ratios))
    hyperparams = SimpleNamespace(gamma=0.5, gae_lambda=0.5)
    agent = SimpleNamespace(hyperparams=hyperparams, params=None, predict=lambda *_: now)
    return recipe("V-trace").vtrace.advantages(agent, rollout)


@pytest.mark.parametrize("ratio", [1, 3])
def test_vtrace_is_gae_at_a_ratio_of_1_or_more(ratio):
    rollout = random_rollout(8, 4)
    rollout = rollout.replace(next_values=np.where(rollout.terminated, 0, rollout.next_values))
    names = "rewards", "values", "next_values", "terminated", "truncated"
    gae = jppo.gae(**{name: getattr(rollout, name) for name in names}, gamma=0.5, gae_lambda=0.5)
    assert_close(vtrace_at(ratio, rollout), (gae, rollout.values + gae))


def test_vtrace_weighs_each_error_and_each_lambda_by_the_ratio():
    """The errors are 4 and 16. The targets are 16 / 4, and 4 / 2 + (1 / 2)(1 / 4) 4."""
    zeros = np.zeros((2, 1))
    unended = {"terminated": zeros > 0, "truncated": zeros > 0}
    rewards = np.array([[4.0], [16.0]])
    rollout = random_rollout(2, 1, rewards=rewards, values=zeros, next_values=zeros, **unended)
    advantages, targets = vtrace_at(np.array([[0.5], [0.25]]), rollout)
    assert_close((advantages[:, 0], targets[:, 0]), (np.array([5, 16]), np.array([2.5, 4])))


@pytest.mark.slow
def test_vtrace_leaves_ppo_only_once_the_policy_has_moved():
    def value_losses(algorithm):
        ppo, _ = started(algorithm, num_epochs=2, recompute_advantages=True)
        states = [ppo.init(KEY, ppo.hyperparams.replace(learning_rate=x)) for x in (0, 0.1)]
        return np.array([ppo.train_step(state)[1]["value_loss"] for state in states])

    still, moved = np.abs(value_losses(recipe("V-trace").vtrace) / value_losses(None) - 1)
    assert still < 1e-5
    assert moved > 1e-3


def test_popart_follows_the_targets_and_leaves_the_unscaled_values_as_they_were():
    ppo, state = started(recipe("PopArt").popart, learning_rate=0, normalize_obs=False)
    state = with_learner(shaken(state), extras=(jnp.float32(3), jnp.float32(2)))
    rollout = bandit()
    rollout = rollout.replace(rewards=50 + 20 * rollout.rewards)
    after, metrics = ppo.learn(state, rollout)

    mean = 0.9 * 3 + 0.1 * rollout.rewards.mean()
    square = 0.9 * (3**2 + 2**2) + 0.1 * np.mean(rollout.rewards**2)
    assert_close(after.learner.extras, (mean, np.sqrt(square - mean**2)))
    old, new = (ppo.act(x, rollout.obs.reshape(-1, 2), KEY).value for x in (state, after))
    assert_close(new, old)
    assert_close(metrics["value_loss"], np.mean(((old - rollout.rewards.ravel()) / 2) ** 2) / 2)


def test_the_quantile_loss_is_least_at_the_quantiles_and_the_value_is_their_mean():
    distributional = recipe("A distributional critic").distributional
    minibatch = SimpleNamespace(targets=jnp.arange(64.0) ** 2)

    @jax.jit
    @jax.grad
    def slopes(quantiles):
        predictions = SimpleNamespace(critic_output=jnp.tile(quantiles, (64, 1)))
        return distributional.value_loss(None, minibatch, predictions)[0].sum()

    # The i-th of the 32 has 2 i + 1 of the 64 targets below it.
    for shift, slope in [(-1, -1 / 32), (0, 0), (1, 1 / 32)]:
        quantiles = 2 * jnp.arange(32) + 0.5 + shift
        assert_close(slopes(quantiles * jnp.abs(quantiles)), np.full(32, slope))
    head = distributional.parts["value_head"]
    (values, quantiles), _ = jax.jit(head.init_with_output)(KEY, jnp.eye(3))
    assert_close(values, quantiles.mean(axis=1))


@pytest.mark.slow
def test_redo_resets_just_the_dormant_units_and_changes_no_output():
    ppo, state = started(
        recipe("Resetting dormant units").redo, learning_rate=0, normalize_obs=False
    )
    before = shaken(state).learner.params
    dormant = {"actor": 1, "critic": 2}
    for torso, unit in dormant.items():
        before[torso]["mlp"]["dense_1"]["bias"] = np.where(np.arange(3) == unit, -99, 9.0).astype(
            "f"
        )
    ones = jax.tree.map(jnp.ones_like, state.learner.opt_state)
    state = with_learner(state, params=before, opt_state=ones)
    rollout = random_rollout(8, 4, valid=EVERY_STEP)
    after, metrics = ppo.learn(state, rollout)

    reset = jax.tree.map(lambda x: np.zeros(x.shape, bool), before)
    for (torso, unit), head in zip(dormant.items(), ("policy", "value"), strict=True):
        layer = reset[torso]["mlp"]["dense_1"]
        layer["kernel"][:, unit] = layer["bias"][unit] = reset[head]["kernel"][:, unit] = True
        assert_close(metrics[f"dormant/{torso}"], 1 / 3)
    assert_same(jax.tree.map(np.not_equal, after.learner.params, before), reset)
    for name in ("mu", "nu"):
        assert_same(optax.tree.get(after.learner.opt_state, name) == 0, ravel_pytree(reset)[0])
    old, new = (ppo.act(x, rollout.obs.reshape(-1, 2), KEY) for x in (state, after))
    assert_close((new.value, new.log_prob), (old.value, old.log_prob))
    assert_same(ppo.learn(state, rollout.replace(valid=~EVERY_STEP))[0].learner.params, before)


def test_the_average_is_plain_at_first_and_then_forgets():
    averaged = recipe("Averaging the weights").averaged
    agent = SimpleNamespace(hyperparams=SimpleNamespace(average_rate=0.25), params=99.0)
    agent.extras, found = averaged.init(agent, KEY), []
    for agent.params in (2.0, 4.0, 6.0, 8.0, 9.0):
        agent.extras = averaged.finish(agent, {})
        found.append(averaged.eval_params(agent))
    assert_close(found, [2, 3, 4, 5, 6])


@pytest.mark.slow
def test_the_average_is_the_saved_policy_and_training_goes_on_without_it(tmp_path):
    averaged, config = recipe("Averaging the weights").averaged, tiny(env="CartPole-v1")
    result = jppo.run(config, out=tmp_path, algorithm=averaged, progress=False)
    ppo = jppo.make_ppo(config)
    state, each = ppo.init(KEY), []
    for _ in range(config.num_updates):
        state, _ = ppo.train_step(state)
        each.append(state.learner.params)
    mean = jax.tree.map(lambda *x: np.mean(x, axis=0), *each)
    assert_close(result.state.learner.params, each[-1])
    assert_close([result.policy.params, jppo.load_policy(tmp_path).params], [mean, mean])


@pytest.mark.slow
def test_the_surprise_falls_as_its_model_learns():
    config = tiny(env="CartPole-v1", total_timesteps=3200)
    train = jppo.make_train(config, algorithm=recipe("An intrinsic reward").curious)
    errors = jax.jit(train)(KEY).metrics["model_error"]
    assert errors[-10:].mean() < errors[0] / 10


@pytest.mark.slow
def test_self_imitation_repeats_only_what_beat_the_critic_and_for_four_updates():
    def nothing(agent, minibatch, predictions):
        return 0 * minibatch.targets

    alone = recipe("A replay buffer").self_imitation.replace(
        policy_loss=nothing, value_loss=nothing
    )
    ppo, state = started(alone, optax.sgd, learning_rate=1, max_grad_norm=None, **UNIT_OF_4)
    zeros = jax.tree.map(jnp.zeros_like, state.learner.params)  # even odds, and values of 0
    rollout = bandit()
    gains = np.maximum(rollout.rewards / 4, 0)
    policy = 0.1 * np.mean(gains[..., None] * (np.eye(2)[rollout.actions] - 0.5), axis=(0, 1))
    for update in range(5):
        state, _ = ppo.learn(with_learner(state, params=zeros), rollout)
        found = [state.learner.params[head]["bias"] for head in ("policy", "value")]
        expected = [policy, 0.1 * 0.01 * gains.mean()[None]]
        assert_close(found, [(update < 4) * x for x in expected], 1e-7)
        rollout = rollout.replace(rewards=-1 - np.abs(rollout.rewards))


@pytest.mark.slow
def test_self_imitation_stores_returns_that_respect_the_horizon_and_padding():
    fields = {"gamma": 0.5, "finite_horizon": True} | UNIT_OF_4
    ppo, state = started(recipe("A replay buffer").self_imitation, **fields)
    time = np.arange(8)[:, None] * EVERY_STEP
    steps = {"terminated": ~EVERY_STEP, "truncated": time == 2, "valid": time < 5}
    numbers = {"rewards": 1.0 * EVERY_STEP, "values": 2.0 * EVERY_STEP}
    rollout = random_rollout(8, 4, next_values=2.0 * EVERY_STEP, **steps, **numbers)
    state, _ = ppo.learn(state, rollout)
    assert_close(state.collector.local.targets[0, -1, :5], np.array([1.75, 1.5, 1, 3.5, 5]))
    # Two minibatches and one rollout. The buffer's empty places take no step.
    assert optax.tree.get(state.learner.opt_state, "count") == 3


@pytest.mark.parametrize(
    ("scores", "by_rank"),
    [([3, 1, 2], [36 / 49, 4 / 49, 9 / 49]), ([np.inf, 5, np.inf], [9 / 19, 1 / 19, 9 / 19])],
)
def test_levels_are_drawn_by_rank_and_by_how_long_they_have_waited(scores, by_rank):
    level_replay = recipe("A curriculum").level_replay
    agent = SimpleNamespace(
        hyperparams=SimpleNamespace(temperature=0.5, staleness=0.25),
        extras=(jnp.array(scores, float), jnp.array([1.0, 1, 2])),
    )
    draw = jax.jit(jax.vmap(lambda key: level_replay.curriculum(agent, key, {})["level"]))
    shares = np.bincount(draw(jax.random.split(KEY, 100_000))) / 100_000
    assert_close(shares, 0.75 * np.array(by_rank) + 0.25 * np.array([1, 1, 2]) / 4, 0.01)


@pytest.mark.slow
def test_a_level_is_scored_by_its_mean_absolute_advantage_over_all_devices():
    page = recipe("A curriculum")
    config = tiny(num_devices=2, normalize_reward=False, gamma=0)
    ppo = jppo.make_ppo(config, env=page.Poles(), algorithm=page.level_replay)
    state, rollout = ppo.collect(ppo.init(KEY))
    drawn = np.asarray(state.collector.env_state.params["level"])
    goes_on = ~np.asarray(rollout.ended[-1])
    assert_same(np.asarray(rollout.info["level:raw"])[-1, goes_on], drawn[goes_on])

    levels = np.array([0, 3, 3, 9], np.int32) * EVERY_STEP
    state, _ = ppo.learn(state, rollout.replace(info={"level:raw": levels}))
    errors = np.abs(rollout.rewards - rollout.values)
    scores, waits = np.full(16, np.inf), np.full(16, 2)
    for level in (0, 3, 9):
        scores[level], waits[level] = errors[levels == level].mean(), 1
    assert_close(state.learner.extras, (scores, waits))
