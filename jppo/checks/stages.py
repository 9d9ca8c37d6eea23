"""Wrapping each stage of an `Algorithm` in a check of what it returns."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.nodes import describe
from jppo.base.types import PyTree, float_dtype
from jppo.checks.rollouts import check_steps
from jppo.checks.states import as_arrays, as_columns, like_before
from jppo.math.trees import shapes_of, take
from jppo.policy.acting import Predictions
from jppo.policy.view import Metrics, split_metrics
from jppo.ppo.agent import Agent
from jppo.ppo.metrics import RESERVED, join_metrics, name_taken
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.rollout import Rollout

if TYPE_CHECKING:
    from jppo.extending.algorithm import Algorithm

_LOSSES = ("policy_loss", "value_loss", "entropy_bonus", "extra_loss")
_TRIAL_AXIS = "jppo_trial"
_DIFFERENCES = {
    "prepare": "extras that differ from device to device, since each has its own part of the "
    "rollout and its own key. Reduce over steps with agent.mean and agent.minimize, and keep a key "
    "for the extras in the extras. Or set num_devices=1.",
    "update": "params, an opt_state or extras that differ from device to device, since each has "
    "its own part of the rollout and of local. Reduce over steps with agent.mean and "
    "agent.minimize. Or set num_devices=1.",
}
_OF_LOCAL = (
    "values that differ from device to device, since each has its own part of local. Pool them "
    "into the extras in the stage update, with agent.mean. Or set num_devices=1."
)


def checked(algorithm: "Algorithm") -> "Algorithm":
    """`algorithm`, whose stages return what they should in canonical dtypes, or raise an error."""

    def with_check(name: str, stage: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            try:
                return _CHECKS[name](stage(*args), *args)
            except Exception as error:
                _explain(error, name, algorithm.name)
                raise

        return run

    own = {name: stage for name in _CHECKS if (stage := getattr(algorithm, name))}
    return algorithm.replace(**{name: with_check(name, stage) for name, stage in own.items()})


def _explain(error: Exception, stage: str, algorithm: str | None) -> None:
    if any(note.startswith("This happened") for note in getattr(error, "__notes__", ())):
        return
    if algorithm or not isinstance(error, InputError) or f"stage {stage}" not in str(error):
        error.add_note(f"This happened in the algorithm's stage {stage}.")
    if algorithm:
        error.add_note(f"The algorithm is {algorithm}.")
    if "NoneType" in str(error) and not isinstance(error, InputError):
        error.add_note("next_obs and distribution are None unless its needs= names them.")


def _init(found: Any, *_: Any) -> PyTree:
    return as_arrays("init", "extras", found)


def _init_local(found: Any, agent: Agent, _: Any) -> PyTree:
    return as_columns("init_local", "local", found, len(agent.env_index))


def _reset_optimizer(found: Any, _: Any) -> jax.Array:
    if _shape(found) != ():
        raise misfit("reset_optimizer", "one flag", found)
    return jnp.asarray(found, bool)


def _act(found: Any, agent: Agent, predictions: Predictions, _: Any) -> PyTree:
    like, count = agent.example_actions, len(predictions.values)
    shapes = jax.tree.map(lambda x: [count, *x.shape[1:]], like), [count]
    if (
        not (_is_tuple(found, 3) or _is_tuple(found, 4))
        or tuple(map(shapes_of, found[:2])) != shapes
    ):
        expected = f"(actions, log_probs, local), with the shapes {shapes[0]} and [B] = [{count}]"
        raise misfit("act", expected, found)

    def cast(x: jax.Array, like: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(like.dtype, jnp.floating):
            raise misfit("act", "whole numbers for a discrete action", found)
        return jnp.asarray(x, like.dtype)

    local = like_before("act", "local", found[2], agent.local)
    extras = as_columns("act", "extras", found[3] if found[3:] else None, count)
    return jax.tree.map(cast, found[0], like), jnp.asarray(found[1], float_dtype()), local, extras


def _values(found: Any, _: Any, predictions: Predictions) -> jax.Array:
    if _shape(found) != (shape := predictions.values.shape):
        raise misfit("values", f"one value for each step, of the shape {list(shape)}", found)
    return jnp.asarray(found, float_dtype())


def _prepare(found: Any, agent: Agent, rollout: Rollout, _: Any) -> PyTree:
    is_triple = _is_tuple(found, 3) and isinstance(found[0], Rollout)
    if not (is_triple and isinstance(found[2], Mapping | None)):
        raise misfit("prepare", "(rollout, extras, metrics), with the metrics in a dict", found)
    after = found[1] if isinstance(found[1], Agent) else agent.replace(extras=found[1])
    weights = (jax.tree.leaves((x.params, x.opt_state)) for x in (after, agent))
    if any(map(operator.is_not, *weights)):
        raise InputError("The stage prepare may replace only extras and local. Use update.")
    prepared = check_steps(found[0], "The stage prepare returned a rollout whose ", rollout)
    return prepared, _like("prepare", after, agent), _of_steps("prepare", found[2], rollout)


def _advantages(found: Any, _: Any, rollout: Rollout) -> PyTree:
    shape = rollout.rewards.shape
    if not _is_tuple(found, 2) or [_shape(x) for x in found] != [shape, shape]:
        expected = f"(advantages, targets), each of the shape [T, B] = {list(shape)}"
        raise misfit("advantages", expected, found)
    return tuple(jnp.asarray(x, float_dtype()) for x in found)


def _loss(stage: str, found: Any, _: Any, minibatch: Minibatch, __: Any) -> PyTree:
    (each, metrics), like = split_metrics(found), minibatch.targets
    if stage in ("entropy_bonus", "extra_loss"):
        each = _per_sample(stage, each, like)
    if _shape(each) != like.shape:
        expected = (
            f"a loss for each sample, of the shape [N] = {list(like.shape)}, or a pair (loss, "
            "metrics). jppo takes the mean itself, to leave padding out"
        )
        raise misfit(stage, expected, found)
    if stage in metrics:
        raise name_taken(stage)
    return jnp.asarray(each, float_dtype()), {
        name: _per_sample(f"The metric {name!r} of the stage {stage}", x, like)
        for name, x in named(stage, metrics).items()
    }


def _update(found: Any, agent: Agent, rollout: Rollout, _: Any) -> PyTree:
    is_pair = _is_tuple(found, 2) and isinstance(found[0], Agent)
    if not (is_pair and isinstance(found[1], Mapping | None)):
        expected = "(agent, metrics), with agent.replace(...) and the metrics in a dict"
        raise misfit("update", expected, found)
    return _like("update", found[0], agent), _of_steps("update", found[1], rollout)


def _like(stage: str, after: Agent, before: Agent) -> Agent:
    names = ("extras", "local", *(("params", "opt_state") if stage == "update" else ()))
    return before.replace(
        **{x: like_before(stage, x, getattr(after, x), getattr(before, x)) for x in names}
    )


def _finish(found: Any, agent: Agent, _: Any) -> PyTree:
    return like_before("finish", "extras", found, agent.extras)


def _eval_params(found: Any, agent: Agent) -> PyTree:
    return like_before("eval_params", "params", found, agent.params)


_CHECKS: dict[str, Callable[..., Any]] = {
    "init": _init,
    "init_local": _init_local,
    "reset_optimizer": _reset_optimizer,
    "act": _act,
    "values": _values,
    "prepare": _prepare,
    "advantages": _advantages,
    **{x: functools.partial(_loss, x) for x in _LOSSES},
    "update": _update,
    "finish": _finish,
    "eval_params": _eval_params,
}


def check_same_on_all_devices(
    stage: str, shared_of: Callable[..., PyTree], agent: Agent, *rollout: Rollout
) -> None:
    """Raise if `shared_of(agent, *rollout)` depends on what is this device's own.

    The devices would then drift apart. A trial under `vmap`, with its axis in place of theirs,
    shows what depends on it. Under `check_vma=True`, JAX checks this itself.
    """
    own = jax.tree.leaves((agent.local, rollout))
    if (
        agent._axis_name is None
        or not own
        or any(jax.typeof(x).manual_axis_type.varying for x in own)
    ):
        return

    def trial(local: PyTree, *rollout: Rollout) -> PyTree:
        one = dataclasses.replace(agent, _axis_name=_TRIAL_AXIS, _local=local)
        return shared_of(one.with_steps(*rollout) if rollout else one, *rollout)

    try:
        over_devices = jax.vmap(trial, out_axes=None, axis_name=_TRIAL_AXIS)
        jax.eval_shape(over_devices, *take((agent.local, *rollout), None))
    except ValueError as error:
        if "out_axes" not in str(error):
            raise
        raise InputError(
            f"The stage {stage} returned {_DIFFERENCES.get(stage, _OF_LOCAL)}"
        ) from None


def misfit(stage: str, expected: str, found: Any) -> InputError:
    parts = found if isinstance(found, tuple | list) else [found]
    shown = ", ".join(describe(x) if hasattr(x, "dtype") else type(x).__name__ for x in parts)
    return InputError(f"The stage {stage} must return {expected}. It returned ({shown}).")


def named(stage: str, metrics: Mapping[Any, Any], *, may_skip: bool = False) -> Metrics:
    """A stage's `metrics`, if their names are free. One that `may_skip` steps can count them."""
    for name in metrics:
        if not isinstance(name, str):
            raise InputError(f"The stage {stage} must name its metrics by text; got {name!r}.")
        if name in RESERVED and not (may_skip and name == "skipped_updates"):
            raise name_taken(name)
    return dict(metrics)


