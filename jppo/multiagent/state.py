"""What the sources of several agents keep in `collector.source` and in `learner.source`."""

import jax
import jax.numpy as jnp

from jppo.base.nodes import Node
from jppo.base.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.info import example_info
from jppo.math.randomness import as_key
from jppo.policy.acting import History
from jppo.policy.networks.actions import as_samples
from jppo.ppo.stages import sample
from jppo.ppo.state import State
from jppo.ppo.trainer import Trainer


class EpisodeSums(Node):
    """Each environment's `sums` over its episode, and who `took_part`.

    `returns` are each agent's, if the log has those of sides or of single agents.
    """

    sums: dict[str, jax.Array]
    took_part: jax.Array
    returns: jax.Array | None = None


class OpenMoves(Node):
    """Each column's last `move`, if more may yet be paid for it.

    That is until its player moves again in a game of turns, and in a team while its agent is out.
    `paid` is its reward so far, and a team's next pay counts with `discount`. With a memory,
    `history` is the column's from before that move.
    """

    is_open: jax.Array
    move: dict[str, PyTree]
    paid: jax.Array
    history: History | None
    discount: jax.Array | None = None


class TeamState(Node):
    """`present` says which agents act next. Only a team that pays absent ones has `open_moves`."""

    present: jax.Array
    episode_sums: EpisodeSums | None = None
    open_moves: OpenMoves | None = None
    fixed: dict[str, PyTree] | None = None


class GameState(Node):
    """Against an `opponent_pool`, the learner holds only the `learner_seat`."""

    episode_sums: EpisodeSums
    open_moves: OpenMoves
    learner_seat: jax.Array | None = None


class Snapshots(Node):
    """Earlier `params` and `obs_moments`, along a leading axis, and the `updates` done so far."""

    params: PyTree
    obs_moments: PyTree
    updates: jax.Array


def no_open_moves(trainer: Trainer, state: State) -> OpenMoves:
    """One for each column of the `state`, whose environments have just started."""
    model, start, extras = trainer.model, state.collector, None
    zeros = jnp.zeros_like(start.history.episode_start, float_dtype())
    obs, actions = (
        spaces.example(x, zeros.shape)
        for x in (model.env.observation_space, model.env.action_space)
    )
    if trainer.stages.act is not sample:
        given = trainer.agent(state), as_key(start.key), obs, start.history, start.local, None
        extras = jax.eval_shape(trainer.stages.act, *given)[0].extras
    info = example_info(model.env, trainer.info_keys)
    return OpenMoves(
        is_open=zeros > 0,
        move={
            "obs": obs,
            "actions": as_samples(model.env.action_space, actions),
            "log_probs": zeros,
            "info": {key: jnp.zeros(zeros.shape + x.shape, x.dtype) for key, x in info.items()},
            "extras": jax.tree.map(jnp.zeros_like, extras),
        },
        paid=zeros,
        history=start.history if model.has_memory else None,
    )
