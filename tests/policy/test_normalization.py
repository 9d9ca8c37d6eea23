"""The anchored normalizer, which is the default."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jppo
from jppo.math.statistics import Moments, moments
from jppo.policy.normalization import with_batch, without_glitches
from tests.toys import BOX, Toy, assert_close, tiny

KEY = jax.random.key(0)
BYTES, UNIT = (spaces.Box(0, *x) for x in [(255, (6, 6, 2), np.uint8), (1, (6, 6, 2))])
DEPTH = spaces.Box(0, 50, (6, 6, 2))


def showing(space):
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), getattr(space, "spaces", space))
    return Toy(observations=space, observe=lambda state: zeros)


def test_the_mean_stays_after_the_start_and_the_scale_is_the_distance_from_it():
    batches = np.random.default_rng(0).normal(size=(4, 2048, 3)) + np.arange(4)[:, None, None]
    seen = Moments.empty((3,))
    for batch in batches:
        seen = with_batch(seen, moments(batch, sample_axes=1), is_anchored=True)
    anchor = batches[:2].mean(axis=(0, 1))
    assert_close((seen.mean, seen.var), (anchor, ((batches - anchor) ** 2).mean(axis=(0, 1))))


def test_the_scale_soon_follows_a_number_that_narrows_but_not_one_that_stands_still():
    rng, seen = np.random.default_rng(0), Moments.empty((2,))
    for spread in 10 * [(20, 20)] + 10 * [(1, 0)]:
        batch = moments(spread * rng.normal(size=(2048, 2)), sample_axes=1)
        seen = with_batch(seen, batch, is_anchored=True)
    assert_close(seen.var, np.array([1, 200]) + seen.mean**2 * np.array([1, 0.5]), 0.05)


def test_an_images_channel_has_the_moments_of_all_its_pixels():
    images = np.random.default_rng(0).exponential(size=(9, 5, 5, 2)) * np.arange(5)[:, None]
    seen = with_batch(Moments.empty((1, 1, 2)), moments(images, sample_axes=1), is_anchored=True)
    assert_close((seen.mean[0, 0], seen.var[0, 0]), (images.mean((0, 1, 2)), images.var((0, 1, 2))))


@pytest.mark.slow
def test_the_network_sees_the_same_in_any_units():
    """Of a plain number, a tiny one, a constant, one that drifts, and a rare flag."""

    def observe(scale, state):
        x = [state.secret, 1e-4 * state.secret**2, 3, state.time, state.time % 31 == 30]
        return scale * jnp.array(x)

    def seen(scale):
        env = Toy(observations=spaces.Box(-9, 9, (5,)), observe=lambda s: observe(scale, s))
        spy = jppo.Algorithm(extra_loss=lambda _, x, now: (0 * now.entropy, of_each(x.obs)))
        config = tiny(num_steps=32, total_timesteps=512, hidden_sizes=())
        with jax.enable_x64():
            metrics = jppo.make_train(config, env=env, algorithm=spy)(KEY).metrics
        return np.array([metrics[f"size/{i}"][2:] for i in range(5)])

    def of_each(obs):
        return {f"size/{i}": abs(obs[:, i]) for i in range(5)}

    plain = seen(1)
    assert (plain[2] == 0).all()
    assert (np.delete(plain, 2, axis=0) > 0.1).all()
    assert_close(seen(1e-3), plain, 1e-3)
    assert_close(seen(1e6), plain, 1e-3)


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_a_glitch_is_left_out_and_a_first_flag_is_kept_in_any_units(scale):
    clean = scale * np.random.default_rng(0).normal(size=(512, 2)).astype(np.float32) * [1, 0]
    x = np.float32(clean)
    x[7, 0], x[9, 1] = 500 * scale, scale
    running = moments(clean, sample_axes=1)
    kept = without_glitches(x, running, lambda x: x.mean(axis=0), True, is_anchored=True)
    assert np.argwhere(kept != x).tolist() == [[7, 0]]


@pytest.mark.parametrize(
    ("space", "parts", "resolved", "shapes"),
    [
        (BOX, {}, "anchored", [(2,)]),
        (BOX, {"encoder": nn.Dense(2)}, False, []),
        (spaces.Discrete(3), {}, False, []),
        (BYTES, {}, False, []),
        (UNIT, {}, False, []),
        (DEPTH, {}, "anchored", [(1, 1, 2)]),
        (spaces.Dict({"image": BYTES, "joints": BOX}), {}, "anchored", [(2,)]),
    ],
)
def test_the_default_follows_from_the_spaces_and_the_parts(space, parts, resolved, shapes):
    ppo = jppo.make_ppo(config := tiny(), env=showing(space), **parts)
    assert (ppo.config.normalize_obs, ppo.config.replace().normalize_obs) == (resolved, None)
    known = jax.eval_shape(ppo.init, KEY, config.hyperparams).learner.statistics.obs
    each = jax.tree.leaves(known, is_leaf=lambda x: isinstance(x, Moments))
    assert [x.mean.shape for x in each] == shapes


def test_a_configs_hyperparams_serve_where_its_clip_turns_out_to_be_unused():
    for config in (tiny(), tiny(normalize_obs=False)):
        state = jax.eval_shape(
            lambda c=config: jppo.make_ppo(c, env=showing(BYTES)).init(KEY, tiny().hyperparams)
        )
        assert state.learner.hyperparams.obs_clip is None
    traced = jax.eval_shape(jppo.make_ppo(tiny(), env=showing(BYTES)).init, KEY, tiny().hyperparams)
    assert traced.learner.hyperparams.obs_clip is None


def test_a_clip_that_the_spaces_leave_unused_is_refused():
    with pytest.raises(ValueError, match="obs_clip has no effect"):
        jppo.make_ppo(tiny(obs_clip=5), env=showing(BYTES))
    with pytest.raises(ValueError, match="a Box in it, besides an image"):
        jppo.make_ppo(tiny(normalize_obs="anchored"), env=showing(BYTES))
    with pytest.raises(ValueError, match="must be true or false, or anchored"):
        tiny(normalize_obs="running")
