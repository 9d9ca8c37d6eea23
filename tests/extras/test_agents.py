"""Several agents in JaxMARL, Pgx and PettingZoo, against each package's own stepping."""

import contextlib
import functools
import subprocess
import sys

import jax
import numpy as np
import pettingzoo
import pgx
import pytest
from gymnasium import spaces
from PIL import Image

import jppo
from benchmarks import solvers
from jppo.envs import catalog
from jppo.math.trees import take
from jppo.policy.parts import Parts
from jppo.ppo.draws import draw_rollout
from jppo.runs.jobs.hosted import HostJob
from tests.agent_toys import Crew
from tests.hosted.test_hosted import collect
from tests.toys import assert_close, assert_same, tiny

KEY, STEPS = jax.random.key(0), 32
SPREAD = "pettingzoo/mpe/simple_spread_v4"
JAXNAV = {"act_type": "Discrete", "evaporating": True, "max_steps": 12, "lidar_num_beams": 4}
JAXNAV |= {"dt": 0.3, "lidar_max_range": 0.5}


def first_rollout(config):
    """The state before it, the rollout, and the data of the keys of its steps."""
    ppo = jppo.make_ppo(config.replace(num_steps=STEPS, total_timesteps=1000))
    state = ppo.init(KEY)
    keys = draw_rollout(ppo._trainer.model, state.collector.key, STEPS).step_keys
    return jax.device_get((state, ppo.collect(state)[1], jax.random.key_data(keys)))


def jaxmarl_env(name, **kwargs):
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    if "scenario" in kwargs:
        kwargs["scenario"] = map_name_to_scenario(kwargs["scenario"])
    return jaxmarl.make(name, **kwargs)


@pytest.mark.parametrize(
    ("name", "kwargs", "ends"),
    [
        ("MPE_simple_speaker_listener_v4", {"max_steps": 5}, {"limit"}),
        ("overcooked", {"max_steps": 6}, {"limit"}),
        ("switch_riddle", {}, {"termination"}),
        ("jaxnav", JAXNAV, {"limit", "termination", "late pay"}),
        (
            "HeuristicEnemySMAX",
            {"scenario": "3m", "max_steps": 11},
            {"limit", "termination", "late pay"},
        ),
    ],
)
def test_jaxmarl_gives_the_transitions_of_its_own_step(name, kwargs, ends, capsys):
    start, rollout, keys = first_rollout(
        tiny(env=f"jaxmarl/{name}", env_kwargs=kwargs, agent_id=True)
    )
    assert not capsys.readouterr().out
    env, seen = jaxmarl_env(name, **kwargs), set()
    unlimited = jaxmarl_env(name, **kwargs | {"max_steps": 99}) if kwargs else env
    count, step, step_on = len(env.agents), jax.jit(env.step_env), jax.jit(unlimited.step_env)
    for i in range(4):
        state, alive = take(start.collector.env_state, i), np.ones(count, bool)
        expected, last = np.zeros((STEPS, count)), np.zeros(count, int)
        terminated, truncated = np.zeros((2, STEPS, count), bool)
        for t in range(STEPS):
            row = functools.partial(take, index=(t, slice(i * count, (i + 1) * count)))
            actions = dict(zip(env.agents, row(rollout.actions), strict=True))
            is_decided = step_on(keys[t, i], state, actions)[3]
            obs, state, rewards, dones, _ = step(keys[t, i], state, actions)
            is_done, is_dead = (
                alive & np.array([x[a] | x["__all__"] for a in env.agents])
                for x in (dones, is_decided)
            )
            assert_same(row(rollout.valid), alive)
            last[alive] = t  # the step that an agent's pay belongs to
            pay = np.array([rewards[a] for a in env.agents])
            expected[last, np.arange(count)] += tiny().gamma ** (t - last) * pay
            seen |= {"late pay"} if pay[~alive].any() else set()
            terminated[t], truncated[t] = is_dead, is_done & ~is_dead
            if "SMAX" in name and truncated[t].any():  # the dead bootstrap from their allies
                terminated, truncated = np.zeros_like(terminated), terminated | truncated
            seen |= {"termination"} if is_dead.any() else set()
            seen |= {"limit"} if (is_done & ~is_dead).any() else set()
            if not (alive := alive & ~is_done).any():
                break
            for j in np.flatnonzero(alive):
                ours, theirs = (
                    take(rollout.obs, (t + 1, i * count + j)),
                    np.ravel(obs[env.agents[j]]),
                )
                assert_close(np.ravel(ours["observation"])[: len(theirs)], theirs)
                if "SMAX" in name:
                    assert_same(ours["action_mask"], env.get_avail_actions(state)[env.agents[j]])
        episode = functools.partial(take, index=(slice(t + 1), slice(i * count, (i + 1) * count)))
        found = episode((rollout.rewards, rollout.terminated, rollout.truncated))
        assert_close(found, take((expected, terminated, truncated), slice(t + 1)))
    assert seen == ends


