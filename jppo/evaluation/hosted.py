"""Playing whole episodes with a policy in environments that Python steps.

Each environment plays a fixed number of episodes, so short ones get no more weight than long ones.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree, float_dtype
from jppo.compile.programs import Jit
from jppo.envs import spaces
from jppo.envs.base import Env
from jppo.envs.spaces import PLAYER
from jppo.evaluation.episodes import STEPS_PER_YIELD, PendingEvaluation, Transition
from jppo.evaluation.results import Evaluation, sides_of
from jppo.hosted.base import HostEnvs, HostStep
from jppo.hosted.replay import follow
from jppo.multiagent.sources import stepper_of
from jppo.players.lineup import Lineup
from jppo.policy.acting import decide, first_history
from jppo.policy.model import Model
from jppo.policy.policy import Policy
from jppo.policy.stepping import Envs


class HostEpisodes:
    """`count` episodes in `envs`. One whose worker process is lost is played anew."""

    def __init__(self, envs: HostEnvs, count: int, seat: int | None = None) -> None:
        self._seat = seat
        self._envs, space = envs, envs.spec.action_space
        self._quotas = (count + np.arange(envs.num_envs)[::-1]) // envs.num_envs
        self._jit = functools.cache(lambda *static: Jit(functools.partial(_act, space, *static)))

    def transitions(
        self,
        policy: Policy,
        opponent: Policy | None,
        lineup: Lineup | None,
        seed: int,
        greedy: bool,
        limit: int,
        render_every: int = 0,
    ) -> Iterator[Transition]:
        """In a game of turns the policy takes each seat in turn, and the `opponent` all others."""
        envs, env, model = self._envs, self._envs.spec, policy.model
        rng, left, rows = np.random.default_rng(seed), self._quotas.copy(), math.prod(env.actors)
        samples = opponent is not None or not greedy
        while left.any():  # one round, unless episodes are cut off, since all reset together
            obs = envs.reset(int(rng.integers(2**30)))
            players = [_Player(x, env, len(left), self._jit) for x in (policy, opponent) if x]
            is_active, lengths, is_due = (
                left > 0,
                np.zeros_like(left),
                np.zeros(len(left) * rows, bool),
            )
            if lineup:
                lineup.restart([seed, *left])
            while is_active.any():
                key = rng.integers(2**32, size=2, dtype=np.uint32) if samples else None
                is_rendered = render_every and lengths[0] % render_every == 0
                scene: Any = envs.render() if is_rendered else None
                action, seats = players[0].act(obs, None if greedy else key), None
                if opponent is not None:
                    seats = (self._quotas.cumsum() - left) % env.players
                    seats = seats if self._seat is None else np.full_like(seats, self._seat)
                    action = _either(obs[PLAYER] == seats, action, players[1].act(obs, key))
                if lineup:
                    acts = is_active.repeat(rows) & ~(
                        is_due if envs.absent is None else envs.absent
                    )
                    action = lineup.act(obs, acts, seats, action)[1]
                step = envs.step(action, model.allows_inf)
                for player in players:
                    player.observe(step)
                if lineup:
                    ended = step.terminated | step.truncated
                    lineup.observe(step.reward, ended | ~step.valid)
                    is_due = ended & ~step.faulty & envs.resets_late

                over = step.game_over[::rows]
                lost = np.zeros_like(step.valid) if step.lost is None else step.lost
                lost = np.any(lost.reshape(-1, rows), axis=1)
                counts = is_active & ~lost
                playing = counts & step.valid.reshape(-1, rows).any(axis=1)
                lengths = np.where(over | lost, 0, lengths + playing)
                is_cut, counts = playing & (lengths >= limit), counts.repeat(rows)
                if env.in_turns and render_every and (over[0] or is_cut[0]):
                    scene = scene, envs.last_picture if over[0] else envs.render()
                elif env.in_turns and is_rendered:
                    scene = scene, None
                yield Transition(
                    obs=obs,
                    action=action,
                    reward=step.reward,
                    terminated=step.terminated,
                    truncated=step.truncated,
                    next_obs=step.final_obs,
                    playing=counts & step.valid,
                    faulty=step.faulty,
                    costs={name: step.info[key] for name, key in model.costs},
                    score=np.where(counts, step.score.T, 0).T,
                    game_over=step.game_over,
                    is_cut=is_cut.repeat(rows),
                    lost=lost.repeat(rows),
                    seats=seats,
                    scene=scene,
                )
                left -= (playing & over) | is_cut
                is_active, obs = is_active & ~is_cut & (left > 0), step.obs

    def score(
        self, transitions: Iterable[Transition], costs: Sequence[str], sampled: bool
    ) -> PendingEvaluation:
        """The results of the episodes in `transitions`, which have the `costs` of these names."""
        env, found = self._envs.spec, []
        count, columns, rows = self._envs.num_envs, np.arange(env.num_agents), math.prod(env.actors)
        took_part, lengths = np.zeros((count, len(columns)), bool), np.zeros(count, int)
        sums = np.zeros((1 + len(costs), *took_part.shape))  # of the reward, and of each cost
        for time, step in enumerate(transitions, 1):
            playing, faulty, reward = (
                x.reshape(count, -1) for x in (step.playing, step.faulty, step.score)
            )
            acted = playing & (step.obs[PLAYER][:, None] == columns) if env.in_turns else playing
            spent = (np.where(acted, step.costs[name].reshape(count, -1), 0) for name in costs)
            sums += [np.where(playing & faulty, np.nan, reward), *spent]
            took_part, lengths = took_part | playing, lengths + playing.any(axis=1)
            is_cut = step.is_cut[::rows]
            ended = playing.any(axis=1) & (step.game_over[::rows] | is_cut)
            for i in np.flatnonzero(ended):
                seat = step.seats[i] if env.in_turns else 0
                means = sums[:, i, [seat] if env.in_turns else took_part[i]].mean(axis=1)
                each = np.where(took_part[i], sums[0, i], np.nan)
                found.append((means, np.int32(lengths[i]), not is_cut[i], each, np.int32(seat)))
            if (anew := ended | step.lost[::rows]).any():
                sums[:, anew], took_part[anew], lengths[anew] = 0, False, 0
            if time % STEPS_PER_YIELD == 0:
                yield None
        by_field: Any = map(np.array, zip(*found, strict=True))
        means, lengths_of_all, finished, agent_returns, seats = by_field
        yield Evaluation(
            returns=means[:, 0],
            lengths=lengths_of_all,
            finished=finished,
            sampled=np.full(len(found), sampled),  # type: ignore[arg-type]
            costs={name: means[:, i] for i, name in enumerate(costs, 1)} or None,
            agent_returns=agent_returns if env.team or env.in_turns else None,
            seats=seats if env.in_turns else None,
            _sides=sides_of(env),
        )

    def pictures(self, transitions: Iterable[Transition]) -> Iterator[np.ndarray]:
        """Those of the first environment. The last move decides a game, so its result is shown."""
        env = self._envs.spec
        for step in transitions:
            if step.scene is not None and step.playing[: math.prod(env.actors)].any():
                scenes = step.scene if env.in_turns else [step.scene]
                yield from (x for x in scenes if x is not None)


class _Player:
    """A policy from the start of an episode in each of `count` environments, on NumPy's arrays."""

    def __init__(self, policy: Policy, env: Env, count: int, jit: Any) -> None:
        weights, layout = jax.tree.flatten(policy)
        self._weights, self._act = [*map(jnp.asarray, weights)], jit(policy.model, layout)
        self._compiled: Any = None
        self._memory: Any = None
        self._outcome: Any = None
        if policy.model.has_memory:
            columns, rows = count * env.num_agents, count * math.prod(env.actors)
            movers = {PLAYER: np.zeros(count, np.int32)} if env.in_turns else None
            model, paid = policy.model, (count, env.players) if env.in_turns else rows
            self._memory = first_history(model, columns), movers, first_history(model, rows)
            # A step that is not valid starts an episode.
            self._outcome = *np.zeros((4, rows), bool), np.zeros(paid, float_dtype())

    def act(self, obs: PyTree, key: np.ndarray | None) -> PyTree:
        """The action for the environments: sampled with `key`, or without one the likeliest."""
        arguments = self._weights, obs, self._memory, self._outcome, key
        self._compiled = self._compiled or self._act.compile(*arguments)
        action, self._memory = self._compiled(*arguments)
        return jax.device_get(action) if isinstance(action, dict | tuple) else np.asarray(action)

    def observe(self, step: HostStep) -> None:
        if self._memory is not None:
            with np.errstate(over="ignore"):  # in a faulty step
                reward = step.reward.astype(float_dtype())
            self._outcome = step.terminated, step.truncated, step.valid, step.faulty, reward


# This call's overhead bounds the speed of cheap environments, so it takes and gives little.
def _act(
    space: PyTree,
    model: Model,
    layout: Any,
    weights: list[jax.Array],
    obs: PyTree,
    memory: PyTree,
    outcome: PyTree,
    key: Any,
) -> tuple[PyTree, PyTree]:
    """`memory` is from the last step, and has yet to take in that step's `outcome`.

    The environment's action `space` may have narrower bounds than the policy's own.
    """
    stepper, history = stepper_of(model), None
    if memory is not None:
        before, movers, acted = memory
        now = Envs(env_state=None, obs=movers, history=before)
        history = follow(stepper, now, acted, outcome, None).history
    own = history and stepper.of_actors(history, obs)
    decision = decide(layout.unflatten(weights), obs, own, key)
    movers = {PLAYER: obs[PLAYER]} if model.env.in_turns else None
    return spaces.clip(space, decision.env_action), history and (history, movers, decision.history)


def _either(flags: np.ndarray, ours: PyTree, theirs: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: np.where(flags, x.T, y.T).T, ours, theirs)
