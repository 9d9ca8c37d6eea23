"""One contract for every adapter, against the real package's own stepping.

A reference plays one environment with the suite's own calls. The time limit is 4 steps.
"""

import contextlib
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest

import jppo
from jppo.envs.arrange import as_containers
from jppo.envs.make import adapt_env
from jppo.envs.spaces import Box
from jppo.hosted.make import open_envs
from jppo.math.trees import take
from jppo.policy.parts import Parts
from jppo.ppo.draws import draw_rollout
from jppo.runs.jobs.hosted import HostJob
from tests.hosted.test_hosted import collect
from tests.toys import assert_close, tiny

LIMIT, ENVS, STEPS = 4, 4, 10


def physics(env):
    def reset(key):
        state = env.reset(key)
        return state.obs, state

    def step(key, state, action):
        state = env.step(state, action)
        return state.obs, state, state.reward, state.done

    return env, reset, step


def brax():
    from brax import envs

    return physics(envs.get_environment("inverted_pendulum", backend="spring"))


def playground():
    from mujoco_playground import registry

    return physics(registry.load("CartpoleBalance", config_overrides={"impl": "jax"}))


def jumanji():
    import jumanji

    env = jumanji.make("Snake-v1")

    def reset(key):
        state, timestep = env.reset(key)
        return timestep.observation, state

    def step(key, state, action):
        state, timestep = env.step(state, action)
        return timestep.observation, state, timestep.reward, timestep.last()

    return env, reset, step


def pgx():
    import pgx

    env = pgx.make("2048")

    def seen(state):
        return {"observation": state.observation, "action_mask": state.legal_action_mask}, state

    def step(key, state, action):
        state = env.step(state, action, key)
        return *seen(state), state.rewards[0], state.terminated

    return env, lambda key: seen(env.init(key)), step


def navix():
    import navix

    env = navix.make("Navix-Empty-Random-5x5-v0")

    def reset(key):
        timestep = env.reset(key)
        return timestep.observation, timestep

    def step(key, timestep, action):
        timestep = env.step(timestep, action)
        return timestep.observation, timestep, timestep.reward, timestep.is_done()

    return env, reset, step


def craftax():
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    return env, env.reset, lambda key, state, action: env.step(key, state, action)[:4]


def gymnax():
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    return (
        env,
        lambda key: env.reset_env(key, params),
        lambda *args: env.step_env(*args, params)[:4],
    )


@dataclass
class Case:
    """`reference` has the suite's usual, long time limit, so its only ends are terminations."""

    reference: object
    kwargs: dict = field(default_factory=dict)


CASES = {
    "CartPole-v1": Case(gymnax, {"max_steps_in_episode": LIMIT}),
    "brax/inverted_pendulum": Case(brax, {"episode_length": LIMIT, "backend": "spring"}),
    "playground/CartpoleBalance": Case(playground, {"episode_length": LIMIT}),
    "jumanji/Snake-v1": Case(jumanji, {"time_limit": LIMIT}),
    "pgx/2048": Case(pgx, {"max_episode_steps": LIMIT}),
    "navix/Navix-Empty-Random-5x5-v0": Case(navix, {"max_steps": LIMIT}),
    "craftax/Craftax-Classic-Symbolic-v1": Case(craftax, {"max_timesteps": LIMIT}),
}


def config_of(name, kwargs):
    return tiny(
        env=name,
        env_kwargs=kwargs,
        num_envs=ENVS,
        num_steps=STEPS,
        encoder="mlp",
        hidden_sizes=(8,),
    )


def check_episodes(ppo, state, rollout, finals, terminated):
    """What all adapters share. `finals` and `terminated` are the reference's, as `[T, B]`."""
    lengths = np.asarray(rollout.totals.episode_length)
    np.testing.assert_array_equal(rollout.terminated, terminated)
    cut = np.asarray(rollout.truncated & ~rollout.terminated)
    np.testing.assert_array_equal(cut, (lengths == LIMIT) & ~terminated)
    assert cut.any()
    assert_close(
        rollout.next_values[cut], ppo.act(state, take(finals, cut), jax.random.key(0)).value, 1e-4
    )

    flat = np.hstack(
        [x[lengths == 1].reshape(np.sum(lengths == 1), -1) for x in jax.tree.leaves(rollout.obs)]
    )
    assert len(np.unique(flat, axis=0)) > ENVS  # neither one state for all, nor one for each env