def test_smax_gives_a_central_critic_its_world_state():
    config = tiny(
        env="jaxmarl/HeuristicEnemySMAX", env_kwargs={"scenario": "3m"}, central_critic=True
    )
    collector = jppo.make_ppo(config).init(KEY).collector
    env = jaxmarl_env("HeuristicEnemySMAX", scenario="3m")
    expected = env.get_world_state(take(collector.env_state, 1))
    assert_close(collector.obs["world_state"][3:6], np.stack([expected] * 3))


def test_a_policy_takes_smaxs_observations_with_their_masks():
    ppo = jppo.make_ppo(tiny(env="jaxmarl/HeuristicEnemySMAX", env_kwargs={"scenario": "3m"}))
    policy, env = ppo.policy(ppo.init(KEY)), jaxmarl_env("HeuristicEnemySMAX", scenario="3m")
    obs, _ = env.reset(KEY)
    with pytest.raises(ValueError, match="lacks its legal actions"):
        policy.act(obs)
    masked = {a: {"observation": obs[a], "action_mask": np.arange(8) == 6} for a in env.agents}
    assert policy.act(obs | masked)[0] == dict.fromkeys(env.agents, 6)


@pytest.mark.exhaustive
def test_every_jaxmarl_task_can_be_traced_or_says_why_not():
    suite, made = catalog.SUITES["jaxmarl"], 0
    for name in suite.adapter.names():
        config = tiny(env=f"jaxmarl/{name}", central_critic=True)
        if reason := suite.obstacle(name):
            with pytest.raises(ValueError, match=reason):
                jppo.make_ppo(config)
        else:
            made += bool(jax.eval_shape(jppo.make_train(config), KEY).metrics)
    assert made >= 19


def test_importing_jaxmarl_prints_nothing_and_leaves_the_streams_alone():
    code = "from jppo.envs.suites import jaxmarl; import sys; sys.stderr = own = sys.stdout\n"
    code += "jaxmarl.names(); print(sys.stderr is sys.stdout is own)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "True\n"


def test_a_jaxmarl_object_is_taken_but_not_its_wrappers():
    from jaxmarl.wrappers.baselines import MPELogWrapper

    env = jaxmarl_env("MPE_simple_spread_v3", max_steps=3)
    assert jppo.make_train(tiny(), env=env)(KEY).metrics["episode_length"].tolist() == [4] * 4
    with pytest.raises(ValueError, match="Leave out the MPELogWrapper"):
        jppo.make_ppo(tiny(), env=MPELogWrapper(env))
    with pytest.raises(ValueError, match="Did you mean 'cramped_room'"):
        jppo.make_ppo(tiny(env="jaxmarl/overcooked", env_kwargs={"layout": "cramped"}))


