"""The rules of JaxMARL and PettingZoo: who is in, who is paid, who opposes whom, what is legal."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import jppo
from jppo.envs.suites import jaxmarl
from jppo.hosted.make import env_of, open_envs
from tests.extras.test_agents import host_rollout
from tests.toys import assert_close, assert_same, tiny

KEY = jax.random.key(0)
LEGAL = np.array([0, 1, 1], np.int8)
TAG = {"adversaries": (0, 1, 2), "agents": (3,)}


@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("jaxmarl/MPE_simple_tag_v3", TAG),
        ("jaxmarl/MPE_simple_world_comm_v3", {"adversaries": (0, 1, 2, 3), "agents": (4, 5)}),
        ("jaxmarl/MPE_simple_speaker_listener_v4", {}),
        ("jaxmarl/SMAX", {"allies": (0, 1, 2, 3, 4), "enemies": (5, 6, 7, 8, 9)}),
        ("pettingzoo/mpe/simple_tag_v4", TAG),
        ("pettingzoo/mpe/simple_crypto_v3", {"adversaries": (0,), "agents": (1, 2)}),
        ("pettingzoo/mpe/simple_speaker_listener_v4", {}),
        ("pettingzoo/classic/rps_v2", {"player_0": (0,), "player_1": (1,)}),
    ],
)
def test_rivals_are_on_sides_and_partners_are_not(name, sides):
    assert env_of(name, {}).team.sides == sides


def test_flags_and_numbers_may_be_given_as_text():
    spread = env_of("pettingzoo/mpe/simple_spread_v4", {"N": "2", "continuous_actions": "no"})
    assert (len(spread.team), spread.action_space.n) == (2, 5)
    assert len(env_of("jaxmarl/MPE_simple_spread_v3", {"num_agents": "2"}).team) == 2
    with pytest.raises(ValueError, match="must be true or false"):
        env_of("jaxmarl/HeuristicEnemySMAX", {"walls_cause_death": "never"})


def test_the_scripted_prey_of_facmac_is_neither_trained_nor_scored():
    config = tiny(env="jaxmarl/MPE_simple_facmac_v1", env_kwargs={"max_steps": 3}, agent_id=True)
    ppo = jppo.make_ppo(config.replace(num_devices=1))
    rollout = ppo.collect(ppo.init(KEY))[1]
    assert_same(rollout.valid, np.tile([True, True, True, False], (8, 4)))
    assert rollout.truncated[3::4, ::4].all()
    assert not env_of(config.env, {}).team.sides


def test_the_last_step_of_the_riddle_and_of_overcooked_is_a_rule():
    env = env_of("jaxmarl/switch_riddle", {})
    state, step = env.reset(KEY, None)[1], jax.jit(env.step)
    for day in range(1, 7):
        found = step(KEY, state, jnp.zeros(3, int), None)
        assert (found.terminated.all(), found.truncated.any()) == (day == 6, False)
        state = found.state
    assert jppo.make_ppo(tiny(env="jaxmarl/overcooked", agent_id=False)).config.finite_horizon


def own_jaxmarl(**members):
    """`a` is done after steps 1 and 4, and `b` after step 4. Step t pays t, and 5 is the last."""
    package = jaxmarl._package().environments

    class Own(package.MultiAgentEnv):
        def __init__(self):
            self.agents = ["a", "b"]
            self.action_spaces = dict.fromkeys("ab", package.spaces.MultiDiscrete([2, 3]))

        def reset(self, key):
            return {"a": jnp.zeros(1), "b": jnp.ones(1)}, jnp.int32(0)

        def step_env(self, key, time, actions):
            time += 1
            dones = {"a": (time == 1) | (time >= 4), "b": time >= 4, "__all__": time == 5}
            info = {"own": jnp.array([7, 8])}
            return self.reset(key)[0], time, dict.fromkeys("ab", time), dones, info

    return type("Own", (Own,), members)()


def test_a_jaxmarl_agent_comes_back_and_is_paid_until_all_are_done():
    def legal(self, state):
        return dict.fromkeys("ab", jnp.array([0, 1, 0, 0, 1]))

    config = tiny(gamma=0.5, num_steps=10, num_envs=1, info_keys=["own"], num_devices=1)
    ppo = jppo.make_ppo(config, env=own_jaxmarl(get_avail_actions=legal))
    state, rollout = ppo.collect(ppo.init(KEY))
    assert rollout.valid[:5].T.tolist() == [[1, 0, 1, 1, 0], [1, 1, 1, 1, 0]]
    assert rollout.rewards[:5].T.tolist() == [[2, 0, 3, 6.5, 0], [1, 2, 3, 6.5, 0]]
    assert rollout.info["own"][0].tolist() == [7, 8]
    assert (rollout.actions[rollout.valid] == np.array([1, 2])).all()
    state, metrics = ppo.learn(state, rollout)
    found = jppo.evaluate(ppo.policy(state), 1)
    assert (metrics["episode_return"], metrics["episode_length"]) == (15, 5)
    assert (found.mean_return, found.mean_length, int(state.learner.steps)) == (15, 5, 10)


def test_a_mask_of_the_wrong_size_is_refused_unless_it_is_a_stub():
    stub = own_jaxmarl(get_avail_actions=lambda self, time: dict.fromkeys("ab", jnp.ones(2)))
    assert env_of(stub, {}).observation_space.shape == (1,)
    real = own_jaxmarl(get_avail_actions=lambda self, time: dict.fromkeys("ab", jnp.ones(2) > time))
    with pytest.raises(ValueError, match="needs 5 flags"):
        jppo.make_ppo(tiny(), env=real)


class Pair(pettingzoo.ParallelEnv):
    """Both see the time, and step t pays them t. `a` ends after step `a_ends`, and `b` after 6."""

    a_ends, possible_agents = 6, ("a", "b")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return dict.fromkeys("ab", np.zeros(1)), {"a": {}, "b": {}}

    def step(self, actions):
        assert list(actions) == (["a", "b"] if self.time < self.a_ends else ["b"])
        self.time += 1
        obs, rewards = (dict.fromkeys("ab", x) for x in (np.full(1, self.time), self.time))
        ended = {"a": self.time >= self.a_ends, "b": self.time == 6}
        return obs, rewards, ended, dict.fromkeys("ab", False), {a: self.info() for a in "ab"}

    def info(self):
        return {}


def pair(**members):
    return type("Pair", (Pair,), members)


def test_an_ended_agent_that_stays_listed_acts_no_more_and_keeps_its_pay():
    def prepare(agent, rollout, key):
        return rollout, None, {"last_pay": (rollout.rewards * rollout.terminated)[:, 0].sum()}

    config = tiny(num_envs=2, num_steps=4, total_timesteps=24, gamma=0.5)
    options = {"algorithm": jppo.Algorithm(prepare=prepare), "eval_every": 24, "eval_episodes": 2}
    result = jppo.run(config, env=pair(a_ends=2), progress=False, **options)
    pay = sum(t * 0.5 ** (t - 2) for t in range(2, 7))
    assert_close(result.metrics["last_pay"], np.array([0, pay, pay]))
    assert result.metrics["episode_return/a"][-1] == result.metrics["eval_return"][-1] == 21
    assert result.config.agent_id is True


def test_what_an_agent_sees_does_not_depend_on_the_other_environments():
    """`a` is truncated in the step in which the other environment's episode ends, or doesn't."""

    def cut_off(self, actions):
        obs, rewards, ended, unset, info = Pair.step(self, actions)
        return obs, rewards, unset, ended | {"b": self.time == self.b_ends}, info

    def seen_beside(b_ends):
        ends = iter([6, b_ends])
        envs = open_envs(None, {}, lambda: pair(a_ends=1, b_ends=next(ends), step=cut_off)(), 2)
        envs.reset(0)
        return envs.step(np.zeros(4, int), False).obs[:2].tolist()

    assert seen_beside(1) == seen_beside(6) == [[1], [1]]


@pytest.mark.parametrize(
    "members",
    [
        {"action_masks": lambda self: dict.fromkeys("ab", LEGAL)},
        {"action_masks": lambda self, agent: LEGAL},
        {"info": lambda self: {"action_mask": LEGAL}},
    ],
    ids=["method", "method of an agent", "info of steps"],
)
def test_a_mask_is_obeyed_wherever_it_is(members):
    rollout = host_rollout(tiny(num_steps=6), env=pair(**members))
    assert_same(np.unique(rollout.actions[1:]), np.array([1, 2]))
    assert rollout.obs["action_mask"][0, :, 0].all() == ("info" in members)


def test_gymnasiums_three_values_force_an_agents_flags():
    members = {"action_space": lambda self, agent: spaces.MultiBinary(3)}
    members["action_masks"] = lambda self, agent: np.array([0, 1, 2], np.int8)
    actions = host_rollout(tiny(), env=pair(**members)).actions
    assert np.unique(actions.reshape(-1, 3), axis=0).tolist() == [[0, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"info": lambda self: {"action_mask": LEGAL} if self.time > 2 else {}}, "from the reset"),
        ({"action_masks": lambda self: LEGAL}, "must return a dict by agent"),
    ],
)
def test_a_mask_that_can_not_be_obeyed_is_refused(members, message):
    with pytest.raises(ValueError, match=message):
        host_rollout(tiny(), env=pair(**members))


def test_agents_and_spaces_may_exist_only_after_a_seeded_reset():
    class Late(Pair):
        possible_agents = property(lambda self: self.made.agents)

        def action_space(self, agent):
            return self.made.space

        def reset(self, seed=None, options=None):
            self.made = types.SimpleNamespace(agents="ab", space=spaces.Discrete(4, seed=seed + 0))
            return super().reset()

    assert env_of(Late, {}).action_space.n == 4
