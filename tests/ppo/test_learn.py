import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jppo
from jppo.math.derivatives import clip_by_global_norm
from jppo.math.statistics import Counter, Moments
from tests.toys import (
    BOX,
    Toy,
    assert_close,
    assert_same,
    differ,
    random_rollout,
    tiny,
    with_hyperparams,
    with_learner,
)

EVERY_STATISTIC = {"normalize_obs": True, "normalize_reward": True, "advantage_norm": "running"}


def start(config, env=None, **parts):
    ppo = jppo.make_ppo(config, env=env or Toy(), **parts)
    return ppo, ppo.init(jax.random.key(0))


@pytest.fixture(scope="module")
def full():
    """Every statistic and both KL rules, with limits out of reach until a test moves them."""
    return start(tiny(**EVERY_STATISTIC, target_kl=1e9, adaptive_kl=1e9))


def adam_steps(state):
    return int(state.learner.opt_state[0].count)


@pytest.mark.parametrize("mode", ["rollout", "minibatch", "running", "none"])
def test_padding_counts_for_nothing_whatever_it_holds(mode):
    fields = EVERY_STATISTIC | {"advantage_norm": mode}
    ppo, state = start(tiny(**fields, num_minibatches=1), Toy(actions=BOX))
    episode = random_rollout(13, 1, box_actions=True)
    padded = jax.device_get(episode.pad_to(20))
    junk = jax.tree.map(
        lambda x: np.concatenate([x[:13], np.full_like(x[13:], np.nan if x.dtype != bool else 1)]),
        padded,
    )
    expected = ppo.learn(state, episode)
    assert int(expected[0].learner.steps) == 13
    assert_close(ppo.learn(state, junk.replace(valid=padded.valid)), expected)


def test_minibatches_share_the_real_steps_evenly_and_empty_ones_take_no_step():
    def real_steps(params, minibatch, predictions):
        return minibatch.valid.sum() ** 2.0

    ppo, state = start(tiny(num_minibatches=4), extra_loss=real_steps)
    after, metrics = ppo.learn(state, random_rollout(12, 1).pad_to(32))
    assert (adam_steps(after), float(metrics["extra_loss"])) == (8, pytest.approx(9))
    after, metrics = ppo.learn(state, random_rollout(3, 1).pad_to(32))
    assert (adam_steps(after), metrics["skipped_updates"]) == (6, 0)


def test_a_user_gathers_an_episode_with_act():
    ppo, state = start(tiny(memory="gru", memory_feedback=True, learning_rate=0), extra_loss=drift)
    rng, history, steps = np.random.default_rng(0), None, []
    for t in range(11):
        obs, reward = rng.normal(size=(1, 2)), rng.normal(size=1)
        decision = ppo.act(state, obs, jax.random.key(t), history)
        history = decision.history.observe(reward=reward, ended=[False])
        steps.append((obs, decision.action, decision.log_prob, decision.value, reward))
    obs, actions, log_probs, values, rewards = map(np.stack, zip(*steps, strict=True))
    rollout = jppo.Rollout(
        obs=obs,
        actions=actions,
        log_probs=log_probs,
        rewards=rewards,
        terminated=np.arange(11)[:, None] == 10,
        truncated=np.zeros((11, 1)),
        values=values,
        next_values=np.roll(values, -1, axis=0),
    )
    with pytest.raises(ValueError, match=r"num_steps=16.*pad_to"):
        ppo.learn(state, rollout)
    _, metrics = ppo.learn(state, rollout.pad_to(16))
    assert metrics["extra_loss"] < 1e-6
    assert_close((metrics["episode_length"], metrics["episode_return"]), (11, rewards.sum()))


def drift(params, minibatch, predictions):
    values, log_probs = predictions.values, predictions.log_probs
    return abs(values - minibatch.values) + abs(log_probs - minibatch.log_probs)


def test_each_sample_is_used_once_an_epoch_and_extras_travel_with_it():
    """The loss is linear in a table with a row for each sample, so SGD counts the visits."""

    def visit(params, minibatch, predictions):
        strayed = (minibatch.extras["obs"] != minibatch.obs).any(axis=1)
        return -params[minibatch.extras["index"]] * len(strayed) * ~strayed

    network = (lambda key, obs: jnp.zeros(32), lambda params, obs: (obs, obs[:, 0]))
    config = tiny(learning_rate=1, max_grad_norm=None, num_epochs=3, num_minibatches=4)
    ppo, state = start(config, network=network, optimizer=optax.sgd, extra_loss=visit)
    rollout = random_rollout(8, 4)
    extras = {"index": np.arange(32).reshape(8, 4), "obs": rollout.obs}
    state, _ = ppo.learn(state, rollout.replace(extras=extras))
    assert_same(state.learner.params, np.full(32, 3))


