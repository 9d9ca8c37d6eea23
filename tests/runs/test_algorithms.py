"""A run's algorithm, whether a config names it or it is an object, and all that it brings."""

import inspect
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jppo
from jppo import cli
from jppo.envs.make import adapt_env
from jppo.policy.parts import Parts
from jppo.runs import rebuilding
from jppo.runs.descriptions import Watch, difference
from tests.toys import Walk, assert_same, differ, tiny

CONFIG = tiny(total_timesteps=32, num_epochs=1, num_minibatches=1, hidden_sizes=4, num_devices=1)
LONGER = CONFIG.replace(total_timesteps=64)
WALK = {"env": Walk(), "progress": False}
WITHOUT_ARGUMENTS = [
    name
    for name, function in jppo.algorithms.SHIPPED.items()
    if all(x.default is not x.empty for x in inspect.signature(function).parameters.values())
]


class Head(nn.Module):
    gain: float

    @nn.compact
    def __call__(self, features):
        return self.gain * nn.Dense(2)(features)


def mine(gain=3.0):
    """It brings a head, remembers the first weights, and has half of the weights evaluated."""
    return jppo.Algorithm(
        parts={"policy_head": Head(gain)},
        init=lambda agent, key: agent.params,
        init_local=lambda agent, key: 0.0 * agent.env_index + optax.tree.norm(agent.params),
        eval_params=lambda agent: jax.tree.map(lambda x: x / 2, agent.params),
    )


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return jppo.run(CONFIG, 1, folder, algorithm=mine(), **WALK), folder


def test_a_stored_policy_has_the_algorithms_head_and_its_evaluated_weights(own):
    result, folder = own
    halved = jax.tree.map(lambda x: x / 2, result.state.learner.params)
    obs, key = np.random.default_rng(0).normal(size=(64, 2)), jax.random.key(0)
    for parts in ({"algorithm": mine()}, {"policy_head": Head(3.0)}):
        policy = jppo.load_policy(folder, **parts)
        assert_same(policy.params, halved)
        assert_same(policy.act(obs, key=key)[0], result.policy.act(obs, key=key)[0])


def test_without_the_algorithm_each_use_of_its_folder_asks_for_it(own, tmp_path):
    folder = shutil.copytree(own[1], tmp_path / "run")
    for use in (
        lambda: jppo.load_policy(folder),
        lambda: jppo.evaluate(folder, env=Walk()),
        lambda: jppo.export(folder, tmp_path / "policy"),
        lambda: jppo.save_video(folder, tmp_path / "a.gif", env=Walk()),
        lambda: jppo.algorithms.distill(folder),
        lambda: jppo.run(CONFIG, init_from=folder, **WALK),
        lambda: jppo.run(LONGER, out=folder, resume=True, **WALK),
    ):
        with pytest.raises(ValueError, match=r"policy_head that its own algorithm.+algorithm="):
            use()
    with pytest.raises(ValueError, match=r"algorithm.+gain was 3, and is 4"):
        jppo.run(LONGER, out=folder, resume=True, algorithm=mine(4.0), **WALK)
    with pytest.raises(ValueError, match="brings a value_head, but the run"):
        jppo.load_policy(folder, algorithm=jppo.Algorithm(parts={"value_head": nn.Dense(1)}))


@pytest.mark.parametrize("kind", ["run", pytest.param("sweep", marks=pytest.mark.slow)])
def test_an_algorithm_starts_from_the_loaded_weights(own, kind):
    trained, still = own[0].state.learner.params, CONFIG.replace(learning_rate=0)
    options = {"algorithm": mine(), "init_from": own[1], **WALK}
    if kind == "run":
        state = jppo.run(still, 2, **options).state
    else:
        state = jax.tree.map(lambda x: x[1], jppo.run_sweep(still, seeds=2, **options).state)
    assert_same(state.learner.extras, trained)
    assert_same(state.learner.params, trained)
    np.testing.assert_allclose(state.collector.local, optax.tree.norm(trained), 1e-6)


NOISE = {"log_std_init": -1.0, "full_std": False, "use_expln": True}
PENDULUM = CONFIG.replace(env="Pendulum-v1")


@pytest.mark.slow
def test_a_shipped_algorithms_head_is_rebuilt_for_every_use(tmp_path, monkeypatch):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    algorithm = jppo.combine(jppo.algorithms.gsde(2, **NOISE), jppo.algorithms.spo())
    first, second = tmp_path / "first", tmp_path / "second"
    raw = PENDULUM.replace(normalize_obs=False)  # so that a rate of 0 keeps the policy as it is
    trained = jppo.run(raw, 1, first, algorithm=algorithm, progress=False).policy
    obs, key = np.random.default_rng(0).normal(size=(8, 3)), jax.random.key(0)
    for given in (None, jppo.algorithms.gsde()):
        policy = jppo.load_policy(first, algorithm=given)
        assert_same(policy.act(obs, key=key)[0], trained.act(obs, key=key)[0])

    # A run from its weights keeps the head, also without the algorithm, and also when resumed.
    jppo.run(PENDULUM.replace(learning_rate=0), out=second, init_from=first, progress=False)
    cli.main(["train", "--out", str(second), "--resume", "--total-timesteps", "64"])
    assert_same(jppo.load_policy(second).act(obs, key=key)[0], trained.act(obs, key=key)[0])
    assert cli.main(["distill", str(first), "--out", str(tmp_path / "student")]) == 0
    assert "mean" not in jppo.load_policy(tmp_path / "student").params["policy"]


