"""The source of rollouts for environments that Python steps."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree, float_dtype
from jppo.compile import devices
from jppo.extending.algorithm import info_needs
from jppo.hosted import infos
from jppo.hosted.actors.base import Actor
from jppo.hosted.actors.compiling import Weights, block_size, compile_actor, first_carried
from jppo.hosted.actors.folding import as_perceptron, fold, moves_of
from jppo.hosted.actors.perceptron import Perceptron
from jppo.hosted.base import HostEnvs
from jppo.hosted.replay import Steps, as_rollout
from jppo.hosted.tape import Tape, allocate, play
from jppo.hosted.workers.pool import WorkerEnvs
from jppo.math.collectives import fetch
from jppo.math.randomness import as_key
from jppo.math.trees import take
from jppo.multiagent import opponents
from jppo.players.lineup import Lineup, Place, player_of
from jppo.ppo.draws import draw_rollout
from jppo.ppo.stages import sample
from jppo.ppo.state import State, with_collector, with_learner
from jppo.ppo.trainer import Trainer


class HostSource:
    """It takes steps in a Python loop, with the same keys and so the same actions as in JAX.

    Workers take a whole rollout by themselves, unless the policy needs all the environments at
    once. It then acts in this process, and they take each step together.

    Attributes:
        restarts: How many environments were restarted in the last rollout.
    """

    def __init__(self, trainer: Trainer, like: State, envs: HostEnvs, workers: int | None) -> None:
        """The environments will be like `envs`. `workers` is None if none could get them."""
        self._trainer, self._like, self._envs, self.restarts = trainer, like, envs, 0
        is_by_rows, count = _acts_by_rows(trainer), trainer.config.num_envs
        model = trainer.model
        players = {Place(i): player_of(x, model.env, i) for i, x in model.fixed.items()}
        self._lineup = Lineup(players, model.env, count) if players else None
        is_one = is_by_rows and not model.policies
        self._perceptron = as_perceptron(model, count) if is_one else None
        self._is_by_rows = workers is not None and is_by_rows
        self._may_send = bool(workers) and self._is_by_rows and not players
        self._start = trainer.jit(_start)
        self._draw = trainer.jit(functools.partial(_draw, self._perceptron, self._is_by_rows))
        self.as_rollout = functools.partial(as_rollout, envs.resets_late)
        self._games = np.zeros((2, count))  # in Atari, each's score and length
        self._actor: Actor | None = None
        self._ahead: tuple[State | None, PyTree] = None, None

    def example(self) -> Steps:
        """Zeros like what `take_steps` gives."""
        return self._steps(allocate(self._compiled[1]), self._like.collector.key)

    def compile(self) -> None:
        self._start.compile(self._trainer.length, self._like)
        self._draw.compile(self._trainer.length, _for_drawing(self._like))

    def use(self, envs: HostEnvs) -> None:
        """Step these from now on. Call `init` next."""
        self._envs, (program, layout, given) = envs, self._compiled
        if isinstance(envs, WorkerEnvs) and self._may_send and (packed := program.packed()):
            self._actor, self._tape = None, envs.prepare_rollouts(packed, layout, given)
        else:
            self._tape, count = allocate(layout), envs.num_envs
            self._actor = program.actor(self._tape, range(count), count)

    def init(self, state: State, seed: int) -> State:
        """`state` with new episodes. Its keys and the algorithm's local state go on."""
        self._games[:] = 0
        if self._lineup:
            self._lineup.restart(seed)
        state = self._start(self._trainer.length, state)
        return with_collector(state, obs=self._envs.reset(seed))

    def look_ahead(self, state: State) -> None:
        """Begin what `take_steps` needs of a `state` that is still being computed."""
        self._ahead = state, self._draw(self._trainer.length, _for_drawing(state))

    def take_steps(self, state: State) -> tuple[State, Steps]:
        """The arguments of `as_rollout`. Their arrays are written again by the next call."""
        trainer, envs, tape, actor = self._trainer, self._envs, self._tape, self._actor
        if trainer.config.reset_each_rollout:
            state = self.init(state, int(np.asarray(state.collector.key)[0, 0] >> 2))
        if self._ahead[0] is not state:
            self.look_ahead(state)
        key, drawn, weights, carried = self._ahead[1]
        # This waits for all that may still be reading the tape.
        jax.tree.map(np.copyto, tape.drawn, jax.tree.map(np.asarray, drawn))
        tape.begin(0, jax.tree.map(np.asarray, state.collector.obs), envs.absent)
        tape.clear()
        given, allows_inf = map(jax.tree.leaves, (weights, carried)), trainer.model.allows_inf
        if actor is None:
            assert isinstance(envs, WorkerEnvs)
            envs.take_rollout(*given, allows_inf=allows_inf)
        else:
            actor.begin(*given)
            choose = functools.partial(self._with_fixed, actor) if self._lineup else actor
            play(envs, tape, choose, allows_inf, np.zeros(1, int))
            self._tell_fixed(-1)
            if carried and carried[0].local is not None:
                end = jax.tree.unflatten(jax.tree.structure(carried), actor.carried)[0]
                state = with_collector(state, local=fetch(end.local))
        self.restarts = int(tape.lost.sum()) * envs.num_envs // tape.lost.shape[1]
        return state, self._steps(tape, key)

    def _with_fixed(self, actor: Actor, t: int) -> PyTree:
        assert self._lineup is not None
        if t:
            self._tell_fixed(t - 1)
        return self._lineup.act(take(self._tape.obs, t), ~self._tape.absent[t], None, actor(t))[1]

    def _tell_fixed(self, t: int) -> None:
        if self._lineup:
            tape = self._tape
            self._lineup.observe(
                tape.reward[t], tape.terminated[t] | tape.truncated[t] | ~tape.valid[t]
            )

    @functools.cached_property
    def _compiled(self) -> PyTree:
        """The actor's program, and the shapes of the tape and of what the actor is given."""
        trainer, envs = self._trainer, self._trainer.config.num_envs
        like = self._draw.jitted.eval_shape(trainer.length, _for_drawing(self._like))
        _, drawn, *given = like
        one_step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), drawn)
        layout = functools.partial(Tape.layout, self._envs, envs, trainer.config.num_steps)
        leaves = [*map(jax.tree.leaves, given)]
        if self._perceptron:
            moves = moves_of(self._perceptron, one_step[0].shape[0])
            return self._perceptron, layout(moves, one_step), leaves
        if not self._is_by_rows:
            block, device = envs, devices.inline() if devices.are_cpus() else None
        else:
            block, device = block_size(envs, given[0].policy), devices.inline(threads=1)
        program, moves = compile_actor(
            trainer, given, layout(None, one_step), block, device, to_pack=self._may_send
        )
        return program, layout(moves, one_step), leaves

    def _steps(self, tape: Tape, key: jax.Array) -> Steps:
        trainer, envs, faulty = self._trainer, self._envs, tape.faulty
        actions, _, log_probs, extras = tape.moves
        record = {
            x: getattr(tape, x) for x in ("obs", "terminated", "truncated", "valid", "faulty")
        }
        record |= {"actions": actions, "log_probs": log_probs, "extras": extras}
        tape.reward[faulty] = 0
        record["rewards"] = tape.reward.astype(float_dtype())
        counted, ended = tape.valid & ~faulty, tape.terminated | tape.truncated
        needed = info_needs(trainer.algorithm)
        record["info"] = infos.fill_in(tape.info, envs.entries, counted, ended, needed)
        if team := trainer.model.env.team:
            record["over"] = tape.game_over[:, :: len(team)].copy()
            record["may_pay"] = tape.absent[-1] & envs.has_paid_absent
        elif tape.is_out is not None:
            record["is_out"] = tape.is_out
        if envs.has_games:  # whole games are reported, and not lives
            record["_sums"] = self._sum_games(tape)
        reset_keys = None if tape.drawn[2] is None else np.roll(tape.drawn[2], -1, 0)
        return Steps(record, tape.final_obs, reset_keys, key)

    def _sum_games(self, tape: Tape) -> dict[str, np.ndarray]:
        """Over the games that have ended in these steps."""
        totals = np.zeros(3)
        for score, valid, over, faulty in zip(
            tape.score, tape.valid, tape.game_over, tape.faulty, strict=True
        ):
            self._games += score, valid
            totals += (is_whole := over & ~faulty).sum(), *self._games[:, is_whole].sum(axis=1)
            self._games[:, over] = 0
        names = ("episodes", "episode_return", "episode_length")
        return dict(zip(names, totals.astype(float_dtype())[:, None, None], strict=True))


