"""With several agents, the statistics of whole episodes, which no single column holds.

An episode lasts until it is over for everyone. Its return is the mean over the agents that took
part, and an entry of the info is the mean over those that were present.
"""

import jax
import jax.numpy as jnp

from jppo.core.trees import zero_where
from jppo.core.types import PyTree, float_dtype
from jppo.envs.info import split_key
from jppo.train.state import EpisodeSums
from jppo.train.trainer import Trainer


def no_sums(trainer: Trainer, envs: int) -> EpisodeSums:
    names = ["return", "length", *(k for k in trainer.info_keys if split_key(k)[1] == "sum")]
    return EpisodeSums(
        sums=dict.fromkeys(names, jnp.zeros(envs, float_dtype())),
        took_part=jnp.zeros((envs, trainer.model.env.num_agents), bool),
    )


def sum_episodes(
    start: EpisodeSums, record: dict[str, PyTree], present: jax.Array | None
) -> tuple[EpisodeSums, dict[str, jax.Array]]:
    """The sums to go on from, and by metric the total over the episodes that ended, as `[1, B]`.

    `record` is that of the steps as they were taken. `present` is None if all agents always are.
    """
    over = record["over"]

    def by_env(x: jax.Array) -> jax.Array:
        return x.reshape(*over.shape, -1)

    def over_agents(x: jax.Array) -> jax.Array:
        return by_env(x).mean(axis=-1, where=None if present is None else by_env(present))

    def step(before: EpisodeSums, now: PyTree) -> tuple[EpisodeSums, PyTree]:
        added, present, over = now
        sums = {name: x + added[name] for name, x in before.sums.items()}
        after = EpisodeSums(sums=sums, took_part=before.took_part | present)
        return zero_where(over, after), sums | {"return": sums["return"] / after.took_part.sum(1)}

    rewards, is_dropped = by_env(record["rewards"]), by_env(record["faulty"]).any(axis=-1)
    info = {key: over_agents(x) for key, x in record["info"].items() if split_key(key)[1]}
    added = info | {"return": rewards.sum(axis=-1), "length": jnp.ones_like(rewards[..., 0])}
    everyone = jnp.ones(rewards.shape, bool) if present is None else by_env(present)
    end, so_far = jax.lax.scan(step, start, (added, everyone, over))

    counted, found = over & ~is_dropped, {}
    for key, x in (info | so_far).items():
        entry, how = split_key(key)
        found[f"episode_{how}/{entry}" if how else f"episode_{key}"] = zero_where(~counted, x)
    found |= {"episodes": counted, "dropped_episodes": is_dropped}
    return end, {
        name: x.sum(axis=0, keepdims=True, dtype=rewards.dtype) for name, x in found.items()
    }