def test_only_a_part_that_its_name_and_arguments_remake_counts_as_shipped():
    env, gsde = adapt_env("Pendulum-v1", {}), jppo.algorithms.gsde

    def maker(config, algorithm):
        return rebuilding.makers(config, Parts(algorithm=algorithm), env, None)["policy_head"]

    shipped = {"name": "gsde", "kwargs": NOISE}
    assert maker(PENDULUM, gsde(**NOISE)) == shipped
    assert (
        maker(PENDULUM.replace(algorithm="gsde", algorithm_kwargs=NOISE), mine().replace(parts={}))
        == shipped
    )
    assert maker(PENDULUM, gsde().replace(parts={"policy_head": Head(1.0)})) is None
    assert maker(PENDULUM, mine().replace(name="symmetry")) is None


@pytest.mark.parametrize("name", WITHOUT_ARGUMENTS)
def test_every_shipped_algorithms_parts_can_be_rebuilt(name):
    env = adapt_env("Pendulum-v1" if name == "gsde" else "CartPole-v1", {})
    parts = Parts(algorithm=jppo.algorithms.SHIPPED[name]())
    assert None not in rebuilding.makers(CONFIG, parts, env, None).values()


def test_a_name_and_an_object_are_the_same_algorithm_to_a_resume(tmp_path):
    named = {"algorithm": "spo", "algorithm_kwargs": {"spo_eps": 0.3}}
    first = jppo.run(CONFIG.replace(**named), 1, tmp_path, **WALK)
    assert first.state.learner.hyperparams.spo_eps == np.float32(0.3)
    assert jppo.load_config(tmp_path / "run.json").algorithm_kwargs == {"spo_eps": 0.3}
    again = {"out": tmp_path, "resume": True, **WALK}
    for config, message in [
        (LONGER, "the algorithm was 'spo', and is None"),
        (LONGER.replace(algorithm="spo"), "spo_eps was 0.3, and is 0.2"),
    ]:
        with pytest.raises(ValueError, match=message):
            jppo.run(config, **again)
    second = jppo.run(LONGER, algorithm=jppo.algorithms.spo(0.3), **again)
    assert differ(first.policy.params, second.policy.params)
    assert_same(jppo.run(LONGER.replace(**named), **again).state, second.state)


@pytest.mark.slow
def test_a_resume_compares_the_arguments_that_are_no_hyperparameters(tmp_path):
    config = CONFIG.replace(algorithm="rnd", algorithm_kwargs={"sizes": [4], "steps": 1})
    jppo.run(config, 1, tmp_path, **WALK)
    other = config.replace(total_timesteps=64, algorithm_kwargs={"sizes": [4], "steps": 2})
    with pytest.raises(ValueError, match="steps was 1, and is 2"):
        jppo.run(other, out=tmp_path, resume=True, **WALK)


def test_a_sweep_varies_the_hyperparameters_of_a_named_algorithm():
    config = CONFIG.replace(algorithm="spo,rnd", algorithm_kwargs={"rnd_weight": 2})
    plan = jppo.plan_sweep(config, jppo.grid({"spo_eps": [0.25, 0.5]}), seeds=1, env=Walk())
    assert (plan.hyperparams.spo_eps.tolist(), plan.hyperparams.rnd_weight) == ([0.25, 0.5], 2)


@pytest.mark.parametrize("name", WITHOUT_ARGUMENTS)
def test_each_shipped_hyperparameter_is_an_argument_of_its_name(name):
    """`--hyperparam` becomes `algorithm_kwargs`, so it relies on that."""
    function = getattr(jppo.algorithms, name)
    assert function().hyperparams.keys() <= inspect.signature(function).parameters.keys()


def stage(number):
    return lambda *arguments: jnp.full((), number)


STAGES = ("init_local", "act", "values", "extra_loss", "update", "eval_params")


@pytest.mark.parametrize("is_combined", [False, True])
@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        *((name, stage(1), stage(2)) for name in STAGES),
        ("fields", {"memory_size": 4}, {"memory_size": 8}),
        ("parts", {"value_head": nn.Dense(1)}, {"value_head": nn.Dense(1, use_bias=False)}),
        ("parts", {"optimizer": optax.sgd}, {"optimizer": optax.rmsprop}),
        ("parts", stage(1), stage(2)),
    ],
)
def test_a_resume_tells_each_field_of_an_algorithm_from_another(field, one, other, is_combined):
    def described(value, version):
        algorithm = jppo.Algorithm(**{field: value})
        algorithm = jppo.combine(algorithm, *[jppo.algorithms.spo()] * is_combined)
        found = Watch({"algorithm": algorithm}).descriptions({}, {}, {"jax": version})
        return json.loads(json.dumps(found["algorithm"]))

    assert difference(described(one, "1"), described(one, "1")) is None
    assert difference(described(one, "1"), described(other, "1"))