@pytest.mark.parametrize("name", CASES)
def test_a_jax_suite(name):
    raw, reset, step = CASES[name].reference()
    reset, step = jax.jit(reset), jax.jit(step)
    ppo = jppo.make_ppo(config_of(name, CASES[name].kwargs))
    env, start = ppo._trainer.model.env, ppo.init(jax.random.key(0))
    state, rollout = jax.device_get(ppo.collect(start))
    _, step_keys, reset_keys, *_ = draw_rollout(ppo._trainer.model, start.collector.key, STEPS)
    step_keys, reset_keys = map(jax.random.key_data, (step_keys, reset_keys))
    first_keys = jax.random.key_data(jax.random.split(jax.random.key(0), 2 + 2 * ENVS)[2::2])

    columns = []
    for b in range(ENVS):
        (obs, inner), ends, column = reset(first_keys[b]), 0, []
        for t in range(STEPS):
            assert_close(take(rollout.obs, (t, b)), as_containers(obs), 1e-4)
            action = rollout.actions[t, b]
            action = np.clip(action, -1, 1) if isinstance(env.action_space, Box) else action
            obs, inner, reward, terminated = step(step_keys[t, b], inner, action)
            assert_close(rollout.rewards[t, b], reward, 1e-4)
            column.append((as_containers(obs), bool(terminated)))
            if rollout.terminated[t, b] or rollout.truncated[t, b]:
                obs, inner = reset(reset_keys[ends if env.steps_per_reset else t, b])
                ends += 1
        columns.append(jax.tree.map(lambda *x: np.stack(x), *column))
    check_episodes(ppo, state, rollout, *jax.tree.map(lambda *x: np.stack(x, axis=1), *columns))

    as_object = adapt_env(None, {}, raw)
    assert jax.tree.map(lambda s: s.shape, as_object.observation_space) == jax.tree.map(
        lambda s: s.shape, env.observation_space
    )


def gymnasium_reference(seed):
    import gymnasium

    envs = [gymnasium.make("CartPole-v1") for _ in range(ENVS)]

    def step(b, action):
        return envs[b].step(action)[:3]

    return (
        [env.reset(seed=seed + b)[0] for b, env in enumerate(envs)],
        step,
        lambda b: envs[b].reset()[0],
    )


def envpool_reference(seed):
    import envpool

    pool = envpool.make("CartPole-v1", env_type="gymnasium", num_envs=ENVS, seed=seed)

    def step(b, action):
        return [x[0] for x in pool.step(np.array([action]), np.array([b]))[:3]]

    return pool.reset()[0], step, lambda b: pool.reset(np.array([b]))[0][0]


@pytest.mark.parametrize(
    ("suite", "reference"), [("gymnasium", gymnasium_reference), ("envpool", envpool_reference)]
)
def test_a_host_suite(suite, reference):
    with contextlib.closing(
        HostJob(config_of(f"{suite}/CartPole-v1", {"max_episode_steps": LIMIT}), 0, Parts())
    ) as job:
        state = job.start()
        state = state.replace(collector=state.collector.replace(obs=job._source._envs.reset(7)))
        state, rollout = jax.device_get(collect(job, state))
    valid = np.ones((STEPS, ENVS), bool) if rollout.valid is None else rollout.valid
    firsts, step, reset = reference(7)
    finals, terminated = np.zeros_like(rollout.obs), np.zeros_like(valid)
    for b, obs in enumerate(firsts):
        for t in np.flatnonzero(valid[:, b]):
            assert_close(rollout.obs[t, b], obs)
            finals[t, b], reward, terminated[t, b] = step(b, rollout.actions[t, b])
            assert rollout.rewards[t, b] == reward
            obs = reset(b) if rollout.truncated[t, b] or terminated[t, b] else finals[t, b]
    lengths = np.where(valid, rollout.totals.episode_length, 0)
    rollout = rollout.replace(totals=rollout.totals.replace(episode_length=lengths))
    check_episodes(jppo.PPO(job.trainer), state, rollout, finals, terminated)


def test_pixels_with_channels_first_and_box2d():
    with contextlib.closing(
        open_envs("gymnasium/LunarLander-v3", {"continuous": True}, None, 2)
    ) as envs:
        envs.reset(0)
        assert envs.step(np.zeros((2, 2), np.float32), allows_inf=False).obs.shape == (2, 8)
    result = jppo.run(tiny(env="envpool/Pong-v5", total_timesteps=32), progress=False)
    assert result.state.learner.params["actor"]["encoder"]["cnn_0"]["conv_0"]["kernel"].shape == (
        8,
        8,
        4,
        32,
    )
    assert result.metrics["grad_norm"][0] > 0
