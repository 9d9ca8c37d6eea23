"""The stages around the gradient steps: the loss's terms, `update` and `eval_params`."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jppo
from jppo import Algorithm
from tests.extending.sources import KEY, MEMORY, SOURCES, train
from tests.host_toys import HostWalk
from tests.toys import Toy, Walk, assert_close, assert_same, random_rollout, shaken, tiny


def test_extra_losses_add_up_with_each_other_and_with_the_part():
    def bonus(weight, name):
        return Algorithm(extra_loss=lambda agent, _, now: (-weight * now.entropy, {name: weight}))

    both = jppo.combine(bonus(0.1, "first"), bonus(0.2, "second"))
    ours = jppo.make_train(
        tiny(entropy_coef=0),
        env=Walk(),
        algorithm=both,
        extra_loss=lambda params, _, now: -0.3 * now.entropy,
    )(KEY)
    plain = jppo.make_train(tiny(entropy_coef=0.6), env=Walk())(KEY)
    assert_close(ours.state.learner.params, plain.state.learner.params)
    assert_close(ours.metrics["extra_loss"], -0.6 * plain.metrics["entropy"])
    assert_close(ours.metrics["second"], np.full(4, 0.2))


def test_the_entropy_bonus_is_what_its_coefficient_weighs():
    tripled = Algorithm(entropy_bonus=lambda agent, _, now: 3 * now.entropy)
    tripled = jppo.combine(jppo.algorithms.ppo(), tripled)
    ours = jppo.make_train(tiny(entropy_coef=0.2), env=Walk(), algorithm=tripled)(KEY)
    plain = jppo.make_train(tiny(entropy_coef=0.6), env=Walk())(KEY)
    assert_close(ours.state.learner.params, plain.state.learner.params)
    assert_close(ours.metrics["entropy"], plain.metrics["entropy"])


@pytest.mark.parametrize("env", [Walk(), pytest.param(HostWalk, marks=pytest.mark.slow)])
def test_every_stage_sees_the_scheduled_value_of_its_own_update(env):
    def act(agent, now, key):
        actions = now.distribution.sample(key)
        seen = jnp.full(len(actions), agent.hyperparams.dial)
        return actions, now.distribution.log_prob(actions), agent.local, seen

    def update(agent, rollout, key):
        seen = {"in_act": rollout.extras, "in_values": rollout.values}
        return agent, seen | {"in_update": agent.hyperparams.dial}

    algorithm = Algorithm(
        hyperparams={"dial": 2.0},
        act=act,
        values=lambda agent, now: 0 * now.values + agent.hyperparams.dial,
        extra_loss=lambda agent, *_: agent.hyperparams.dial,
        update=update,
    )
    metrics = train(env, {"schedules": {"dial": "linear"}}, algorithm).metrics
    for name in ("in_act", "in_values", "extra_loss", "in_update"):
        assert_close(metrics[name], np.array([2, 1.5, 1, 0.5]))


def test_a_loss_can_apply_the_network_to_other_observations_and_has_keys_and_features():
    def probe(agent, minibatch, now):
        again = agent.apply(agent.params, agent.normalize_obs(minibatch.raw_obs))
        other = agent.apply(agent.params, minibatch.obs + 1)
        head = agent.params["value"]
        from_features = now.critic_features @ head["kernel"][0] + head["bias"]
        gaps = (
            again.values - now.values,
            again.log_probs - now.log_probs,
            from_features - now.values,
        )
        sliced = jax.tree.map(lambda x: x[1:3], minibatch)
        return 0.0, {
            "gap": jnp.abs(jnp.stack(gaps)).sum(axis=0),
            "other": jnp.abs(other.values - now.values),
            "column": abs(agent.env_index - minibatch.extras) + abs(agent.local - minibatch.extras),
            "coin": jax.random.bernoulli(sliced.key),
        }

    def columns(agent, rollout, key):
        rollout = rollout.replace(extras=jnp.broadcast_to(agent.env_index, (8, 2)))
        return rollout, agent.replace(local=agent.env_index), {}

    config = tiny(**MEMORY, num_devices=2, num_epochs=64, learning_rate=1e-5)
    algorithm = Algorithm(
        init_local=lambda *_: jnp.zeros(2, int), prepare=columns, extra_loss=probe
    )
    algorithm = jppo.combine(jppo.algorithms.ppo(), algorithm)
    metrics = jppo.make_train(config, env=Walk(), algorithm=algorithm)(KEY).metrics
    assert metrics["gap"].max() < 1e-5 < 1e-2 < metrics["other"].min()
    assert not metrics["column"].any()
    assert np.abs(metrics["coin"] - 0.5).max() < 0.15
    assert (np.round(256 * metrics["coin"]) % 2).any()  # which two devices with one key can't give


def shrink_and_perturb(agent, rollout, key):
    """Every other update, it pulls the weights toward noise. Each column sums its own rewards."""

    def perturb(agent):
        params = jax.tree.map(lambda x: 0.9 * x + jax.random.normal(key, x.shape) / 9, agent.params)
        return agent.replace(params=params, opt_state=agent.optimizer_state(params))

    agent = jax.lax.cond(agent.extras % 2 == 1, perturb, lambda agent: agent, agent)
    local = agent.local + (rollout.actions + agent.env_index[None]).sum(axis=0)
    return agent.replace(extras=agent.extras + 1, local=local), {"sum": jnp.ones((8, 1)) * local}


PERTURBING = Algorithm(
    name="perturbing",
    init=lambda agent, key: 0,
    init_local=lambda agent, key: 0 * agent.env_index,
    update=shrink_and_perturb,
)


@pytest.mark.slow
def test_update_and_local_on_two_devices_and_across_a_resume(tmp_path):
    def run(devices, out=None, **options):
        config = tiny(num_devices=devices, num_minibatches=1, anneal_lr=False)
        return jppo.run(
            config, out=out, env=Walk(), algorithm=PERTURBING, progress=False, **options
        )

    whole = run(2)
    cut = run(2, tmp_path, callback=lambda row: row["step"] >= 64)
    assert int(cut.state.learner.steps) == 64
    assert_same(run(2, tmp_path, resume=True).state, whole.state)
    assert len(whole.state.collector.local.sharding.device_set) == 2
    assert_close(run(1).state, whole.state)
    assert int(whole.state.learner.opt_state[0].count) == 0
    assert (whole.state.collector.local // 32 >= np.arange(4)).all()


@pytest.mark.slow
def test_local_outlasts_the_resume_of_a_python_environment(tmp_path):
    counting = Algorithm(
        init_local=lambda agent, key: {"steps": agent.env_index, "keys": jax.random.split(key, 4)},
        act=lambda agent, now, key: (
            now.distribution.mode(),
            now.entropy,
            agent.local | {"steps": agent.local["steps"] + 1},
        ),
    )
    options = {"out": tmp_path, "env": HostWalk, "algorithm": counting, "progress": False}
    jppo.run(tiny(total_timesteps=64), **options)
    local = jppo.run(tiny(), resume=True, **options).state.collector.local
    assert_same(local["steps"], 32 + np.arange(4))


def test_update_sees_the_new_weights_and_the_scaled_rollout_before_finish_does():
    def update(agent, rollout, key):
        again = jppo.algorithms.ppo().advantages(agent, rollout)
        error = abs(again[0] - rollout.advantages) + abs(again[1] - rollout.targets)
        moved = agent.apply(agent.params).values - rollout.values
        metrics = {"error": error, "moved": jnp.abs(moved), "reward": rollout.rewards}
        return agent.replace(extras=agent.extras + 1), metrics

    algorithm = Algorithm(
        init=lambda agent, key: 0.0,
        update=update,
        finish=lambda agent, metrics: agent.extras * metrics["reward"],
    )
    config = tiny(normalize_reward=False, reward_scale=3.0, total_timesteps=64, finite_horizon=True)
    result = jppo.make_train(config, env=Toy(limit=3), algorithm=algorithm)(KEY)
    assert result.metrics["error"].max() < 1e-5 < result.metrics["moved"].min()
    assert result.state.learner.extras == 12


def test_weights_that_update_turns_nan_are_held_back():
    def spoil(agent, rollout, key):
        params = jax.tree.map(lambda x: x / (agent.progress < 0.5), agent.params)
        return agent.replace(params=params, extras=agent.extras + 1), {}

    algorithm = Algorithm(init=lambda agent, key: 0, update=spoil)
    ours, plain = (jppo.make_train(tiny(), env=Walk(), algorithm=x)(KEY) for x in (algorithm, None))
    assert_close(ours.state.learner.params, plain.state.learner.params)
    assert (ours.metrics["skipped_updates"].tolist(), ours.state.learner.extras) == (
        [0, 0, 1, 1],
        2,
    )


@pytest.mark.parametrize("own", ["rollout", "local"])
def test_weights_that_would_differ_between_devices_are_refused(own):
    def drift(agent, rollout, key):
        factor = (agent.local if own == "local" else rollout.rewards).mean()
        return agent.replace(params=jax.tree.map(lambda x: factor * x, agent.params)), {}

    algorithm = Algorithm(init_local=lambda agent, key: agent.env_index, update=drift)
    with pytest.raises(ValueError, match=r"update returned params, .+ differ from device to"):
        jax.eval_shape(jppo.make_train(tiny(num_devices=2), env=Walk(), algorithm=algorithm), KEY)


@pytest.mark.parametrize(
    "stage",
    [
        {"finish": lambda agent, metrics: agent.local.mean()},
        {"reset_optimizer": lambda agent: agent.local.any()},
        {"eval_params": lambda a: jax.tree.map(lambda x: x * a.local[0], a.params)},
    ],
    ids=lambda stage: next(iter(stage)),
)
def test_a_stage_without_steps_cannot_pass_one_devices_local_state_on_to_all(stage):
    algorithm = Algorithm(init=lambda *_: 0.0, init_local=lambda a, key: a.env_index, **stage)
    one, two = (
        jppo.make_train(tiny(num_devices=n), env=Walk(), algorithm=algorithm) for n in (1, 2)
    )
    jax.eval_shape(one, KEY)
    with pytest.raises(ValueError, match=f"{next(iter(stage))} returned values that differ from"):
        jax.eval_shape(two, KEY)


def test_update_takes_an_optimizer_that_holds_a_key():
    def noisy(rate):
        return optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), optax.sgd(rate))

    train = jppo.make_train(tiny(), env=Walk(), algorithm=updating(), optimizer=noisy)
    assert jax.eval_shape(train, KEY).metrics["skipped_updates"].shape == (4,)


@SOURCES
def test_a_compact_rollout_can_be_kept_shuffled_and_replayed(env, fields):
    def swapped(rollout):
        return jax.tree.map(lambda x: x.swapaxes(0, 1), rollout)

    def replay(agent, rollout, key):
        last = swapped(jax.tree.map(lambda x: x[::-1], agent.local))
        seeing = agent.with_steps(last)
        gap = jnp.abs(seeing.apply(agent.params).log_probs - last.log_probs)
        metrics = {"gap": seeing.mean(gap), "targets": seeing.mean(last.targets)}
        metrics["now"] = agent.mean(rollout.targets)
        return agent.replace(local=swapped(rollout.compact())), metrics

    def shake(agent, rollout, key):
        params = jax.tree.map(lambda x: x + jax.random.normal(key, x.shape) / 3, agent.params)
        return jax.lax.cond(
            agent.progress == 0, lambda: agent.replace(params=params), lambda: agent
        ), {}

    keeping = Algorithm(init_local=lambda agent, key: swapped(agent.example_rollout), update=replay)
    algorithm = jppo.combine(keeping, Algorithm(update=shake))
    metrics = train(env, fields | {"normalize_obs": False}, algorithm, learning_rate=0).metrics
    assert metrics["gap"][0] == metrics["targets"][0] == 0
    # The second rollout may hold a move that stayed open, and was made before the weights changed.
    assert metrics["gap"][3] < 1e-5 < 1e-2 < metrics["gap"][1]
    assert_close(metrics["targets"][1:], metrics["now"][:-1])


def test_eval_params_are_evaluated_and_loaded_while_training_goes_on_with_its_own(tmp_path):
    halved = Algorithm(eval_params=lambda agent: jax.tree.map(lambda x: x / 2, agent.params))
    ours = jppo.run(tiny(), out=tmp_path, env=Walk(), algorithm=halved, progress=False)
    params = jppo.run(tiny(), env=Walk(), progress=False).state.learner.params
    assert_close(ours.state.learner.params, params)
    for policy in (ours.policy, jppo.load_policy(tmp_path)):
        assert_close(policy.params, jax.tree.map(lambda x: x / 2, params))


ENDLESS = Algorithm(
    streams={"bonus": jppo.Stream(episodic=False)},
    prepare=lambda agent, x, key: (x.replace(stream_rewards={"bonus": x.log_probs}), None, {}),
)


@SOURCES
def test_recomputed_advantages_are_the_rollouts_while_the_weights_stand_still(env, fields):
    """The critic's loss depends on every value and next value, of each reward."""
    fields = fields | {"normalize_obs": False}  # so that the whole network stands still
    ours, plain = (
        train(env, fields, ENDLESS, learning_rate=0, recompute_advantages=is_on).metrics
        for is_on in (True, False)
    )
    for name in ("value_loss", "value_loss/bonus", "grad_norm"):
        assert_close(ours[name], plain[name], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, MEMORY])
