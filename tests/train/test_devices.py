import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jppo
from tests.toys import Toy, assert_close, assert_same, random_rollout, tiny

TOY = Toy(limit=3, reward=lambda s, action: action * s.secret)
# One minibatch holds the same samples on any number of devices, and SGD shows a gradient's size.
CONFIG = tiny(
    num_minibatches=1, max_grad_norm=None, learning_rate=0.1, normalize_obs=True, target_kl=0.5
)


def run(config):
    return jax.jit(jppo.make_train(config, env=TOY, optimizer=optax.sgd))(jax.random.key(0))


@pytest.fixture(scope="module")
def on_one():
    return run(CONFIG)


@pytest.mark.slow
@pytest.mark.parametrize("num_devices", [2, 4])
def test_a_whole_run_is_the_same_on_several_devices(on_one, num_devices):
    result = run(CONFIG.replace(num_devices=num_devices))
    assert_close(result, on_one)
    assert len(result.state.collector.obs.sharding.device_set) == num_devices
    assert len(np.unique(result.state.collector.obs, axis=0)) == 4


def test_replicas_stay_identical_through_a_kl_stop_and_a_fault_on_one_device():
    config = tiny(num_devices=4, target_kl=0.004, adaptive_kl=0.001, normalize_obs=True)
    ppo = jppo.make_ppo(config, env=TOY)
    state, skipped = ppo.init(jax.random.key(0)), []
    for seed in range(4):
        rollout = random_rollout(8, 4, seed=seed)
        rollout.log_probs[:, 3] *= np.nan if seed == 1 else 1
        state, metrics = ppo.learn(state, rollout)
        skipped.append(metrics["skipped_updates"])
    assert skipped == [0, 4, 0, 0]
    assert 0 < state.learner.opt_state[0].count < 12
    for leaf in jax.tree.leaves(state.learner):
        first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
        assert_same(others, [first] * 3)


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.lbfgs], ids=["sgd", "line search"])
@pytest.mark.slow
def test_padding_that_falls_unevenly_on_the_devices(optimizer):
    rollout = random_rollout(8, 4, valid=np.arange(8)[:, None] < np.array([8, 5, 1, 0]))
    outcomes = []
    for num_devices in (1, 4):
        config = CONFIG.replace(num_devices=num_devices, hidden_sizes=(4,), num_epochs=1)
        ppo = jppo.make_ppo(config, env=TOY, optimizer=optimizer)
        outcomes.append(ppo.learn(ppo.init(jax.random.key(0)), rollout))
    assert_close(*outcomes)


def test_one_episode_is_refused_only_for_devices_that_the_user_asked_for():
    config, episode = tiny(num_steps=512, total_timesteps=2048), random_rollout(6, 1)
    ppo = jppo.make_ppo(config, env=TOY)
    state, _ = ppo.learn(ppo.init(jax.random.key(0)), episode)
    assert (ppo.config.num_devices, int(state.learner.steps)) == (4, 6)
    with pytest.raises(ValueError, match="num_envs=4; num_devices=1"):
        jppo.make_ppo(ppo.config, env=TOY).learn(state, episode)


def test_chosen_devices_give_way_to_the_callers_own():
    train = jppo.make_train(tiny(num_steps=512, total_timesteps=2048), env=TOY)
    each_seed = jax.shard_map(
        lambda keys: jax.vmap(train)(keys).state.collector.obs,
        mesh=Mesh(jax.devices()[:2], ("seeds",)),
        in_specs=PartitionSpec("seeds"),
        out_specs=PartitionSpec("seeds"),
        check_vma=False,
    )
    assert jax.eval_shape(each_seed, jax.random.split(jax.random.key(0))).shape == (2, 4, 2)


def in_own_shard_map(function, check_vma, given, axis="mine"):
    state = jppo.State(learner=PartitionSpec(), collector=PartitionSpec(axis))
    mesh = Mesh(jax.devices()[:2], ("mine",))
    if axis != "mine":
        mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), axis)
    specs = {
        "in_specs": (state if given == "state" else PartitionSpec(),),
        "out_specs": (state, PartitionSpec()),
    }
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=check_vma, **specs))


@pytest.mark.parametrize(
    ("check_vma", "given", "axis"),
    [(True, "key", ("x", "y")), (True, "state", "mine"), (False, "key", "mine")],
)
@pytest.mark.slow
def test_inside_the_callers_own_shard_map(on_one, check_vma, given, axis):
    ppo = jppo.make_ppo(CONFIG, env=TOY, optimizer=optax.sgd, axis_name=axis)

    def train(start):
        state = ppo.init(start) if given == "key" else start
        return jax.lax.scan(lambda state, _: ppo.train_step(state), state, length=4)

    start = jax.random.key(0) if given == "key" else ppo.init(jax.random.key(0))
    assert_close(
        in_own_shard_map(train, check_vma, given, axis)(start), (on_one.state, on_one.metrics)
    )


@pytest.mark.parametrize("memory", ["stack", "gru", "lstm", "mingru", "transformer"])
def test_memories_pass_the_type_check_of_the_callers_shard_map(memory):
    ppo = jppo.make_ppo(tiny(memory=memory, memory_feedback=True), env=TOY, axis_name="mine")
    step = in_own_shard_map(lambda key: ppo.train_step(ppo.init(key)), True, "key")
    assert step.eval_shape(jax.random.key(0))[0].collector.obs.shape == (4, 2)


def test_misuse_of_an_axis_is_explained(on_one):
    with pytest.raises(ValueError, match="call this inside a shard_map"):
        jppo.make_ppo(CONFIG, env=TOY, axis_name="mine").train_step(on_one.state)
    for axis_name, message in [("mine", "has 2 devices"), (None, "already inside a shard_map")]:
        ppo = jppo.make_ppo(CONFIG.replace(num_devices=4), env=TOY, axis_name=axis_name)
        with pytest.raises(ValueError, match=message):
            in_own_shard_map(ppo.init, False, "key")(jax.random.key(0))


@pytest.mark.parametrize(("num_envs", "expected"), [(4, 1), (2048, 8), (1023, 3), (1021, 1)])
def test_devices_are_chosen_where_they_help_and_divide(num_envs, expected):
    assert jppo.make_ppo({"num_envs": num_envs}, env=TOY).config.num_devices == expected
