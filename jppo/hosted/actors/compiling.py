"""Compiling the policy's step.

It computes the environments in blocks of one size, each in its own turn of a loop. So an
environment's action does not depend on which other blocks are computed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.types import PyTree
from jppo.compile.programs import Jit, outside_the_cache
from jppo.envs import spaces
from jppo.envs.spaces import PLAYER
from jppo.hosted.actors.compiled import Compiled, last_step
from jppo.hosted.replay import follow, stepper_for
from jppo.hosted.tape import Tape
from jppo.math.randomness import as_key
from jppo.math.trees import select
from jppo.multiagent.state import Snapshots
from jppo.policy import acting
from jppo.policy.policy import Policy
from jppo.policy.stepping import Envs
from jppo.ppo.agent import Agent
from jppo.ppo.trainer import Trainer

# A block may have this many weights times environments at about the cost of one environment.
_ALMOST_FREE = 150_000
# Up to this many workers have whole blocks, and no larger block is any faster for each row.
_MANY_WORKERS, _LARGEST_BLOCK = 16, 32


class Weights(NamedTuple):
    """What acts in a rollout. The `agent` is there for a stage `act`, or with a `pool`."""

    policy: Policy
    agent: Agent | None
    pool: Snapshots | None


def block_size(envs: int, policy: Policy) -> int:
    weights = sum(x.size for x in jax.tree.leaves(policy.params))
    most = min(max(envs // _MANY_WORKERS, _ALMOST_FREE // max(weights, 1), 1), _LARGEST_BLOCK)
    return max(size for size in range(1, most + 1) if envs % size == 0)


def compile_actor(
    trainer: Trainer, given: PyTree, tape: Tape, block: int, device: Any, *, to_pack: bool
) -> tuple[Compiled, PyTree]:
    """The program for a `tape` and `(weights, carried)` of these shapes, and those of its moves."""
    (weights_like, weights_tree), (carried_like, tree) = map(jax.tree.flatten, given)

    def act(carried: list[Any], flat: list[Any], span: jax.Array, *inputs: PyTree) -> PyTree:
        one = functools.partial(_act, trainer, jax.tree.unflatten(weights_tree, flat), span[2] > 0)
        with trainer.model.precision():
            moves, carried = _in_blocks(
                one,
                trainer.config.num_envs // block,
                span,
                jax.tree.unflatten(tree, carried),
                inputs,
            )
        return moves, jax.tree.leaves(carried)

    has_feedback = trainer.model.config.memory_feedback
    row = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), tape)
    last = last_step(row, has_feedback) if carried_like else None
    span = jax.device_put(np.zeros(3, np.int32), device)
    arguments = carried_like, weights_like, span, row.obs, last, row.drawn
    # A program that was read from JAX's cache loses its code when it is packed. So one that is to
    # be packed is never put there, and has a name under which no other is found.
    act.__name__ += "_in_workers" * to_pack
    with outside_the_cache() if to_pack else contextlib.nullcontext():
        call: Any = Jit(act, donate_argnums=0).compile(*arguments)
    return Compiled(call, device, block, has_feedback), call.out_info[0]


def first_carried(trainer: Trainer, start: Envs, weights: Weights) -> PyTree:
    """What the program hands from step to step, or None if it needs nothing."""
    model = trainer.model
    if not model.has_memory and weights.agent is None:
        return None
    seats = weights.pool and start.source.replace(episode_sums=None, open_moves=None)
    now = Envs(env_state=None, obs=start.obs, history=start.history, source=seats)
    acted = stepper_for(model, None, None).of_actors(start.history, start.obs)
    return _kept(trainer, now.replace(local=weights.agent and start.local)), acted


def _act(
    trainer: Trainer,
    weights: Weights,
    is_first: jax.Array,
    carried: PyTree,
    obs: PyTree,
    last: PyTree,
    drawn: PyTree,
) -> PyTree:
    """`carried` holds the last step as it was decided, and `last` says what that led to."""
    (policy, agent, pool), (noise, keys, reset_keys), model = weights, drawn, trainer.model
    stepper = stepper_for(model, agent, pool)
    if carried is None:
        columns = len(jax.tree.leaves(obs)[0]) * model.env.players
        now = Envs(env_state=None, obs=obs, history=acting.first_history(model, columns))
    else:
        (before, acted), own = carried, {"obs": obs, "local": carried[0].local}
        before = before.replace(local=None)
        now = select(is_first, before, follow(stepper, before, acted, last, reset_keys))
        now = now.replace(**own)

    def choose(obs: PyTree, history: acting.History, local: PyTree, noise: PyTree) -> PyTree:
        if agent is None:
            return acting.act(policy, obs, history, noise), local
        return trainer.stages.act(agent, as_key(keys), obs, history, local, noise)

    now, decision = stepper.decide(now, choose, noise)
    env_action = decision.env_action if spaces.has_box(model.env.action_space) else None
    moves = decision.action, env_action, decision.log_prob, decision.extras
    return moves, carried and (_kept(trainer, now), decision.history)


def _kept(trainer: Trainer, now: Envs) -> Envs:
    """Of an observation, the next step needs only whose move it was."""
    return now.replace(obs={PLAYER: now.obs[PLAYER]} if trainer.model.env.in_turns else None)


def _in_blocks(
    act: Callable[..., PyTree], count: int, span: jax.Array, carried: PyTree, inputs: PyTree
) -> PyTree:
    """`act` for the blocks from `span[0]` to `span[1]`, out of `count`."""
    if count == 1:
        return act(carried, *inputs)

    def block(i: Any, carried: PyTree) -> PyTree:
        def rows(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, i * (len(x) // count), len(x) // count)

        return jax.tree.map(rows, (carried, *inputs))

    def turn(i: jax.Array, whole: PyTree) -> PyTree:
        def put(x: jax.Array, rows: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(x, rows, i * len(rows), 0)

        return jax.tree.map(put, whole, once(*block(i, whole[1])))

    once = jax.jit(act)
    like = once.eval_shape(*jax.eval_shape(block, 0, carried))[0]
    moves = jax.tree.map(lambda x: jnp.zeros((count * x.shape[0], *x.shape[1:]), x.dtype), like)
    return jax.lax.fori_loop(span[0], span[1], turn, (moves, carried))
