import re

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces as gymnax_spaces

import jppo
from jppo.envs.masks import read_masks
from jppo.envs.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from jppo.policy.networks.convolutions import CNN
from jppo.policy.networks.distributions import ActionDistribution
from jppo.policy.networks.initializers import init_params
from jppo.policy.networks.layers import Operations
from jppo.policy.networks.recurrent import Recurrent
from jppo.policy.networks.torsos import as_vector
from jppo.policy.networks.windows import AttentionBlock, stack_frames
from tests.toys import BOX, TWO, Toy, assert_close, assert_same, tiny


def shapes(toy, **fields):
    ppo = jppo.make_ppo(tiny(**fields), env=toy)
    return jax.eval_shape(lambda: ppo.collect(ppo.init(jax.random.key(0))))


def image_toy(shape):
    observations = gymnax_spaces.Tuple([gymnax_spaces.Box(0, 255, shape, jnp.uint8), TWO])
    return Toy(observe=lambda s: (jnp.zeros(shape, jnp.uint8), 1), observations=observations)


@pytest.mark.parametrize(
    ("shape", "fields", "first_kernel", "features"),
    [
        ((10, 10, 4), {}, (3, 3, 4, 16), 1024),
        ((30, 40, 3), {}, (4, 4, 3, 16), 1728),
        ((4, 84, 84), {}, (8, 8, 4, 32), 3136),
        ((10, 5), {"encoder": "cnn"}, (3, 3, 1, 16), 384),
        ((10, 5), {}, None, 50),
        ((10, 10, 4), {"encoder": "mlp"}, None, 400),
    ],
)
def test_the_encoder_suits_the_observation(shape, fields, first_kernel, features):
    state, rollout = shapes(image_toy(shape), **fields)
    actor = state.learner.params["actor"]
    found = actor["encoder"]["cnn_0"]["conv_0"]["kernel"].shape if "encoder" in actor else None
    assert found == first_kernel
    assert actor["mlp"]["dense_0"]["kernel"].shape == (features + 2, 64)
    assert rollout.obs[0].dtype == np.uint8


@pytest.mark.parametrize(("shared", "roles"), [(False, {"actor", "critic"}), (True, {"torso"})])
def test_each_torso_has_its_own_memory_and_carries_are_stored_for_chunks(shared, roles):
    state, rollout = shapes(Toy(), memory="gru", shared_torso=shared, num_steps=32, chunk_length=8)
    assert set(state.learner.params) == roles | {"policy", "value"}
    carries = {role: c["layers"]["layer_0"].shape for role, c in rollout.history.carry.items()}
    assert carries == dict.fromkeys(roles, (4, 4, 64))


def test_observations_become_floats():
    space = (Box(0, 255, (2,), np.uint8), Box(0, 1, (), np.uint8), MultiDiscrete((2, 3), (2,)))
    obs = (jnp.array([[255, 51]], jnp.uint8), jnp.ones(1, jnp.uint8), jnp.array([[1, 2]]))
    assert_close(
        np.hstack(jax.tree.leaves(jax.tree.map(as_vector, space, obs))),
        np.array([[1, 0.2, 1, 0, 1, 0, 0, 1]]),
    )


def test_a_stack_holds_the_last_frames_of_the_episode():
    frames, starts = jnp.arange(1.0, 6).reshape(5, 1, 1), jnp.array([1, 0, 0, 0, 1], bool)[:, None]
    carry, stacked = stack_frames(None, frames, starts, 3)
    assert stacked[:, 0].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 5]]
    assert carry.ravel().tolist() == [0, 5]


