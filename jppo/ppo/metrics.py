"""The metrics of an update, each one number over all devices."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import AxisName, float_dtype
from jppo.envs.info import split_key
from jppo.envs.masks import has_no_legal_action
from jppo.envs.spaces import has_box
from jppo.math.collectives import psum
from jppo.math.derivatives import ratio_or_nan
from jppo.math.statistics import count_samples
from jppo.policy.networks.actions import part_clipped
from jppo.policy.networks.base import REWARD
from jppo.policy.normalization import Statistics, reward_scale
from jppo.policy.view import BaseAgent, Metrics
from jppo.ppo.agent import Agent
from jppo.ppo.rollout import Rollout

# The runner's columns of the log.
OF_EVALUATIONS = ("eval_return", "eval_length", "eval_dropped", "eval_sampled")
OF_GAMES = ("eval_win_rate", "eval_draw_rate", "eval_loss_rate", "eval_score")
# Counts to which several stages and the epochs may each add.
_SUMMED = ("skipped_updates", "nan_extras")
# Names that jppo gives in only some runs, or only once the stages have run.
RESERVED = ("step", "seconds", "parent", "empty_masks", *_SUMMED, *OF_EVALUATIONS, *OF_GAMES)


def describe_update(
    agent: Agent, collected: Rollout, raw: Rollout, learned: Rollout, before: Statistics
) -> Metrics:
    """What describes the environment is of the `raw` steps, from before the stage `prepare`.

    What describes the critic is of those that it `learned` from, under the statistics `before`.
    """
    metrics = {
        **_episode_metrics(raw, agent._axis_name),
        **_info_metrics(agent, raw),
        **_pooled_metrics(agent, learned, before, _of_each_step(agent, raw)),
        **_fault_metrics(agent, collected),
        "learning_rate": jnp.asarray(agent.hyperparams.learning_rate),
    }
    return metrics | _source_metrics(raw, agent._axis_name)


def count_steps(rollout: Rollout, axis_name: AxisName) -> int | jax.Array:
    """The steps of the environments, over all devices."""
    if "steps" in rollout._sums:
        return psum(rollout._sums["steps"].astype(jnp.int32).sum(), axis_name)
    return count_samples(rollout.rewards.shape, rollout.valid, axis_name)


def episode_means(rollout: Rollout, so_far: Metrics, axis_name: AxisName) -> Metrics:
    """The number of `episodes` that ended, and as `episode_NAME` the mean of each at their ends."""
    rows = jnp.stack([x.astype(float_dtype()) for x in (rollout.ended, *so_far.values())])
    sums = psum(jnp.where(rollout.ended[None], rows, 0).sum(axis=(1, 2)), axis_name)
    means = zip(so_far, ratio_or_nan(sums[1:], sums[0]), strict=True)
    return {f"episode_{name}": x for name, x in means} | {"episodes": sums[0].astype(jnp.int32)}


def _episode_metrics(raw: Rollout, axis_name: AxisName) -> Metrics:
    assert raw.totals is not None
    so_far = {"return": raw.totals.episode_return, "length": raw.totals.episode_length}
    for key, x in raw.info.items():
        if (split := split_key(key))[1] in ("sum", "last"):
            so_far[f"{split[1]}/{split[0]}"] = x
    return episode_means(raw, so_far, axis_name)


def _source_metrics(raw: Rollout, axis_name: AxisName) -> Metrics:
    if "episodes" not in raw._sums:
        return {}
    sums = psum({name: x.sum() for name, x in raw._sums.items()}, axis_name)
    means = {
        name: ratio_or_nan(x, sums.get(f"count/{name}", sums["episodes"]))
        for name, x in sums.items()
        if name.startswith("episode_")
    }
    return means | {n: x.astype(jnp.int32) for n, x in sums.items() if n.endswith("episodes")}


def _info_metrics(agent: Agent, raw: Rollout) -> Metrics:
    if not (per_step := [key for key in raw.info if split_key(key)[1] is None]):
        return {}
    stacked = jnp.stack([raw.info[key] for key in per_step], axis=-1)
    means = agent.with_steps(raw)._moments(stacked).mean
    return {f"info/{key}": mean for key, mean in zip(per_step, means, strict=True)}


def _of_each_step(agent: Agent, raw: Rollout) -> Metrics:
    """What tells a rare reward and a policy that is stuck at its bounds."""
    each, model = {}, agent._weights.model
    if len(raw.rewards) > 1:
        each["rollout/reward_changes"] = raw.rewards != jnp.roll(raw.rewards, 1, axis=0)
    if has_box(model.env.action_space) and model.config.clip_actions and not model.is_squashed:
        each["rollout/saturated_actions"] = part_clipped(model.env.action_space, raw.actions)
    return {name: x.astype(float_dtype()) for name, x in each.items()}


def _pooled_metrics(agent: Agent, rollout: Rollout, before: Statistics, others: Metrics) -> Metrics:
    """The critic's, and the means of `others`, which so cost the devices no further exchange."""
    assert rollout.targets is not None
    values = {REWARD: rollout.values, **rollout.stream_values}
    targets = {REWARD: rollout.targets, **rollout.stream_targets}
    columns = {("value", REWARD): rollout.values} | {("other", k): x for k, x in others.items()}
    for name, target in targets.items():
        columns |= {("error", name): target - values[name], ("target", name): target}
    pooled = agent._moments(jnp.stack([*columns.values()], axis=-1))
    mean, var = (dict(zip(columns, x, strict=True)) for x in (pooled.mean, pooled.var))

    metrics = {"value_mean": mean["value", REWARD] * reward_scale(before.returns)}
    if agent.hyperparams.reward_scale is not None:
        metrics["value_mean"] /= agent.hyperparams.reward_scale
    for name in targets:
        unexplained = ratio_or_nan(var["error", name], var["target", name])
        metrics["explained_variance" + ("" if name == REWARD else f"/{name}")] = 1 - unexplained
    return metrics | {name: mean["other", name] for name in others}