def _acts_by_rows(trainer: Trainer) -> bool:
    """Whether each environment's action can be found without the others, and on a CPU."""
    model = trainer.model
    is_batched = model.network.has_own_distribution or trainer.config.opponent_pool
    may_be_large = not devices.are_cpus() and model.parts
    return trainer.stages.act is sample and not (is_batched or may_be_large)


def _start(trainer: Trainer, state: State) -> State:
    """The JAX source makes all but the observations, from the environment's spaces alone."""
    return trainer.source.init(trainer, state, as_key(state.collector.key))


def _for_drawing(state: State) -> State:
    """Each array that a call is given costs time."""
    few = with_collector(state, totals=None, tracked=None)
    return with_learner(few, opt_state=None, eval_params=None)


def _draw(
    perceptron: Perceptron | None, is_by_rows: bool, trainer: Trainer, state: State
) -> PyTree:
    """The next keys, each step's randomness, what acts, and what that starts from."""
    model, start = trainer.model, state.collector
    draws = draw_rollout(model, start.key, trainer.config.num_steps)
    agent = dataclasses.replace(trainer.agent(state), _local=None)
    pool = state.learner.source and opponents.pool_of(trainer, state)
    policy, noise = agent._weights.replace(steps=None), jax.vmap(draws.get_noise)(draws.noises)
    if perceptron:
        folded, offsets = fold(perceptron, policy, noise)
        return draws.next_key, (offsets, None, None), folded, None
    if is_by_rows:  # the kernel chooses its way by all the rows that it is given
        policy = policy.replace(model=model.replace(kernel=None).fast)
    has_agent = pool or trainer.stages.act is not sample
    weights = Weights(policy, agent if has_agent else None, pool)
    drawn = (
        noise,
        jax.random.key_data(draws.step_keys) if has_agent else None,
        pool and jnp.roll(jax.random.key_data(draws.reset_keys), 1, 0),  # those of the step before
    )
    return draws.next_key, drawn, weights, first_carried(trainer, start, weights)