def test_attention_reaches_back_over_its_window_and_within_its_episode():
    block, starts = AttentionBlock(window=3, heads=2), (jnp.arange(7) == 5)[:, None]
    x = np.random.default_rng(0).normal(size=(7, 1, 4)).astype(np.float32)

    def outputs(x):
        params = init_params(block, jax.random.key(0), None, x, starts)
        return block.apply({"params": params}, None, x, starts)[1].sum((1, 2))

    reaches = np.asarray(jax.jit(jax.jacobian(outputs))(x)).any(axis=(2, 3))
    expected = [[0], [0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [5], [5, 6]]
    assert [np.flatnonzero(row).tolist() for row in reaches] == expected


def test_the_parts_of_an_action_add_up():
    space = {"a": MultiDiscrete((2, 3), (2,)), "b": MultiBinary((2,)), "c": Discrete(2)}
    outputs = {"a": np.log([1, 3, 1, 1, 2]), "b": np.log([3, 9]), "c": np.zeros(2)}
    policy = ActionDistribution(
        space, jax.tree.map(jnp.asarray, outputs), {"a": None, "b": np.array([1, 0]), "c": None}
    )
    action = jax.tree.map(jnp.asarray, {"a": np.array([1, 2]), "b": np.array([1, 0]), "c": 0})
    assert_close(jax.jit(policy.log_prob)(action), np.log(3 / 4 * 1 / 2 * 3 / 4 * 1 / 2))
    quarters = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    assert_close(jax.jit(policy.entropy)(), 2 * quarters + 1.5 * np.log(2) + np.log(2))


def test_with_nothing_legal_an_action_still_exists():
    policy = ActionDistribution(MultiDiscrete((2, 3), (2,)), jnp.zeros(5), jnp.zeros(5, bool))
    action = policy.from_noise(jnp.array([[0.0, 0, 9], [0, 0, 0]]))
    assert action[0] < 2
    assert_close(policy.log_prob(action), np.log(1 / 6))


def test_a_multi_discrete_mask_may_have_a_row_for_each_choice():
    rows = jnp.array([[[1, 0, 0], [0, 1, 1]]])
    mask = read_masks(MultiDiscrete((2, 3), (2,)), {"action_mask": rows}, (1,))
    assert_same(mask, np.array([[1, 0, 0, 1, 1]], bool))


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (TWO, "has shape (3,), but Discrete(n=2, shape=()) needs 2 flags"),
        (BOX, "masks a Box action"),
        (
            gymnasium.spaces.Dict(a=gymnasium.spaces.Discrete(3)),
            "must be a dict whose keys are among",
        ),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(actions, message):
    toy = Toy(
        observe=lambda s: {"x": jnp.ones(2), "action_mask": jnp.ones(3)},
        observations=gymnax_spaces.Dict({"x": BOX, "action_mask": gymnax_spaces.Box(0, 1, (3,))}),
        actions=actions,
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        jppo.make_train({}, env=toy)


@pytest.mark.slow
def test_bfloat16_changes_the_products_and_not_the_parameters():
    exact, rough = (
        jppo.make_ppo(tiny(env="Breakout-MinAtar", compute_dtype=x))
        for x in ("float32", "bfloat16")
    )
    state, key = exact.init(jax.random.key(0)), jax.random.key(1)
    values = [ppo.act(state, state.collector.obs, key).value for ppo in (exact, rough)]
    assert 1e-5 < np.abs(values[0] - values[1]).max() < 0.02
    state, metrics = rough.train_step(state)
    assert {x.dtype for x in jax.tree.leaves(state.learner.params)} == {np.dtype("float32")}
    assert metrics["skipped_updates"] == 0


@pytest.mark.parametrize("shape", [(2, 9, 3), (10, 10, 4), (19, 23, 1), (41, 38, 2)])
def test_convolutions_as_products_are_xlas_own(shape):
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    params = jax.jit(lambda key: init_params(CNN(), key, x))(jax.random.key(0))

    def outputs_and_gradients(cnn):
        loss = jax.value_and_grad(lambda p: jnp.sin(cnn.apply({"params": p}, x)).mean())
        return jax.jit(loss)(params)

    tuned = CNN(operations=Operations(by_platform=True))
    assert_close(outputs_and_gradients(tuned), outputs_and_gradients(CNN()))


@pytest.mark.slow
def test_the_first_weights_are_orthogonal_at_their_gains_and_independent():
    fields = {"memory": "lstm", "memory_size": 20, "hidden_sizes": (70, 5)}
    init = jppo.make_ppo(tiny(**fields), env=image_toy((5, 5, 1))).init
    params = jax.jit(jax.vmap(init))(jax.random.split(jax.random.key(0), 64)).learner.params
    gains = {"input": 2, "recurrent": 1, "policy": 0.01, "value": 1, "": 2**0.5}
    corners = []
    for path, x in jax.tree.leaves_with_path(params):
        if "kernel" in (name := jax.tree_util.keystr(path)):
            gain = next(gain for part, gain in gains.items() if part in name)
            matrix = np.asarray(x[0]).reshape(-1, x.shape[-1]) / gain
            assert_close(np.linalg.svd(matrix, compute_uv=False), np.ones(min(matrix.shape)))
            corners.append(np.asarray(x).reshape(64, -1)[:, 0])
    assert len(corners) == 12
    assert abs(np.mean(np.sign(corners))) < 4 / np.sqrt(12 * 64)  # a bare QR has a fixed sign here
    assert np.abs(np.corrcoef(corners) - np.eye(12)).max() < 4 / np.sqrt(64)


@pytest.mark.parametrize(
    ("starts", "before", "expected"),
    [
        ([0, 0, 0], 0.0, [0.5, 0.75, 0.875]),
        ([0, 0, 1], 0.0, [0.5, 0.75, 0.5]),
        ([0, 0, 0], 3.0, [2.0, 1.5, 1.25]),
        ([1, 0, 0], np.nan, [0.5, 0.75, 0.875]),
    ],
)
def test_a_mingru_with_a_gate_of_one_half(starts, before, expected):
    params = {"params": {"input": {"kernel": jnp.array([[0.0, 1.0]]), "bias": jnp.zeros(2)}}}
    inputs = jnp.full((1, 1), before), jnp.ones((3, 1, 1)), jnp.array(starts, bool)[:, None]
    mingru = Recurrent("mingru", 1, Operations())
    carry, h = mingru.apply(params, *inputs)
    assert (h.ravel().tolist(), carry.item()) == (expected, expected[-1])
    assert "scan" not in str(jax.make_jaxpr(mingru.apply)(params, *inputs))


def test_a_users_head_is_initialized_on_the_real_features():
    class Centered(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x - self.param("first", lambda key: x.mean(0)))

    config = tiny(memory="transformer", memory_size=8, hidden_sizes=(4,))
    params = jppo.make_ppo(config, env=Toy(), policy_head=Centered()).init(jax.random.key(0))
    assert np.abs(params.learner.params["policy"]["first"]).min() > 0