def _of_steps(stage: str, metrics: Mapping[Any, Any] | None, rollout: Rollout) -> Metrics:
    """The metrics of a stage that sees `rollout`. The `grad_norm` of `minimize` is not PPO's."""
    metrics, shape = named(stage, metrics or {}, may_skip=True), rollout.rewards.shape
    for name, x in metrics.items():
        if _shape(x) not in ((), shape):
            raise InputError(
                f"The metric {name!r} of the stage {stage} must be one number, or one for each "
                f"step, [T, B] = {list(shape)}; got {describe(x)}."
            )
    norm = {f"{stage}/grad_norm": metrics.pop("grad_norm")} if "grad_norm" in metrics else {}
    return join_metrics(metrics, norm)


def _per_sample(what: str, x: Any, like: jax.Array) -> jax.Array:
    if _shape(x) not in ((), like.shape):
        raise InputError(
            f"{what} must be one number, or one for each of the {len(like)} samples; got "
            f"{describe(x)}."
        )
    return jnp.broadcast_to(x, like.shape).astype(like.dtype)


def _is_tuple(x: Any, length: int) -> bool:
    return isinstance(x, tuple | list) and len(x) == length


def _shape(x: Any) -> tuple[int, ...] | None:
    return getattr(x, "shape", () if isinstance(x, float | int) else None)
