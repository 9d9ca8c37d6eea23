"""`optimizer="muon"`."""

import jax
import numpy as np
import optax
import pytest

import jppo
from jppo.policy.optimizer import muon
from tests.toys import Toy, assert_close, assert_same, tiny


def test_matrices_and_convolutions_take_orthogonal_steps_of_adams_size():
    rng = np.random.default_rng(0)
    shapes = {"dense": (8, 32), "conv": (3, 3, 4, 8), "bias": (8,)}
    grads = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    grads["dense"] *= np.geomspace(1, 30, 8, dtype=np.float32)[:, None]
    transform = muon(0.01, jppo.Config().hyperparams)
    steps, _ = transform.update(grads, transform.init(grads), grads)
    for name in ("dense", "conv"):
        matrix = np.reshape(steps[name], (-1, shapes[name][-1]))
        unit = 0.01 * 0.2 * np.sqrt(max(matrix.shape))  # which gives a root mean square of 0.002
        assert np.abs(np.linalg.svd(matrix / unit, compute_uv=False) - 1).max() < 0.35
        assert np.vdot(steps[name], grads[name]) < 0
    adam = optax.adam(0.01, eps=1e-5, nesterov=True)
    assert_close(steps["bias"], adam.update(grads, adam.init(grads))[0]["bias"])


def test_the_field_and_the_argument_exclude_each_other():
    with pytest.raises(ValueError, match="optimizer has no effect here"):
        jppo.make_ppo(tiny(optimizer="muon"), env=Toy(), optimizer=optax.sgd)
    with pytest.raises(ValueError, match="optimizer must be one of adam, muon"):
        tiny(optimizer="sgd")


@pytest.mark.slow
def test_it_learns_on_two_devices_and_resumes(tmp_path):
    env = Toy(limit=1, reward=lambda state, action: action * state.secret)
    config = tiny(optimizer="muon", total_timesteps=4096, num_steps=32, num_devices=2)
    config, options = config.replace(learning_rate=0.02), {"env": env, "progress": False}
    unbroken = jppo.run(config, **options)
    assert unbroken.metrics["episode_return"][-8:].mean() > 0.2  # of 0.25
    assert len(jax.tree.leaves(unbroken.state.learner.opt_state)) > 3
    jppo.run(config, out=tmp_path, callback=lambda row: row["step"] == 1024, **options)
    assert_same(jppo.run(config, out=tmp_path, resume=True, **options).state, unbroken.state)