@pytest.mark.parametrize("name", ["tic_tac_toe", "leduc_holdem", "sparrow_mahjong"])
def test_pgx_credits_each_player_with_its_own_rewards(name):
    """In Leduc poker a player may move twice in a row. Mahjong has three, in a shuffled order."""
    start, rollout, keys = first_rollout(tiny(env=f"pgx/{name}", num_envs=8))
    env, firsts = pgx.make(name), set()
    step, count = jax.jit(env.step), env.num_players
    for i in range(8):
        state, order, rows, paid = take(start.collector.env_state[0], i), [], {}, {}
        firsts.add(int(state.current_player))
        for t in range(STEPS):
            if (player := int(state.current_player)) not in order:
                order.append(player)
            seat = order.index(player)
            rows[player] = at = (rows.get(player, (-1,))[0] + 1, i * count + seat)
            expected = {"observation": state.observation, "action_mask": state.legal_action_mask}
            assert_same(take(rollout.obs, at), expected | {"player": seat})
            state = step(jax.device_put(state), rollout.actions[at], keys[t, i])
            for who, last in rows.items():
                paid[last] = paid.get(last, 0) + float(state.rewards[who])
            if state.terminated:
                break
        assert state.terminated
        for at, reward in paid.items():
            assert (rollout.rewards[at], rollout.terminated[at]) == (reward, at in rows.values())
    assert len(firsts) > 1
    assert not rollout.truncated.any()


def test_a_time_limit_in_pgx_is_no_termination():
    _, rollout, _ = first_rollout(tiny(env="pgx/connect_four", env_kwargs={"max_episode_steps": 4}))
    assert not rollout.terminated.any()
    assert_same(rollout.truncated[:16].all(axis=1), np.arange(16) % 2 == 1)


@pytest.mark.parametrize("name", ["backgammon", "chess", "go_9x9", "hex", "kuhn_poker", "othello"])
def test_the_other_games_of_pgx_can_be_traced(name):
    result = jax.eval_shape(jppo.make_train(tiny(env=f"pgx/{name}", opponent_pool=2)), KEY)
    assert result.state.collector.obs["player"].shape == (4,)


def test_bridge_is_refused():
    with pytest.raises(ValueError, match="its players are partners"):
        jppo.make_ppo(tiny(env="pgx/bridge_bidding"))


def test_kuhn_pokers_known_values():
    def equilibrium(obs):
        card, faces_bet = np.argmax(obs["observation"][:3]), obs["observation"][6]
        bets = [0, 1 / 3, 1] if faces_bet else [1 / 3, 0, 1] if obs["player"] else [0, 0, 0]
        return np.array([bets[card], 1 - bets[card]])

    assert solvers.exploitability(lambda obs: np.full(2, 0.5)) == pytest.approx(11 / 24)
    assert solvers.exploitability(equilibrium) == pytest.approx(0)
    assert solvers.kuhn_value(equilibrium) == pytest.approx(-1 / 18)


def test_the_perfect_player_beats_one_that_takes_the_first_free_square():
    assert solvers.minimax(solvers.Position.first("tic_tac_toe")) == 0
    lost, played = solvers.lost_games(lambda obs: np.argmax(obs["action_mask"]), 0, perfect=True)
    assert lost == played > 0


def host_rollout(config, **parts):
    with contextlib.closing(HostJob(config, 0, Parts(**parts))) as job:
        return collect(job, job.start())[1]


def test_pettingzoo_gives_the_transitions_of_its_own_step():
    name, kwargs = "mpe/simple_speaker_listener_v4", {"max_cycles": 3}
    rollout = host_rollout(tiny(env=f"pettingzoo/{name}", env_kwargs=kwargs, central_critic=True))
    first_seed = int(np.random.SeedSequence([0, 0]).generate_state(1)[0] >> 2)
    for i in range(4):
        env = pettingzoo.make("parallel", name, **kwargs)
        obs, _ = env.reset(seed=first_seed + i)
        for t in range(8):
            row, agents = (
                take(rollout.replace(_sums={}), (t, slice(2 * i, 2 * i + 2))),
                env.agents[:],
            )
            for j, agent in enumerate(agents):
                assert_same(row.obs["observation"][j, : len(obs[agent])], obs[agent])
                assert_same(row.obs["world_state"][j], env.state())
            obs, *results, _ = env.step(dict(zip(agents, row.actions.tolist(), strict=True)))
            expected = [np.array([x[agent] for agent in agents]) for x in results]
            assert_close([row.rewards, row.terminated, row.truncated], expected)
            if not env.agents:
                obs, _ = env.reset()
    assert rollout.truncated.sum() == 16