@pytest.mark.parametrize("field", ["rewards", "obs", "next_values"])
def test_a_non_finite_gradient_changes_nothing(full, field):
    ppo, state = full
    state, _ = ppo.learn(state, random_rollout(8, 4))
    rollout = random_rollout(8, 4, seed=1)
    after, metrics = ppo.learn(state, rollout.replace(**{field: getattr(rollout, field) * np.nan}))
    assert metrics["skipped_updates"] == 4
    for name in ("params", "opt_state", "statistics", "lr_scale"):
        assert_same(getattr(after.learner, name), getattr(state.learner, name))
    recovered, metrics = ppo.learn(after, rollout)
    assert metrics["skipped_updates"] == 0
    assert differ(recovered.learner.params, state.learner.params)


def test_only_the_minibatches_with_a_non_finite_gradient_are_skipped(full):
    ppo, state = full
    rollout = random_rollout(8, 4)
    rollout.log_probs[3, 2] = np.nan
    after, metrics = ppo.learn(state, rollout)
    assert (metrics["skipped_updates"], adam_steps(after)) == (2, 2)
    assert np.isfinite(metrics["policy_loss"])


def test_an_infinite_observation_neither_spoils_nor_freezes_the_statistics(full):
    ppo, state = full
    rollout = random_rollout(8, 4)
    rollout.obs[0, 0, 0] = np.inf  # clipped, so the gradient stays finite
    after, metrics = ppo.learn(state, rollout)
    assert metrics["skipped_updates"] == 0
    assert_close(
        after.learner.statistics.obs.mean, np.nan_to_num(rollout.obs, posinf=0).mean((0, 1))
    )
    rollout.obs[:4, :, 0] = 1e30  # too many to be glitches, and their squares overflow
    statistics = ppo.learn(state, rollout)[0].learner.statistics
    assert (int(statistics.obs.count), int(statistics.returns.count)) == (0, 32)


def test_rewards_that_the_user_reshapes_are_scaled_by_their_own_spread(full):
    ppo, state = full
    state, rollout = ppo.collect(state)
    plain, shaped = (
        ppo.learn(state, rollout.replace(rewards=rollout.rewards * factor))[0].learner.statistics
        for factor in (1, 100)
    )
    assert_close(shaped.returns.var, 100**2 * plain.returns.var)


@pytest.mark.parametrize("mode", ["rollout", "minibatch", "running"])
def test_a_single_real_step_keeps_its_advantage(mode):
    def error(params, minibatch, predictions):
        return abs(minibatch.advantages - (minibatch.targets - minibatch.values))

    ppo, state = start(tiny(advantage_norm=mode), extra_loss=error)
    assert ppo.learn(state, random_rollout(1, 1).pad_to(4))[1]["extra_loss"] < 1e-6


@pytest.mark.parametrize(("target_kl", "steps"), [(1e9, 16), (1e-9, 0)])
def test_annealing_ignores_an_early_stop_and_ends_at_zero(full, target_kl, steps):
    ppo, state = full
    state, rates = with_hyperparams(state, target_kl=target_kl, learning_rate=1e-3), []
    for _ in range(6):
        state, metrics = ppo.learn(with_learner(state, lr_scale=jnp.ones(())), random_rollout(8, 4))
        rates.append(metrics["learning_rate"] * 1e3)
    assert_close(np.array(rates), np.array([1, 0.75, 0.5, 0.25, 0, 0]))
    assert adam_steps(state) == steps * 6 / 4


def test_annealing_over_ten_billion_steps():
    ppo, state = start(tiny(total_timesteps=1e10, learning_rate=1))
    state = with_learner(state, steps=Counter.of(7_500_000_000))
    state, metrics = ppo.learn(state, random_rollout(8, 4))
    assert_close(metrics["learning_rate"], 0.25)
    assert int(state.learner.steps) == 7_500_000_032


@pytest.mark.parametrize(("share", "factor"), [(0.4, 1 / 1.5), (1, 1), (2.5, 1.5)])
def test_the_rate_adapts_to_the_kl(full, share, factor):
    ppo, state = full
    rollout = random_rollout(8, 4)
    _, first = ppo.learn(state, rollout)
    state, _ = ppo.learn(with_hyperparams(state, adaptive_kl=share * first["approx_kl"]), rollout)
    _, second = ppo.learn(state, rollout)
    assert_close(second["learning_rate"] / first["learning_rate"], 0.75 * factor)


