import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jppo.core.distributions import Categorical, Gaussian, TanhGaussian, mask_logits


@pytest.mark.parametrize("size", [3, 20])  # few choices are written out, and many are reduced
def test_categorical(size):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.ones(size))
    logits = jnp.asarray(np.log(probs) + 100)
    assert_allclose(Categorical(logits).log_prob(jnp.array(2)), np.log(probs[2]), atol=1e-4)
    assert_allclose(Categorical(logits).entropy(), -(probs * np.log(probs)).sum(), atol=1e-4)
    samples = Categorical(logits[None]).sample(rng.gumbel(size=(40_000, size)))
    assert_allclose(np.bincount(samples, minlength=size) / 40_000, probs, atol=0.01)  # 4 sigma


def test_a_masked_logit_has_no_probability_and_no_gradient():
    def measure(logits):
        masked = Categorical(mask_logits(logits, jnp.array([True, False, True])))
        return masked.entropy() + masked.log_prob(jnp.array(0)), masked.entropy()

    gradient, entropy = jax.jit(jax.grad(measure, has_aux=True))(jnp.zeros(3))
    assert_allclose(entropy, np.log(2), rtol=1e-6)
    assert_allclose(gradient, [0.5, 0, -0.5], atol=1e-6)


def test_gaussian():
    gaussian = Gaussian(jnp.array([1.0, -1]), jnp.log(jnp.array([2.0, 0.5])))
    assert_allclose(gaussian.sample(jnp.array([1.0, 2])), [3, 0], atol=1e-6)
    assert_allclose(gaussian.log_prob(jnp.array([3.0, 0])), -2.5 - np.log(2 * np.pi), rtol=1e-6)
    assert_allclose(gaussian.entropy(), 1 + np.log(2 * np.pi), rtol=1e-6)


def test_tanh_gaussian_stays_finite_where_tanh_rounds_to_one():
    def measure(mean, log_std):
        squashed = TanhGaussian(mean, log_std)
        log_prob = squashed.log_prob(jnp.array([20.0]))
        return log_prob + squashed.entropy(), log_prob

    gradients, log_prob = jax.jit(jax.grad(measure, (0, 1), True))(jnp.array([20.0]), jnp.zeros(1))
    assert_allclose(log_prob, 37.6948, atol=1e-4)
    assert_allclose(gradients, [[-2], [0]], atol=1e-4)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (1.5, 0.3), (-0.5, 2)])
def test_tanh_gaussian_entropy_is_the_integral(mean, std):
    u = np.linspace(mean - 8 * std, mean + 8 * std, 20_001)
    density = np.exp(-0.5 * ((u - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi))
    expected = -np.trapezoid(density * np.log(density * np.cosh(u) ** 2), u)
    entropy = TanhGaussian(jnp.array([mean], float), jnp.log(jnp.array([std], float))).entropy()
    assert_allclose(entropy, expected, atol=5e-3)


def test_the_exact_kl():
    halves, quarters = Categorical(jnp.zeros(2)), Categorical(jnp.log(jnp.array([0.25, 0.75])))
    assert_allclose(halves.kl(quarters), 0.143841, atol=1e-6)
    standard, wide = (
        Gaussian(jnp.zeros(1), jnp.zeros(1)),
        Gaussian(jnp.ones(1), jnp.log(jnp.full(1, 2.0))),
    )
    assert_allclose(standard.kl(wide), 0.443147, atol=1e-6)
    masked = [
        Categorical(mask_logits(jnp.array([0, x, 9.0]), jnp.arange(3) < 2)) for x in (0, np.log(3))
    ]
    assert_allclose(masked[0].kl(masked[1]), 0.143841, atol=1e-6)
