"""What the stages of an `Algorithm` are given, and what happens to what they return."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jppo
from jppo import Algorithm, algorithms
from tests.host_toys import HostWalk, vector
from tests.toys import Toy, assert_close, assert_same, random_rollout, shaken, tiny

KEY, PPO = jax.random.key(0), algorithms.ppo()
SMALL = tiny(hidden_sizes=(4,))


def learn_once(algorithm, rollout=None, config=SMALL, env=None, **parts):
    ppo = jppo.make_ppo(config, env=env or Toy(limit=3), algorithm=algorithm, **parts)
    state = shaken(ppo.init(KEY))
    return ppo.train_step(state) if rollout is None else ppo.learn(state, rollout)


def test_stages_that_change_nothing_compile_to_ppo_itself():
    def program(algorithm):
        ppo = jppo.make_ppo(SMALL, env=Toy(), algorithm=algorithm)
        return jax.jit(ppo.train_step).lower(jax.eval_shape(ppo.init, KEY)).as_text()

    assert program(PPO) == program(Algorithm()) == program(None)


def test_extras_hyperparams_and_metrics_pass_through_every_stage():
    def prepare(agent, rollout, key):
        rollout = rollout.replace(rewards=0 * rollout.rewards, extras={"copy": rollout.values})
        return rollout, agent.extras + 1, {"progress": agent.progress, "reward": rollout.rewards}

    def policy_loss(agent, minibatch, predictions):
        strayed = minibatch.extras["copy"] != minibatch.values
        return 0 * predictions.log_probs + agent.extras, {"strayed": strayed}

    algorithm = Algorithm(
        hyperparams={"start": 5, "rise": 10},
        init=lambda agent, key: agent.hyperparams.start,
        prepare=prepare,
        advantages=lambda agent, rollout: (rollout.rewards, rollout.values + 2),
        policy_loss=policy_loss,
        finish=lambda agent, metrics: metrics["policy_loss"] + agent.hyperparams.rise,
    )
    config = SMALL.replace(learning_rate=0, schedules={"rise": "linear"})
    train = jppo.make_train(config, env=Toy(limit=2), algorithm=algorithm)
    hyperparams = jppo.make_ppo(config, env=Toy(), algorithm=algorithm).hyperparams
    result = jax.jit(train)(KEY, hyperparams.replace(rise=100))
    expected = {
        "policy_loss": [6, 107, 183, 234],
        "rise": [100, 75, 50, 25],
        "progress": [0, 0.25, 0.5, 0.75],
        "value_loss": [2] * 4,
        "episode_return": [2] * 4,
        **dict.fromkeys(("reward", "strayed"), [0] * 4),
    }
    assert_close({name: result.metrics[name].tolist() for name in expected}, expected)
    assert (result.state.learner.extras, result.state.learner.hyperparams.rise) == (259, 100)


def test_rewards_that_a_stage_or_a_user_shrinks_shrink_their_scale_over_many_rollouts():
    """Episodes are longer than rollouts, so the discounted sum passes from one to the next."""
    ppo = jppo.make_ppo(SMALL, env=Toy(limit=50))
    shrink = Algorithm(
        prepare=lambda agent, rollout, key: (
            rollout.replace(rewards=rollout.rewards / 1e3),
            None,
            {},
        )
    )
    staged = jppo.make_ppo(SMALL, env=Toy(limit=50), algorithm=shrink)
    plain = by_hand = by_stage = ppo.init(KEY)
    for _ in range(20):
        plain, _ = ppo.learn(*ppo.collect(plain))
        by_hand, rollout = ppo.collect(by_hand)
        by_hand, _ = ppo.learn(by_hand, rollout.replace(rewards=rollout.rewards / 1e3))
        by_stage, _ = staged.learn(*ppo.collect(by_stage))
    spreads = [np.sqrt(s.learner.statistics.returns.var) for s in (plain, by_hand, by_stage)]
    discounted = np.tile(np.cumsum(SMALL.gamma ** np.arange(50)), 4)[:160]
    assert_close(np.multiply(spreads, [1, 1e3, 1e3]), np.full(3, discounted.std()), 1e-4)


def test_next_obs_is_the_final_one_and_the_distribution_is_the_one_that_acted():
    def policy_loss(agent, minibatch, predictions):
        acted = minibatch.distribution
        return PPO.policy_loss(agent, minibatch, predictions), {
            "clock": minibatch.next_obs[:, 0] - minibatch.obs[:, 0],
            "error": abs(acted.log_prob(minibatch.actions) - minibatch.log_probs),
            "moved": acted.kl(predictions.distribution),
        }

    algorithm = Algorithm(needs=("next_obs", "distribution"), policy_loss=policy_loss)
    ppo = jppo.make_ppo(SMALL, env=Toy(limit=3), algorithm=algorithm)
    state, rollout = ppo.collect(shaken(ppo.init(KEY)))
    assert (4 * rollout.next_obs[:, 0, 0]).tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    _, metrics = ppo.learn(shaken(state, 1), rollout)  # other parameters than those that acted
    assert_close((metrics["clock"], metrics["error"]), (0.25, 0))
    assert metrics["moved"] > 0.01
    with pytest.raises(ValueError, match=r"needs rollout\.next_obs"):
        ppo.learn(state, rollout.replace(next_obs=None))

    plain = jax.eval_shape(jppo.make_ppo(SMALL, env=Toy()).collect, state)[1]
    assert plain.next_obs is plain.distribution is None


def test_predict_replays_a_memory_whatever_a_stage_has_done_to_the_rewards():
    def error(agent, rollout):
        now = agent.predict(agent.params, rollout)
        distribution, values = now
        same = abs(distribution.log_prob(rollout.actions) - now.log_probs)
        return same + abs(values - rollout.values) + abs(now.log_probs - rollout.log_probs)

    def prepare(agent, rollout, key):
        rollout = rollout.replace(rewards=rollout.rewards - 9)
        return rollout, None, {"in_prepare": error(agent, rollout)}

    def policy_loss(agent, minibatch, predictions):
        drift = abs(predictions.log_probs - minibatch.log_probs)
        return drift, {"in_advantages": minibatch.targets}

    algorithm = Algorithm(
        prepare=prepare,
        advantages=lambda agent, rollout: (rollout.rewards, error(agent, rollout)),
        policy_loss=policy_loss,
    )
    memory = {"memory": "gru", "memory_size": 4, "memory_feedback": True, "chunk_length": 4}
    _, metrics = learn_once(algorithm, config=SMALL.replace(learning_rate=0, **memory))
    assert_close(
        [metrics[name] for name in ("in_prepare", "in_advantages", "policy_loss")], [0] * 3
    )


def regression(agent, rollout, key):
    """One SGD step of a line through the rewards, with a loss for each step and with their mean."""
    x = rollout.obs[..., 0] + 1  # not 0 on padding

    def errors(w):
        return jnp.square(w * x - rollout.rewards)

    state = agent.optimizer_state(0.0)
    each, _, metrics = agent.minimize(lambda w: (errors(w), {"error": errors(w)}), 0.5, state)
    pooled, _, _ = agent.minimize(lambda w: agent.mean(errors(w)), 0.5, state, learning_rate=0.2)
    return rollout, {"each": each, "pooled": pooled, "mean": agent.mean(rollout.obs)}, metrics


@pytest.mark.parametrize("devices", ["one", "four", "the caller's"])
def test_mean_and_minimize_pool_over_devices_and_leave_padding_out(devices):
    valid = np.arange(8)[:, None] < np.array([8, 5, 1, 0])
    rollout = random_rollout(8, 4, valid=valid)
    x, y = rollout.obs[valid][:, 0] + 1, rollout.rewards[valid]
    slope = np.mean(2 * (0.5 * x - y) * x)
    expected = {"each": 0.5 - 0.1 * slope, "pooled": 0.5 - 0.2 * slope}
    expected["mean"] = rollout.obs[valid].mean(axis=0)
    rollout.rewards[~valid] = np.nan

    first = {"each": 0.0, "pooled": 0.0, "mean": np.zeros(2, np.float32)}
    config = SMALL.replace(learning_rate=0.1, max_grad_norm=None, num_epochs=1)
    ppo = jppo.make_ppo(
        config.replace(num_devices=1 if devices == "one" else 4),
        env=Toy(),
        algorithm=Algorithm(init=lambda agent, key: first, prepare=regression),
        optimizer=optax.sgd,
        axis_name="mine" if devices == "the caller's" else None,
    )
    learn = ppo.learn
    if devices == "the caller's":  # under check_vma, where gradients are transposed differently
        state = jppo.State(learner=PartitionSpec(), collector=PartitionSpec("mine"))
        specs = {"in_specs": (state, PartitionSpec(None, "mine")), "out_specs": (state, jax.P())}
        learn = jax.jit(jax.shard_map(learn, mesh=Mesh(jax.devices()[:4], ("mine",)), **specs))
    state, metrics = learn(ppo.init(KEY), rollout)
    assert_close(state.learner.extras, expected)
    assert_close(
        (metrics["error"], metrics["prepare/grad_norm"]), (np.mean((0.5 * x - y) ** 2), abs(slope))
    )


def test_a_step_of_minimize_that_is_not_finite_is_skipped_and_counted():
    def prepare(agent, rollout, key):
        w, _, metrics = agent.minimize(jnp.sqrt, agent.extras, agent.optimizer_state(0.0))
        return rollout, w, metrics

    algorithm = Algorithm(init=lambda agent, key: -1.0, prepare=prepare)
    state, metrics = learn_once(algorithm, random_rollout(8, 4))
    assert (state.learner.extras, metrics["skipped_updates"]) == (-1, 1)


def test_an_estimator_that_knows_nothing_of_padding_or_horizons_is_right():
    def monte_carlo(agent, rollout):
        def back(later, step):
            reward, ended, next_value = step
            return (reward + 0.5 * jnp.where(ended, next_value, later),) * 2

        steps = rollout.rewards, rollout.ended, rollout.next_values
        returns = jax.lax.scan(back, rollout.next_values[-1], steps, reverse=True)[1]
        return returns, returns

    def value_loss(agent, minibatch, predictions):
        return abs(minibatch.targets - minibatch.extras)

    truncated = np.array([[0], [1], [0]])
    rollout = random_rollout(3, 1, rewards=np.ones((3, 1)), next_values=np.full((3, 1), 8.0))
    rollout = rollout.replace(terminated=0 * truncated, truncated=truncated)
    algorithm = Algorithm(advantages=monte_carlo, value_loss=value_loss)
    for is_finite, targets in [(False, [3.5, 5, 5]), (True, [1.5, 1, 5])]:
        config = SMALL.replace(finite_horizon=is_finite, normalize_reward=False, num_epochs=1)
        padded = rollout.replace(extras=np.array(targets)[:, None]).pad_to(6)
        assert learn_once(algorithm, padded, config)[1]["value_loss"] == 0


def preparing(function):
    return {"prepare": lambda agent, rollout, key: function(agent, rollout)}


ZERO = {"init": lambda agent, key: {"n": 0}}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (
            {"policy_loss": lambda a, m, p: p.log_probs.mean()},
            "The stage policy_loss must return a loss for each sample, of the shape [N] = [16]",
        ),
        ({"value_loss": lambda a, m, p: p.values[:, None]}, "It returned (float32[16, 1])"),
        ({"value_loss": lambda a, m, p: None}, "The stage value_loss must return"),
        (
            {"policy_loss": lambda a, m, p: (p.entropy, {"obs": m.obs})},
            "The metric 'obs' of the stage policy_loss must be one number, or one for each",
        ),
        ({"policy_loss": lambda a, m, p: (p.entropy, {"entropy": 0})}, "a metric 'entropy', but"),
        ({"policy_loss": lambda a, m, p: (p.entropy, {"episodes": 0})}, "a metric 'episodes', but"),
        (
            {"advantages": lambda a, r: r.rewards},
            "The stage advantages must return (advantages, targets), each of the shape [T, B]",
        ),
        ({"advantages": lambda a, r: (r.rewards, r.values.T)}, "(float32[8, 4], float32[4, 8])"),
        (preparing(lambda a, r: r), "The stage prepare must return (rollout, extras, metrics)"),
        (
            preparing(lambda a, r: (r.replace(rewards=r.obs), None, {})),
            "The stage prepare returned a rollout whose rewards has shape (8, 4, 2)",
        ),
        (
            preparing(lambda a, r: (r.replace(extras=[r.rewards[0]]), None, {})),
            "prepare returned a rollout whose extras[0] has shape (4,)",
        ),
        (preparing(lambda a, r: (r.replace(obs=r.rewards), None, {})), "whose obs has shape"),
        (preparing(lambda a, r: (r, None, {"x": r.obs})), "The metric 'x' of the stage prepare"),
        (preparing(lambda a, r: (r, None, {"eval_return": 0})), "a metric 'eval_return', but"),
        (preparing(lambda a, r: (r, 1.0, {})), "The stage prepare must return extras like init's"),
        (preparing(lambda a, r: (r, None, {"x": a.mean(r.rewards.T)})), "steps, [8, 4]; got"),
        (
            ZERO | {"finish": lambda a, m: {"n": 0.5}},
            "extras['n'] is int32[]; it returned float32[]",
        ),
        (ZERO | {"finish": lambda a, m: {"n": jnp.zeros(2, int)}}, "The stage finish must return"),
        ({"init": lambda a, key: {"net": optax.adam}}, "extras['net'] is a function"),
        ({"init": lambda a, key: a.mean(0.0)}, "this stage sees none"),
        ({"init": lambda a, key: a.hyperparams.gama}, "Did you mean 'gamma'?"),
        ({"value_loss": lambda a, m, p: m.distribution.kl(p)}, "unless its needs= names them"),
        ({"value_loss": lambda a, m, p: a.predict(a.params, m)}, "takes a jppo.Rollout"),
        ({"init": lambda a, key: 1 / 0}, "This happened in the algorithm's stage init."),
        ({"streams": {"cost": jppo.Stream()}}, "stream_rewards={name: rewards[T, B]}"),
    ],
)
def test_a_faulty_stage_is_named_with_what_was_expected(stages, message):
    with pytest.raises((ValueError, AttributeError, ZeroDivisionError), match=re.escape(message)):
        jax.eval_shape(jppo.make_train(SMALL, env=Toy(), algorithm=Algorithm(**stages)), KEY)


@pytest.mark.parametrize(
    "local", [lambda r, key: r.rewards.mean(), lambda r, key: jax.random.normal(key)]
)
def test_extras_that_would_differ_between_devices_are_refused(local):
    algorithm = Algorithm(
        init=lambda agent, key: 0.0, prepare=lambda agent, r, key: (r, local(r, key), {})
    )
    train = jppo.make_train(SMALL.replace(num_devices=2), env=Toy(), algorithm=algorithm)
    with pytest.raises(ValueError, match=r"differ from device to device.+agent\.mean"):
        jax.eval_shape(train, KEY)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Algorithm(needs="next_observation"), "Did you mean 'next_obs'?"),
        (lambda: Algorithm(hyperparams={"gamma": 0.9}), "has a name that jppo uses itself"),
        (lambda: Algorithm(hyperparams={"replace": 0.9}), "has a name that jppo uses itself"),
        (lambda: Algorithm(hyperparams={"step": 0.9}), "has a name that jppo uses itself"),
        (lambda: Algorithm(hyperparams={"a b": 1}), "not a Python name"),
        (lambda: Algorithm(hyperparams={"a": np.nan}), "a must be a finite number"),
        (lambda: Algorithm(hyperparams={"a": 1}, ranges={"a": 3}), "(lowest, highest)"),
        (lambda: Algorithm(policy_loss=3), "The stage policy_loss must be a function"),
        (lambda: Algorithm(streams={"c": jppo.Stream(gamma="c_gamma")}), "gamma of c"),
        (lambda: jppo.Stream(gamma=2), "at most 1"),
        (lambda: algorithms.spo(0), "spo_eps must be a finite number of at least"),
        (lambda: algorithms.rnd(rnd_gamma=1.5), "rnd_gamma must be a finite number"),
        (lambda: jppo.make_train(SMALL, env=Toy(), algorithm=algorithms.spo), "Call it first"),
        (lambda: jppo.make_train(SMALL, algoritm=None), "Did you mean 'algorithm'?"),
        (lambda: jppo.make_train(SMALL, env=Toy(), algorithm=algorithms.lagrangian()), "'cost'"),
        (lambda: jppo.combine(algorithms.spo(), algorithms.kl_penalty()), "a stage policy_loss"),
        (lambda: jppo.combine(algorithms.rnd(), algorithms.rnd()), "a hyperparameter rnd_gamma"),
        (
            lambda: jppo.run_sweep(
                SMALL, [{"spo_eps": -1}], seeds=1, env=Toy(), algorithm=algorithms.spo()
            ),
            "spo_eps must be",
        ),
        (
            lambda: jppo.run_sweep(
                SMALL, [{"low": 1}], seeds=1, algorithm=Algorithm(hyperparams={"low": 0})
            ),
            "The label 'low' is a column",
        ),
        (
            lambda: jppo.make_train(SMALL, env=Toy())(
                KEY, jppo.plan_sweep(SMALL, seeds=1, algorithm=algorithms.spo()).hyperparams
            ),
            "hyperparams has spo_eps, which this algorithm does not",
        ),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make()


def test_combined_algorithms_keep_their_own_extras_and_share_the_rollout():
    def counting(name, step):
        def prepare(agent, rollout, key):
            rollout = rollout.replace(
                rewards=rollout.rewards * step, extras={name: rollout.rewards}
            )
            return rollout, agent.extras + step, {name: jax.random.uniform(key)}

        return Algorithm(
            init=lambda agent, key: 0, prepare=prepare, finish=lambda agent, _: 10 * agent.extras
        )

    def policy_loss(agent, minibatch, predictions):
        return 100 * minibatch.extras["a"] + 10 * minibatch.extras["b"] + agent.extras

    reading = Algorithm(init=lambda agent, key: 7, policy_loss=policy_loss)
    state, metrics = learn_once(jppo.combine(counting("a", 2), PPO, counting("b", 3), reading))
    assert_same(state.learner.extras, (20, None, 30, 7))
    assert metrics["policy_loss"] == 127
    assert metrics["a"] != metrics["b"]


def test_metrics_of_minimize_and_of_schedules_never_clash():
    def prepare(agent, rollout, key):
        return rollout, None, agent.minimize(jnp.square, 1.0, agent.optimizer_state(1.0))[2]

    reporting = Algorithm(
        hyperparams={"beta": 1}, value_loss=lambda a, m, p: (p.values, {"beta": 7})
    )
    algorithm = jppo.combine(Algorithm(prepare=prepare), Algorithm(prepare=prepare), reporting)
    _, metrics = learn_once(
        algorithm, random_rollout(8, 4), SMALL.replace(schedules={"beta": "linear"})
    )
    assert [metrics[n] for n in ("prepare/grad_norm/0", "prepare/grad_norm/1", "beta")] == [2, 2, 7]
    assert metrics["schedule/beta"] == 1


def test_on_a_host_a_faulty_stage_or_a_missing_info_entry_is_refused(tmp_path):
    faulty = Algorithm(advantages=lambda agent, rollout: None)
    with pytest.raises(ValueError, match="The stage advantages"):
        jppo.run(SMALL, out=tmp_path / "run", env=HostWalk, algorithm=faulty)
    assert not (tmp_path / "run").exists()
    sometimes = Algorithm(needs=("info/ones/sometimes",))
    with pytest.raises(ValueError, match=r"needs info\['ones/sometimes'\] as a number at every"):
        jppo.run(SMALL, env=vector("SameStep"), algorithm=sometimes, progress=False)


@pytest.mark.slow
def test_a_resume_needs_the_same_algorithm_and_other_weights_may_start_one(tmp_path):
    config, options = SMALL.replace(total_timesteps=32), {"env": Toy(), "progress": False}
    first = jppo.run(config, out=tmp_path, algorithm=algorithms.spo(), **options)
    for other, message in [
        (algorithms.spo(0.3), "spo_eps was 0.2, and is 0.3"),
        (algorithms.kl_penalty(), "the algorithm was 'spo', and is 'kl_penalty'"),
        (algorithms.spo().replace(needs="next_obs"), "what the algorithm needs was"),
        (None, "the algorithm was 'spo', and is None"),
    ]:
        with pytest.raises(ValueError, match=message):
            jppo.run(config, out=tmp_path, resume=True, algorithm=other, **options)

    curious = algorithms.rnd(sizes=(2,))
    second = jppo.run(
        config.replace(learning_rate=0), init_from=tmp_path, algorithm=curious, **options
    )
    params = dict(second.state.learner.params)
    assert params.pop("value_intrinsic")["kernel"].any()
    assert_same(params, first.state.learner.params)