class HostCrew(pettingzoo.ParallelEnv):
    """`Crew`, whose dicts hold only the agents that are there. `late` must take the action 1."""

    possible_agents = Crew.names

    def __init__(self, breaks_at=None):
        self._breaks_at = breaks_at

    def observation_space(self, agent):
        return spaces.Box(-9.0, 9.0, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self._time, self.agents = 0, ["early", "steady"]
        return self._observe(), {"steady": {"action_mask": [1, 1]}}

    def step(self, actions):
        assert list(actions) == self.agents
        assert actions.get("late", 1) == 1
        self._time += 1
        rewards = {a: 10.0 ** Crew.names.index(a) for a in actions}
        terminated, truncated = {"early": self._time == 2}, dict.fromkeys(actions, self._time == 4)
        self.agents = [a for a in Crew.names if a != "early" or self._time < 2]
        obs, info = self._observe(), {a: {"pay": x} for a, x in rewards.items()}
        info["late"] = info.get("late", {}) | {"action_mask": [0, 1]}
        if self._time == self._breaks_at:
            self._breaks_at, rewards["steady"] = None, np.inf
        self.agents = self.agents if self._time < 4 else []
        return obs, rewards, terminated, truncated, info

    def _observe(self):
        return {a: np.array([self._time, 0]) + Crew.names.index(a) for a in self.agents}


def test_agents_of_pettingzoo_come_and_go_as_those_in_jax_do():
    config = tiny(info_keys=["pay:sum"], memory="gru", memory_size=4, learning_rate=0)
    ppo = jppo.make_ppo(config, env=Crew())
    ours, theirs = host_rollout(config, env=lambda: HostCrew()), ppo.collect(ppo.init(KEY))[1]
    for name in ("valid", "rewards", "terminated", "truncated", "_sums"):
        assert_same(getattr(ours, name), getattr(theirs, name))
    algorithm = jppo.algorithms.rnd()
    result = jppo.run(config, env=HostCrew, algorithm=algorithm, eval_every=128, progress=False)
    assert result.metrics["approx_kl"].max() < 1e-10
    assert result.metrics["episode_return"][-1] == result.metrics["eval_return"][-1] == 144
    assert result.metrics["episode_length"][-1] == result.metrics["eval_length"][-1] == 4


@pytest.mark.parametrize("name", [SPREAD, "pgx/tic_tac_toe", "jaxmarl/MPE_simple_reference_v3"])
def test_check_env_finds_nothing(name, recwarn):
    jppo.check_env(name)
    assert [x for x in recwarn if str(x.message).startswith("Environment")] == []


def test_a_fault_in_pettingzoo_drops_that_episode():
    with pytest.warns(UserWarning, match="dropped_episodes counts them"):
        metrics = jppo.run(tiny(env_kwargs={"breaks_at": 3}), env=HostCrew, progress=False).metrics
    assert metrics["dropped_episodes"].tolist() == [4, 0, 0, 0]
    assert metrics["episode_return"].tolist() == [144] * 4


def test_a_stored_policy_acts_in_pettingzoos_own_loop(tmp_path):
    config = tiny(env="pettingzoo/simple_adversary_v3", central_critic=True, memory="gru")
    config = config.replace(env_kwargs={"continuous_actions": True, "max_cycles": 3})
    jppo.run(config, out=tmp_path, progress=False)
    policy, history = jppo.load_policy(tmp_path), None
    env = pettingzoo.make("parallel", "mpe/simple_adversary_v3", **config.env_kwargs)
    obs, _ = env.reset(seed=int(np.random.default_rng(0).integers(2**30)))
    returns = np.zeros(3)
    while env.agents:
        actions, history = policy.act(obs, history)
        obs, rewards, *_ = env.step(actions)
        returns += [rewards[agent] for agent in env.possible_agents]
    assert_close(jppo.evaluate(policy, 1, greedy=True).agent_returns[0], returns)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        SPREAD,
        "pgx/connect_four",
        *(f"jaxmarl/{x}" for x in ("MPE_simple_tag_v3", "overcooked", "overcooked_v2", "SMAX")),
    ],
)
def test_videos_move(name, tmp_path):
    result = jppo.run(tiny(env=name, total_timesteps=32), progress=False)
    jppo.save_video(result, tmp_path / "a.gif", max_steps=7, greedy=False)
    assert Image.open(tmp_path / "a.gif").n_frames > 3