def test_rewards_are_scaled_by_the_spread_of_the_discounted_return():
    """With gamma 0.5 and episodes of two steps, that return runs 1, 1.5, 1, 1.5: std 0.25."""

    def last_target(params, minibatch, predictions):
        return 2 * minibatch.targets * (minibatch.obs[:, 0] > 0)

    toy = Toy(terminated=lambda s: s.time == 2)
    ppo, state = start(tiny(normalize_reward=True, num_minibatches=1), toy, extra_loss=last_target)
    state, metrics = ppo.train_step(with_hyperparams(state, gamma=0.5))
    returns = state.learner.statistics.returns
    assert_close((returns.mean, returns.var, metrics["extra_loss"]), (1.25, 0.0625, 4))
    assert metrics["episode_return"] == 2


def test_the_network_sees_normalized_observations():
    network = (lambda key, obs: jnp.zeros(()), lambda params, obs: (obs, obs[:, 0]))
    ppo, state = start(tiny(normalize_obs=True), network=network)
    seen = Moments(count=Counter.of(9), mean=jnp.full(2, 100.0), var=jnp.full(2, 4.0))
    state = with_learner(state, statistics=state.learner.statistics.replace(obs=seen))
    decision = ppo.act(state, np.array([[102, 0], [1000, 0]]), jax.random.key(0))
    assert_close(decision.value, np.array([1, 10]))


@pytest.mark.parametrize("mode", ["rollout", "minibatch", "none"])
def test_advantages_are_clipped_after_normalization(mode):
    def error(params, minibatch, predictions):
        raw = minibatch.targets - minibatch.values
        expected = raw if mode == "none" else (raw - raw.mean()) / raw.std()
        return abs(minibatch.advantages - expected.clip(-0.5, 0.5))

    minibatches = 1 if mode == "rollout" else 2
    config = tiny(advantage_norm=mode, advantage_clip=0.5, num_minibatches=minibatches)
    ppo, state = start(config, extra_loss=error)
    assert ppo.learn(state, random_rollout(8, 4))[1]["extra_loss"] < 1e-5


def test_gradient_clipping():
    assert_close(clip_by_global_norm([jnp.array(3.0), jnp.array(4.0)], 1.0), ([0.6, 0.8], 5))
    assert_same(clip_by_global_norm(jnp.array([3.0, 4]), 10.0)[0], np.array([3, 4]))


OPTIMIZERS = {
    "needs shapes": optax.contrib.muon,
    "keeps its rate": optax.inject_hyperparams(optax.sgd),
    "needs the loss": optax.polyak_sgd,
    "is a class": lambda rate: optax.MultiSteps(optax.adam(rate), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_any_optax_optimizer_follows_the_rate(optimizer):
    ppo, state = start(tiny(hidden_sizes=(4,)), optimizer=optimizer)
    rollout = random_rollout(8, 4)
    moved, metrics = ppo.learn(state, rollout)
    assert differ(moved.learner.params, state.learner.params)
    assert metrics["skipped_updates"] == 0
    annealed, _ = ppo.learn(with_learner(state, steps=Counter.of(128)), rollout)
    assert_same(annealed.learner.params, state.learner.params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: vars(r), "learn takes a jppo.Rollout"),
        (lambda r: jax.tree.map(lambda x: x[:, 0], r), "One episode is [steps, 1]"),
        (lambda r: r.replace(values=r.values[..., None]), "rollout.values has shape (8, 4, 1)"),
        (lambda r: r.replace(obs=r.obs[..., :1]), "rollout.obs has shape (8, 4, 1), but"),
        (lambda r: r.replace(extras={"a": np.ones(8)}), "rollout.extras['a'] has shape (8,)"),
        (lambda r: jax.tree.map(lambda x: x[:7, :1], r), "num_steps=6 or 8"),
        (lambda r: r.pad_to(3), "Can't pad a rollout of 8 steps to 3"),
    ],
)
def test_a_malformed_rollout_is_refused(full, change, message):
    ppo, state = full
    with pytest.raises(ValueError, match=re.escape(message)):
        ppo.learn(state, change(random_rollout(8, 4)))


@pytest.mark.slow
def test_injected_hyperparameters_follow_the_users_function_of_the_rate():
    def learn(optimizer, rate):
        ppo = jppo.make_ppo(tiny(), env=Toy(), optimizer=optimizer)
        state = with_hyperparams(ppo.init(jax.random.key(0)), learning_rate=rate)
        return state.learner, ppo.learn(state, random_rollout(8, 4))[0].learner

    before, after = learn(lambda r: optax.inject_hyperparams(optax.sgd)(0 * r), 0.1)
    assert_same(after.params, before.params)

    def two_rates(wrap):
        return lambda r: optax.chain(
            wrap(optax.scale)(r), wrap(optax.sgd)(3 * r), wrap(optax.sgd)(-2.0)
        )

    injected, plain = (
        learn(two_rates(wrap), 0.1)[1] for wrap in (optax.inject_hyperparams, lambda f: f)
    )
    assert_close(injected.params, plain.params, 1e-7)
    assert differ(plain.params, before.params)
