"""A policy for each side."""

import flax.linen as nn
import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import pytest

import jppo
from jppo.cli import main
from tests.toys import assert_close, assert_same, differ, tiny

slow = pytest.mark.slow
CONFIG = tiny(total_timesteps=1280, learning_rate=0.02, hidden_sizes=(8,))


class Duel:
    """A hunter gets 100 for the flag that it sees as its action, and the prey 1 for the other."""

    agents = ("first", "prey", "second")
    agent_sides = {"hunters": ["first", "second"], "hunted": ["prey"]}  # noqa: RUF012
    observation_spaces = dict.fromkeys(agents, gym.Box(-9, 9, (1,))) | {"prey": gym.Discrete(2)}
    action_spaces = dict.fromkeys(agents, gym.Discrete(3)) | {"prey": gym.Discrete(2)}
    max_episode_steps = 3

    def reset(self, key):
        flags = jax.random.bernoulli(key, shape=(3,)).astype(int)
        return self.observe(flags), flags

    def step(self, key, flags, actions):
        return *self.reset(key), self.pay(flags, actions), False, False, {}

    def observe(self, flags):
        return {"first": 5.0 + flags[:1], "prey": flags[1], "second": 5.0 + flags[2:]}

    def pay(self, flags, actions):
        hits = {name: 1.0 * (actions[name] == flags[i]) for i, name in enumerate(self.agents)}
        return {name: 1 - x if name == "prey" else 100 * x for name, x in hits.items()}


def dodges_once(obs, state=0):
    return (1 - obs if state == 0 else obs), state + 1


