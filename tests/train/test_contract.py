"""One contract for every combination of memory, torso, action, mask and devices."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jppo
from tests.toys import BOX, Toy, assert_close, assert_same, differ, shaken, tiny

MEMORIES = ["none", "stack", "gru", "lstm", "transformer", "mingru"]
MULTI = gymnasium.spaces.MultiDiscrete([2, 3])
# A space, the number of its logits, and whether an action is legal under a mask over them.
ACTIONS = {
    "discrete": (spaces.Discrete(3), 3, lambda a, m: m[a]),
    "multi": (MULTI, 5, lambda a, m: m[a[0]] & m[2 + a[1]]),
    "binary": (gymnasium.spaces.MultiBinary(3), 3, lambda a, m: (m | (a == 0)).all()),
    "dict": (spaces.Dict({"move": BOX, "pick": MULTI}), 5, lambda a, m: m[a["pick"][0]]),
    "box": (BOX, 0, None),
}
CASES = [
    (
        memory,
        action,
        (i + j) % 2 == 0,
        (i + j // 2) % 2 == 0 and action != "box",
        1 + (i // 2 + j) % 2,
    )
    for (i, memory), (j, action) in itertools.product(enumerate(MEMORIES), enumerate(ACTIONS))
]
# `make test` runs six of them, with each memory and each action among them.
QUICK = [*CASES[::6], CASES[-1]]
MARKED = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.exhaustive) for case in CASES
]


def test_the_cases_hold_every_pair_of_choices():
    choices = [MEMORIES, list(ACTIONS), [False, True], [False, True], [1, 2]]
    for a, b in itertools.combinations(range(5), 2):
        missing = set(itertools.product(choices[a], choices[b])) - {(c[a], c[b]) for c in CASES}
        assert missing == ({("box", True)} if (a, b) == (1, 3) else set())  # a Box has no mask


def make_toy(action, masked):
    """Episodes of 2 or 5 steps that don't depend on the actions. An illegal one pays -1."""
    space, logits, is_legal = ACTIONS[action]

    def mask(s):
        return jnp.arange(logits) != s.time % max(logits, 1)

    def observe(s):
        obs = {"x": jnp.array([s.time / 4, s.secret]), "phase": s.time % 3}
        flags = {"pick": mask(s)} if action == "dict" else mask(s)
        return obs | {"action_mask": flags} if masked else obs

    def reward(s, a):
        return jnp.where(is_legal(a, mask(s.replace(time=s.time - 1))) if masked else True, 0.5, -1)

    flags = spaces.Box(0, 1, (logits,), bool)
    parts = {"x": BOX, "phase": spaces.Discrete(3)}
    if masked:
        parts["action_mask"] = spaces.Dict({"pick": flags}) if action == "dict" else flags
    return Toy(
        observe=observe,
        observations=spaces.Dict(parts),
        actions=space,
        reward=reward,
        terminated=lambda s: (s.secret > 0) & (s.time == 2),
        limit=5,
    )


def mismatches(params, minibatch, predictions):
    ratio = jnp.exp(predictions.log_probs - minibatch.log_probs)
    same = (abs(ratio - 1) < 1e-5) & (abs(predictions.values - minibatch.values) < 1e-5)
    return 1.0 - same


@pytest.mark.parametrize(("memory", "action", "shared_torso", "masked", "num_devices"), MARKED)
def test_contract(memory, action, shared_torso, masked, num_devices):
    options = {}
    if memory != "none":
        options = {"chunk_length": 4, "memory_feedback": not masked, "memory_layers": 1 + masked}
        options |= {"memory_window": 4} if memory in ("stack", "transformer") else {}
        options |= {"memory_size": 8} if memory != "stack" or masked else {}
    config = tiny(
        memory=memory,
        shared_torso=shared_torso,
        num_devices=num_devices,
        hidden_sizes=(8,),
        num_epochs=1,
        learning_rate=0,  # so that every minibatch is a first one
        normalize_obs=True,
        squash_actions=action == "dict",
        **options,
    )
    ppo = jppo.make_ppo(config, env=make_toy(action, masked), extra_loss=mismatches)

    # Stepping equals replaying, also from carries and statistics of earlier rollouts.
    start = state = shaken(ppo.init(jax.random.key(0)))
    ends = []
    for _ in range(3):
        state, rollout = ppo.collect(shaken(state, 0))
        state, metrics = ppo.learn(state, rollout)
        assert (metrics["extra_loss"], metrics["skipped_updates"]) == (0, 0)
        assert metrics["grad_norm"] > 0
        assert np.all(np.asarray(rollout.rewards) > 0)
        ends.append((np.any(rollout.terminated), np.any(rollout.truncated)))
    assert np.any(ends, axis=0).all()

    # A change to one env's first observation stays in that env, and in that episode.
    obs = start.collector.obs
    moved = jax.device_put(
        np.asarray(obs["x"]) + np.eye(4, 2, dtype="f4")[:, :1], obs["x"].sharding
    )
    nudged = start.replace(collector=start.collector.replace(obs=obs | {"x": moved}))
    before, after = (jax.device_get(ppo.collect(s)[1]) for s in (start, nudged))
    reach = (
        1 if memory == "none" else np.argmax(before.terminated[:, 0] | before.truncated[:, 0]) + 1
    )
    outside = np.ones((8, 4), bool)
    outside[:reach, 0] = False
    for name in ("values", "next_values", "log_probs"):
        assert_same(getattr(after, name)[outside], getattr(before, name)[outside])
    assert differ(after.values[min(reach, 2) - 1, 0], before.values[min(reach, 2) - 1, 0])


@pytest.mark.parametrize("memory", MEMORIES[1:])
@pytest.mark.slow
def test_a_time_limit_is_valued_as_if_the_episode_went_on(memory):
    """The critic's own carry, from before the reset, and with the last action and reward."""
    ppo = jppo.make_ppo(tiny(memory=memory, memory_feedback=True), env=Toy())
    rollouts = []
    for limit in (3, 1000):
        params = Toy(limit=limit).default_params
        rollouts.append(
            ppo.collect(shaken(ppo.init(jax.random.key(0), env_params=params), 0.05))[1]
        )
    cut, whole = jax.device_get(rollouts)
    assert cut.truncated[2].all()
    assert_close(cut.next_values[:3], whole.values[1:4])
    assert differ(cut.values[3], whole.values[3])