def test_each_epoch_learns_from_the_advantages_of_the_critic_as_it_then_is(fields):
    """The policy stands still, so a new `collect` from the same state gives the same steps."""
    fields = fields | {"num_minibatches": 1, "anneal_lr": False, "normalize_reward": False}
    fields |= {
        "normalize_obs": False,
        "entropy_coef": 0,
        "learning_rate": 1e-3,
        "max_grad_norm": 0.5,
    }
    still = Algorithm(policy_loss=lambda agent, minibatch, now: 0 * now.entropy)
    parts = {"env": Walk(), "algorithm": still, "optimizer": lambda rate: optax.sgd(100 * rate)}
    ppo = jppo.make_ppo(tiny(**fields, num_epochs=3, recompute_advantages=True), **parts)
    once = jppo.make_ppo(tiny(**fields, num_epochs=1), **parts)
    state = start = shaken(once.init(KEY))
    for _ in range(3):
        state = once.train_step(state.replace(collector=start.collector))[0]
    assert_close(ppo.train_step(start)[0].learner.params, state.learner.params)
    stale = jppo.make_ppo(tiny(**fields, num_epochs=3), **parts).train_step(start)[0]
    assert (
        np.abs(stale.learner.params["value"]["bias"] - state.learner.params["value"]["bias"]) > 1e-3
    )


