import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppo
from jppo.math.trees import take
from jppo.offline.horizons import look_ahead
from jppo.offline.train import make_offline_trainer
from jppo.policy.acting import decide
from jppo.policy.parts import Parts
from tests.offline.data import columns, short
from tests.offline.per_row import columns_for
from tests.toys import assert_close, assert_same, differ, log_of, shaken, tiny

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("steps", "rewards", "discounts", "lengths"),
    [
        (
            None,
            [4, 6, 8, 12, 4, 2, 2],
            [1 / 16, 1 / 8, 1 / 4, 1 / 2, 0, 0, 1 / 2],
            [4, 3, 2, 1, 2, 1, 1],
        ),
        (
            2,
            [2, 3, 8, 12, 4, 2, 2],
            [1 / 4, 1 / 4, 1 / 4, 1 / 2, 0, 0, 1 / 2],
            [2, 2, 2, 1, 2, 1, 1],
        ),
    ],
)
def test_horizons_stop_at_each_end_and_only_a_termination_has_no_tail(
    steps, rewards, discounts, lengths
):
    terminated, ended = np.arange(7) == 5, np.isin(np.arange(7), (3, 5, 6))
    found = look_ahead(jnp.array([1.0, 2, 2, 12, 3, 2, 2]), terminated, ended, 0.5, steps)
    assert [x.tolist() for x in (found.rewards, found.discount, found.steps)] == [
        rewards,
        discounts,
        lengths,
    ]


@pytest.mark.parametrize(("name", "span"), [("bc", 1), ("awr", 10), ("td3bc", 3)])
@pytest.mark.slow
def test_preprocessing_once_is_preprocessing_for_each_minibatch(name, span):
    """One program does both, since XLA may order the sums of two programs differently."""
    config, data = short(name), jppo.load_dataset(columns())
    own = jppo.offline_algorithm(config)

    @jax.jit
    def train(way, data):
        def step(agent, state, batch, key):
            again = (columns_for(own, agent.dataset, batch.rows, n) for n in (span, 1))
            chosen = jax.tree.map(lambda *ways: jax.lax.select_n(way, *ways), batch.columns, *again)
            return own.step(agent, state, batch.replace(columns=chosen), key)

        return jppo.make_offline(config, algorithm=dataclasses.replace(own, step=step))(
            KEY, data
        ).state

    once, for_each_minibatch, short_sighted = (train(way, data) for way in range(3))
    assert_same(for_each_minibatch, once)
    assert differ(short_sighted, once) == (span > 1)


@pytest.mark.slow
def test_seeds_under_vmap_are_separate_runs():
    train, data = jppo.make_offline(short("td3bc")), jppo.load_dataset(columns())
    keys = jax.random.split(KEY, 3)
    both = jax.jit(jax.vmap(train, (0, None)))(keys, data)
    assert_close(take(both, 1), jax.jit(train)(keys[1], data))
    assert differ(take(both.state.learner.params, 0), take(both.state.learner.params, 1))


def test_awr_prefers_the_better_action_and_values_a_truncated_tail_live():
    """One state, to which every step returns. Action 1 pays 1, and is a quarter of the log."""
    actions = (np.arange(64) % 4 == 0).astype(int)
    still = dict.fromkeys(("observations", "next_observations"), np.ones((64, 1)))
    logged = columns(
        64, **still, actions=actions, rewards=actions, terminals=np.zeros(64), timeouts=np.ones(64)
    )
    fields = {
        "gradient_steps": 1500,
        "steps_per_update": 100,
        "batch_size": 256,
        "learning_rate": 0.02,
    }
    awr = jppo.run_offline(short("awr", gamma=0.9, **fields), logged, progress=False)
    bc = jppo.run_offline(short("bc", **fields), logged, progress=False)
    assert (awr.policy.act([1.0])[0], bc.policy.act([1.0])[0]) == (1, 0)
    assert_close(awr.metrics["value_mean"][-1], 0.25 / (1 - 0.9), 0.03)  # a cached tail gives 0.25
    assert_close(bc.metrics["entropy"][-1], -(0.25 * np.log(0.25) + 0.75 * np.log(0.75)), 0.01)
    # Standardized, the advantages are -1/sqrt(3) and sqrt(3), whose weight of 32 is capped at 20.
    assert_close(awr.metrics["weight_mean"][-1], 0.25 * 20 + 0.75 * np.exp(-2 / np.sqrt(3)), 0.03)