def _fault_metrics(agent: Agent, rollout: Rollout) -> Metrics:
    """How many episodes were dropped, and with a mask, how many steps had no legal action."""
    dropped = False if rollout.dropped is None else rollout.dropped
    flags = {"dropped_episodes": rollout.ended & dropped}
    model, shape = agent._weights.model, rollout.rewards.shape
    space = model.env.action_space
    if model.has_mask and (is_empty := has_no_legal_action(space, rollout.obs, shape)) is not None:
        flags["empty_masks"] = is_empty
    valid = True if rollout.valid is None else rollout.valid
    counts = {name: (x & valid).sum(dtype=jnp.int32) for name, x in flags.items()}
    return psum(counts, agent._axis_name)


def join_metrics(*groups: Metrics) -> Metrics:
    """All of them, with their counts of faults added up. No other name may occur twice."""
    joined: Metrics = {}
    for name, x in (item for group in groups for item in group.items()):
        if name in joined and name not in _SUMMED:
            raise name_taken(name)
        joined[name] = joined[name] + x if name in joined else x
    return joined


def with_schedules(agent: BaseAgent, names: Iterable[str], metrics: Metrics) -> Metrics:
    """`metrics` and the scheduled hyperparameters: as `schedule/NAME` where the name is taken."""
    values = {
        f"schedule/{n}" if n in metrics or n in RESERVED or n.startswith("eval_") else n: (
            getattr(agent.hyperparams, n)
        )
        for n in names
        if n != "learning_rate"  # which is always reported
    }
    return join_metrics(metrics, values)


def name_taken(name: str) -> InputError:
    return InputError(
        f"A stage returns a metric {name!r}, but jppo or another stage already reports one of that "
        "name. Rename it."
    )