def test_recomputing_needs_the_next_observations_of_ones_own_rollout():
    ppo = jppo.make_ppo(tiny(recompute_advantages=True), env=Toy())
    with pytest.raises(ValueError, match=r"recompute_advantages needs rollout\.next_obs"):
        ppo.learn(jax.eval_shape(ppo.init, KEY), random_rollout(8, 4))


def test_an_algorithm_brings_its_fields_and_parts():
    needy = Algorithm(
        fields={"layer_norm": True, "advantage_norm": "none"},
        parts=lambda observations, actions: {"policy_head": nn.Dense(actions.n)},
    )
    ppo = jppo.make_ppo(config := tiny(), env=Walk(), algorithm=jppo.combine(needy, ENDLESS))
    assert ppo.config.layer_norm
    assert not ppo.config.replace(gamma=0.9).layer_norm
    params = jax.eval_shape(lambda: ppo.init(KEY, config.hyperparams)).learner.params
    assert params["policy"]["kernel"].shape == (64, 2)
    assert "norm_0" in params["actor"]["mlp"]
    assert ppo.hyperparams.advantage_eps is None is not config.hyperparams.advantage_eps


def test_the_config_names_algorithms_and_the_argument_adds_to_them():
    config = tiny(algorithm=("spo",), algorithm_kwargs={"spo_eps": 0.3})
    ppo = jppo.make_ppo(config, env=Walk(), algorithm=jppo.algorithms.rnd())
    assert (ppo.hyperparams.spo_eps, ppo.hyperparams.rnd_gamma) == (0.3, 0.99)
    assert "name='spo+rnd'" in repr(ppo)


