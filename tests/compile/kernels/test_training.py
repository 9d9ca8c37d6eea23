"""With the kernel on, training computes and stores what it does without."""

import re

import jax
import jax.numpy as jnp
import pytest
from gymnax.environments import spaces

import jppo
from jppo.compile.kernels import library
from jppo.policy.parts import Parts
from jppo.runs import overview
from jppo.runs.jobs.compiled import agent_job
from tests.toys import BOX, Toy, assert_close, assert_same, shaken, tiny

pytestmark = pytest.mark.usefixtures("instruction_sets")
KEY = jax.random.key(0)
IMAGES = Toy(
    observe=lambda s: jnp.sin(s.secret * jnp.arange(800.0)).reshape(20, 20, 2),
    observations=spaces.Box(-1, 1, (20, 20, 2)),
    limit=5,
)
PARTS = spaces.Dict({"move": BOX, "pick": spaces.Discrete(3)})


def made(kernel, make, *args, **kwargs):
    library.switch(kernel)
    return make(*args, **kwargs)


def calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count(f"custom_call @{library.TARGET}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        ({"num_devices": 2}, {"env": Toy(limit=5)}),
        ({"activation": "relu"}, {"env": IMAGES}),
        ({"memory": "lstm", "memory_layers": 2}, {"env": Toy(limit=5)}),
        ({"memory": "gru", "activation": "elu"}, {"env": Toy(actions=spaces.Discrete(40))}),
        (
            {"shared_torso": True, "activation": "swish", "hidden_sizes": (7, 33, 5)},
            {"env": Toy(actions=PARTS), "algorithm": jppo.algorithms.rnd(sizes=(4,))},
        ),
    ],
    ids=[
        "two devices",
        "convolutions",
        "two layers of memory",
        "a memory and a wide head",
        "several heads",
    ],
)
def test_an_update_is_the_same_on_both_paths(fields, parts):
    fast, plain = (made(on, jppo.make_ppo, tiny(**fields), **parts) for on in (True, False))
    assert_same(state := fast.init(KEY), plain.init(KEY))
    state = shaken(state, 0.05)
    assert calls(fast.train_step, state) > calls(plain.train_step, state) == 0
    assert_close(fast.train_step(state), plain.train_step(state), 1e-4)


def test_a_sweep_keeps_the_kernel_in_its_gradient():
    sweep = made(True, jppo.make_sweep, tiny(num_devices=1), env=Toy())
    text = jax.jit(sweep).lower(jax.random.split(KEY, 3)).as_text()
    calls = re.findall(rf"@{library.TARGET}\((?:%\S+,? ?){{5}}\)", text)
    assert len(calls) == 3  # the actor's, the critic's, and Adam


def test_seeds_that_xla_splits_over_devices_stay_split():
    train = made(True, jppo.make_train, tiny(num_devices=1), env=Toy())
    mesh, keys = jax.sharding.Mesh(jax.devices()[:2], ("seeds",)), jax.random.split(KEY, 6)
    split = jax.device_put(keys, jax.NamedSharding(mesh, jax.P("seeds")))
    assert calls(jax.vmap(train), keys) > calls(jax.vmap(train), split) == 0


@pytest.mark.parametrize(("width", "is_left"), [(1024, False), (1025, True)])
def test_a_run_says_if_a_layer_is_too_large(width, is_left):
    job = made(True, agent_job, tiny(hidden_sizes=(width, 1024)), 0, Parts(env=Toy()))
    assert ("by plain XLA" in overview._path_of(job)) == is_left
    assert ("Stack" not in str(job.program._traced.jaxpr)) == is_left


def test_what_the_kernel_does_not_serve_is_left_to_xla():
    def count(**fields):
        ppo = made(True, jppo.make_ppo, tiny(**fields), env=Toy())
        return calls(ppo.train_step, jax.eval_shape(ppo.init, jax.random.key(0)))

    assert count() > 0
    assert count(compute_dtype="bfloat16") == 0
    assert count(hidden_sizes=(2048, 2048)) == 1  # Adam
    with jax.enable_x64(True):
        assert count() == 0


def test_a_policy_and_an_exported_update_hold_only_plain_jax():
    ppo = made(True, jppo.make_ppo, tiny(), env=IMAGES)
    state = ppo.init(KEY)
    jaxpr = str(jax.make_jaxpr(ppo.policy(state).act)(state.collector.obs))
    assert "jppo" not in jaxpr
    assert "platform_index" not in jaxpr
    exported = jax.export.export(jax.jit(ppo.train_step))(state)
    assert library.TARGET not in exported.mlir_module()
    assert_close(exported.call(state), ppo.train_step(state), 1e-4)


@pytest.mark.slow
def test_a_run_resumes_on_the_other_path(tmp_path, capsys):
    config = tiny(env="CartPole-v1")
    whole = made(True, jppo.run, config, progress=False)
    made(True, jppo.run, config, out=tmp_path, callback=lambda row: row["step"] == 64)
    assert f"by jppo's C++ kernel ({library.load()[0]})" in capsys.readouterr().out
    resumed = made(False, jppo.run, config, out=tmp_path, resume=True)
    assert "by plain XLA, since the C++ kernel is turned off" in capsys.readouterr().out
    assert_close(resumed.state, whole.state, 1e-4)


def test_a_variable_names_the_instruction_set(monkeypatch):
    monkeypatch.setenv("JPPO_KERNEL", "Portable")
    ppo = made(True, jppo.make_ppo, tiny(memory="gru"), env=Toy())
    text = jax.jit(ppo.train_step).lower(jax.eval_shape(ppo.init, KEY)).as_text()
    assert set(re.findall(r'instruction_set = "(\w+)"', text)) == {"portable"}
    monkeypatch.setenv("JPPO_KERNEL", "sse")
    with pytest.raises(jppo.InputError, match=r"JPPO_KERNEL is 'sse', but .* portable\. Name one"):
        library.switch(True)
    monkeypatch.delenv("JPPO_KERNEL")


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "was not built"), (b"text", "does not load")]
)
def test_without_a_sound_library_it_stays_off(content, reason, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    if content:
        (tmp_path / library.library_name()).write_bytes(content)
    library.switch(True)
    assert library.chosen() is None
    assert library.why_off().startswith(reason)