def sides(policy, **options):
    return {
        k: float(x) for k, x in jppo.evaluate(policy, 8, greedy=True, **options).by_side().items()
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("duel")
    return out, jppo.run(CONFIG, env=Duel(), out=out, progress=False)


def test_each_side_has_its_own_weights_normalizers_metrics_and_export(trained, tmp_path):
    out, result = trained
    learner, metrics = result.state.learner, result.metrics
    assert result.config.policies == "sides"
    assert set(learner.params) == set(learner.opt_state) == {"hunters", "hunted"}
    hunters, hunted = (learner.statistics.policies[name] for name in ("hunters", "hunted"))
    assert (int(learner.steps), int(hunters.returns.count), int(hunted.returns.count)) == (
        1280,
        2560,
        1280,
    )
    assert hunters.returns.var > 1000 * hunted.returns.var
    assert_close([x.obs["observation"].mean[0] for x in (hunters, hunted)], [5.5, 0.5], 0.05)
    assert_close(metrics["entropy"], (metrics["entropy/hunters"] + metrics["entropy/hunted"]) / 2)
    assert metrics["episodes"].sum() == 4 * (320 // 3)
    assert sides(result) == {"hunters": 300, "hunted": 3}
    assert jppo.diagnose(result) == jppo.diagnose(out)

    policy = jppo.load_policy(out)
    assert_same(policy["hunted"].params, learner.params["hunted"])
    assert policy.act({"first": [6], "prey": 1})[0] == {"first": 1, "prey": 0}
    assert policy["hunted"].act({"prey": 0})[0] == {"prey": 1}
    with pytest.raises(ValueError, match=r"acts for \['prey'\], and not for first"):
        policy["hunted"].act({"first": [6]})
    with pytest.raises(ValueError, match="add --policy NAME"):
        jppo.export(policy, tmp_path / "p.c")
    assert main(["export", str(out), "--policy", "hunted", "--format", "c"]) == 0


def test_sides_of_runs_and_functions_play_together(trained):
    out, result = trained
    assert sides({"hunters": result, "prey": dodges_once}) == {"hunters": 300, "hunted": 1}
    assert sides(result.policy["hunted"], opponent=lambda obs: 2) == {"hunters": 0, "hunted": 3}
    with pytest.raises(ValueError, match="Nobody plays for first, second"):
        sides(result.policy["hunted"])
    with pytest.raises(ValueError, match="no place for an opponent"):
        sides(result, opponent=out)


@pytest.mark.slow
def test_a_sides_update_depends_on_its_own_columns_alone():
    ppo = jppo.make_ppo(tiny(hidden_sizes=(), num_epochs=1), env=Duel())
    state, rollout = ppo.collect(ppo.init(jax.random.key(0)))
    changed = rollout.replace(rewards=rollout.rewards.at[:, 1::3].multiply(-1))
    first, second = (ppo.learn(state, x)[0].learner.params for x in (rollout, changed))
    assert_same(first["hunters"], second["hunters"])
    assert differ(first["hunted"], second["hunted"])


@slow
def test_a_resume_is_exact_and_other_runs_start_from_the_sides(trained, tmp_path):
    out, result = trained
    options = {"env": Duel(), "progress": False}
    jppo.run(CONFIG, out=tmp_path, callback=lambda row: row["step"] == 320, **options)
    assert_same(
        jppo.run(CONFIG, out=tmp_path, resume=True, **options).state.learner, result.state.learner
    )
    each = jppo.run(CONFIG.replace(policies="agents", learning_rate=0), init_from=out, **options)
    assert_same(each.policy["second"].params, result.policy["hunters"].params)
    with pytest.raises(ValueError, match="had different ones"):
        jppo.run(CONFIG.replace(policies="shared"), init_from=out, **options)


def check_fixed(env, who, paid, out, **options):
    """The prey is `paid` that much in each episode, or nearly if it samples."""
    config = CONFIG.replace(agent_id=False, num_steps=4, num_envs=8, num_devices=2 - bool(options))
    options |= {"out": out, "eval_every": 1280, "eval_greedy": True, "progress": False}
    result = jppo.run(config, env=env, fixed={"hunted": who}, **options)
    assert set(result.state.learner.params) == {"hunters"}
    assert_close(result.metrics["episode_return/hunted"].mean(), paid, 0.02 * (not callable(who)))
    assert result.metrics["eval_return/hunters"][-1] == 300
    assert sides(out, env=env, opponent=dodges_once) == {"hunters": 300, "hunted": 1}


@slow
def test_a_fixed_side_plays_and_does_not_learn(trained, tmp_path):
    check_fixed(Duel(), dodges_once, 1, tmp_path / "scripted")
    check_fixed(Duel(), trained[0], 3, tmp_path / "frozen")


class Choice:
    def __init__(self, logits):
        self.log_probs = jax.nn.log_softmax(logits)

    def sample(self, key):
        return jax.random.categorical(key, self.log_probs)

    def mode(self):
        return self.log_probs.argmax(-1)

    def log_prob(self, action):
        return jnp.take_along_axis(self.log_probs, action[:, None], 1)[:, 0]

    def entropy(self):
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)


class OwnHead(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Choice(nn.Dense(2)(x))


class Even(Duel):
    action_spaces = dict.fromkeys(Duel.agents, gym.Discrete(2))


@slow
@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        ({"memory": "gru", "memory_size": 8, "num_devices": 2, "algorithm": "rnd"}, {}),
        (
            {
                "algorithm": "pqn",
                "gamma": 0.5,
                "policies": {"a": ["first"], "b": ["second"], "c": ["hunted"]},
            },
            {},
        ),
        (
            {"central_critic": True, "recompute_advantages": True},
            {"env": Even(), "policy_head": OwnHead()},
        ),
    ],
    ids=["memory", "pqn", "own distribution"],
)
def test_the_sides_learn_with(fields, parts):
    config = CONFIG.replace(total_timesteps=3200, **fields)
    result = jppo.run(config, **{"env": Duel()} | parts, progress=False)
    assert sides(result, env=parts.get("env")) == {"hunters": 300, "hunted": 3}


@slow
def test_each_side_is_distilled_from_its_own_and_a_sweep_has_them_too(trained):
    algorithm = jppo.algorithms.distill(trained[1])
    result = jppo.run_sweep(
        CONFIG,
        seeds=2,
        env=Duel(),
        algorithm=algorithm,
        eval_every=1280,
        eval_greedy=True,
        progress=False,
    )
    assert result.metrics["eval_return/hunted"][:, -1].tolist() == [3, 3]
    assert sides(jax.tree.map(lambda x: x[1], result.policy)) == {"hunters": 300, "hunted": 3}


@pytest.mark.parametrize(
    ("fields", "fixed", "message"),
    [
        ({"policies": {"a": ["first"]}}, None, "policies has none for prey"),
        ({"policies": {"a": ["hunters"], "b": ["first", "prey"]}}, None, "names first twice"),
        ({}, {"pray": dodges_once}, "agent or side in fixed.+prey"),
        ({}, {"hunters": dodges_once, "prey": dodges_once}, "Every agent is fixed"),
        ({}, {"prey": 3}, "Each of fixed must be a jppo.Policy"),
    ],
)
def test_a_mistake_is_named(fields, fixed, message):
    with pytest.raises(ValueError, match=message):
        jppo.make_ppo(tiny(**fields), env=Duel(), fixed=fixed)