def acting(*found):
    return Algorithm(act=lambda agent, now, key: found)


def updating(**changes):
    return Algorithm(update=lambda agent, rollout, key: (agent.replace(**changes), {}))


ZEROS, ONE = np.zeros(4, int), Algorithm(name="one", fields={"activation": "relu"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: acting(ZEROS, ZEROS), "The stage act must return (actions, log_probs, local)"),
        (lambda: acting(ZEROS[:, None], ZEROS, None), "with the shapes [4] and [B] = [4]"),
        (lambda: acting(0.5 + ZEROS, ZEROS, None), "act must return whole numbers"),
        (lambda: acting(ZEROS, ZEROS, ZEROS), "act must return local like init_local's"),
        (
            lambda: Algorithm(init_local=lambda *_: 0.0),
            "init_local must return arrays of the shape",
        ),
        (lambda: Algorithm(values=lambda a, now: now.policy), "values must return one value for"),
        (lambda: Algorithm(extra_loss=lambda a, m, now: m.obs), "extra_loss must be one number"),
        (lambda: Algorithm(update=lambda a, *_: a), "update must return (agent, metrics)"),
        (lambda: updating(params={}), "update must return params like agent.params"),
        (lambda: updating(opt_state=()), "update must return opt_state like agent.opt_state"),
        (lambda: updating(extra=1), "Did you mean 'extras'?"),
        (lambda: Algorithm(eval_params=lambda a: 0), "eval_params must return params like"),
        (
            lambda: Algorithm(extra_loss=lambda a, m, now: a.apply(a.params, m.obs[0])),
            "of the shape [16, 2]; got [2]",
        ),
        (
            lambda: jppo.combine(ONE, acting(ZEROS).replace(name="two")),
            "The algorithm is two.",
        ),
        (
            lambda: jppo.combine(ONE.replace(act=print), acting()),
            "two of them have a stage act: one and number 2.",
        ),
        (
            lambda: jppo.combine(ONE, Algorithm(fields={"activation": "elu"})),
            "two of them have a field activation",
        ),
        (lambda: Algorithm(fields={"num_epochs": 5}), "needs num_epochs=5, but the config has 2"),
        (lambda: Algorithm(fields={"gamma": 0.5}), "gamma, which is for the user to choose"),
        (lambda: Algorithm(parts={"optimizer": optax.sgd}), "brings its own optimizer"),
        (lambda: Algorithm(parts={"env": Toy()}), "Unknown part of an algorithm 'env'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(
            jppo.make_train(tiny(), env=Toy(), algorithm=make(), optimizer=optax.adam), KEY
        )