@pytest.mark.parametrize(
    "fields",
    [
        {"memory": "stack", "memory_window": 3, "memory_layers": 2, "memory_size": 4},
        {"memory": "gru", "memory_size": 4, "memory_feedback": True, "history_length": 11},
    ],
)
def test_a_history_window_gives_what_acting_through_the_episode_gives(fields):
    logged = columns(20, next_observations=None)
    data = jppo.load_dataset(logged)
    trainer = make_offline_trainer(short("awr", **fields), data, Parts())
    prepared = jax.jit(trainer.prepare)(data)
    state = shaken(jax.jit(trainer.init)(KEY, prepared))
    agent, policy = trainer.agent(state, prepared), trainer.policy(state.learner)

    history, at, after = None, [], []
    for row in (take(data, [i]) for i in range(len(data))):
        now = decide(policy, row.obs, history, None)
        history = now.history.observe(reward=row.rewards, ended=False)
        if history.last_action is not None:
            history = history.replace(last_action=row.actions)
        at.append(now.value[0])
        after.append(decide(policy, row.next_obs, history, None).value[0])
        history = None if row.ended[0] else history
    for expected, is_after in ((at, False), (after, True)):
        values = jax.jit(
            lambda a=is_after: agent.predict(agent.params, jnp.arange(len(data)), after=a)[1]
        )()
        assert_close(values, np.array(expected))


def test_a_learner_of_ones_own_is_two_functions():
    def step(agent, state, batch, key):
        def loss(params):
            policy, _ = agent.predict(params, batch.rows)
            mistrust = jnp.abs(batch.columns["trust"] - batch.data.extras["expert"]).sum()
            return -(batch.columns["trust"] * policy.log_prob(batch.data.actions)).mean(), {
                "mistrust": mistrust
            }

        return agent.descend(state, loss)

    logged = columns(discrete=True)
    logged["expert"] = logged["actions"] == 2
    own = jppo.OfflineAlgorithm(
        preprocess=lambda data: {"trust": 1.0 * data.extras["expert"]}, step=step
    )
    result = jppo.run_offline(short("bc", learning_rate=0.3), logged, algorithm=own)
    assert set(result.policy.act(logged["observations"])[0].tolist()) == {2}
    assert result.metrics["mistrust"].tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"has shape \(\), but needs a row for each"):
        jppo.run_offline(
            short("bc"),
            logged,
            algorithm=jppo.OfflineAlgorithm(preprocess=lambda data: 1.0, step=step),
        )


@pytest.mark.slow
def test_the_runner_resumes_it_and_ppo_starts_from_it(tmp_path):
    logged, config = columns(actions=np.linspace(-2, 2, 60)), short("awr", env="Pendulum-v1")
    expected = jax.jit(jppo.make_offline(config))(KEY, jppo.load_dataset(logged, env="Pendulum-v1"))
    jppo.run_offline(config, logged, out=tmp_path, callback=lambda row: True)
    with pytest.raises(ValueError, match="the dataset was"):
        jppo.run_offline(config, logged | {"rewards": np.ones(60)}, out=tmp_path, resume=True)
    result = jppo.run_offline(
        config, logged, out=tmp_path, resume=True, eval_every=12, eval_episodes=2
    )
    assert_same(result.state, expected.state)
    assert [(row["step"], row.get("eval_length")) for row in log_of(tmp_path)] == [
        (6, None),
        (12, 200),
    ]

    fields = {
        "hidden_sizes": (8,),
        "normalize_obs": True,
        "learning_rate": 0,
        "total_timesteps": 32,
    }
    online = jppo.run(tiny(env="Pendulum-v1", **fields), init_from=tmp_path).state.learner
    assert_same(online.params, result.policy.params)
    assert int(online.statistics.obs.count) == int(online.statistics.returns.count) == 60 + 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jppo.run_offline(short("td3bc"), columns(discrete=True)), "'actions' is discrete"),
        (lambda: short("bc", alpha=1), "alpha has no effect here: it needs algorithm='td3bc'"),
        (lambda: short("awr", memory_size=3), "memory_size has no effect"),
        (lambda: short("bcc"), "did you mean 'bc'"),
        (lambda: short("bc", n_steps=1), "Did you mean 'n_step'"),
        (lambda: short("bc", gradient_steps=5), "less than one update"),
        (
            lambda: jppo.make_offline(short("bc"))(KEY, columns()),
            "must come from jppo.load_dataset",
        ),
        (lambda: jppo.run_offline(short("bc"), columns(), eval_every=1), "Give one to play in"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
