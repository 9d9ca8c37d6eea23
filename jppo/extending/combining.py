"""`combine`: several algorithms as one."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.checks.stages import checked
from jppo.extending.algorithm import Algorithm, as_algorithm
from jppo.extending.parts import parts_of
from jppo.policy.acting import Predictions
from jppo.policy.view import Metrics, split_metrics
from jppo.ppo import stages as ppo
from jppo.ppo.agent import Agent
from jppo.ppo.metrics import join_metrics
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.rollout import Rollout

_GRAD_NORM = re.compile(r"^(prepare|update)/grad_norm(?=/|$)")
_EXCLUSIVE = (
    *("act", "values", "reset_optimizer", "advantages"),
    *("policy_loss", "value_loss", "entropy_bonus", "eval_params"),
)


def combine(*algorithms: Algorithm) -> Algorithm:
    """One algorithm that does what each of `algorithms` does.

    Their hyperparameters, needs, streams, references, fields and parts are joined. Their
    `curriculum`, `prepare`, `update` and `finish` stages run in order, and their `extra_loss`
    stages are added. Each other stage may come from only one of them.

    Each stage sees only its own `agent.extras` and `agent.local`, and the state holds a tuple of
    them. If several stages set `rollout.extras`, those must be dicts with different keys, which are
    merged. The metric `prepare/grad_norm` of the i-th algorithm becomes `prepare/grad_norm/i`, and
    likewise for `update`.
    """
    given = [as_algorithm(algorithm) for algorithm in algorithms]
    if len(given) < 2:
        return given[0] if given else Algorithm()
    members = [checked(member) for member in given]
    names = [member.name or f"number {i + 1}" for i, member in enumerate(members)]

    def each(name: str) -> dict[int, Callable[..., Any]]:
        """That stage of each member that has one of its own, by the member's index."""
        own = (
            i for i, x in enumerate(given) if getattr(x, name) not in (None, vars(ppo).get(name))
        )
        return {i: _as_member(getattr(members[i], name), i) for i in own}

    def first(name: str, agent: Agent, key: jax.Array) -> PyTree:
        stages, keys = each(name), jax.random.split(key, len(members))
        return tuple(stages[i](agent, key) if i in stages else None for i, key in enumerate(keys))

    def curriculum(agent: Agent, key: jax.Array, params: PyTree) -> PyTree:
        for i, stage in each("curriculum").items():
            params = stage(agent, jax.random.fold_in(key, i), params)
        return params

    def act(agent: Agent, predictions: Predictions, key: jax.Array) -> PyTree:
        [(i, stage)] = each("act").items()
        actions, log_probs, own, extras = stage(agent, predictions, key)
        local = agent.local and (*agent.local[:i], own, *agent.local[i + 1 :])
        return actions, log_probs, local, extras

    def prepare(agent: Agent, rollout: Rollout, key: jax.Array) -> tuple[Rollout, PyTree, Metrics]:
        metrics, raw = dict[str, jax.Array](), rollout
        for i, stage in each("prepare").items():
            after, member, own = stage(agent, rollout, jax.random.fold_in(key, i))
            rollout, metrics = _keep_both(raw, rollout, after), _with_those_of(i, own, metrics)
            agent = dataclasses.replace(member, _member=agent._member).with_steps(rollout)
        return rollout, agent, metrics

    def extra_loss(agent: Agent, minibatch: Minibatch, predictions: Predictions) -> PyTree:
        return add_losses(*each("extra_loss").values())(agent, minibatch, predictions)

    def update(agent: Agent, rollout: Rollout, key: jax.Array) -> tuple[Agent, Metrics]:
        metrics: Metrics = {}
        for i, stage in each("update").items():
            after, own = stage(agent, rollout, jax.random.fold_in(key, i))
            agent = dataclasses.replace(after, _member=agent._member)
            metrics = _with_those_of(i, own, metrics)
        return agent, metrics

    def finish(agent: Agent, metrics: Metrics) -> PyTree:
        stages = each("finish")
        return tuple(
            stages[i](agent, metrics) if i in stages else x for i, x in enumerate(agent.extras)
        )

    def parts(*spaces: PyTree) -> dict[str, Any]:
        return _join("part", names, [parts_of(member, *spaces) for member in members])

    exclusive = [{x: each(x)[i] for x in _EXCLUSIVE if i in each(x)} for i in range(len(members))]
    shared = (curriculum, act, prepare, extra_loss, update, finish)
    stages = _join("stage", names, exclusive)
    stages.update({f.__name__: f for f in shared if each(f.__name__)})
    if each("init_local"):
        stages["init_local"] = lambda agent, key: first("init_local", agent, key)
    streams = [
        {name: dataclasses.replace(s, mix=_as_member(s.mix, i)) for name, s in m.streams.items()}
        for i, m in enumerate(members)
    ]
    return Algorithm(
        name="+".join(member.name or "unnamed" for member in members),
        hyperparams=_join("hyperparameter", names, [member.hyperparams for member in members]),
        ranges={name: bounds for member in members for name, bounds in member.ranges.items()},
        needs=[need for member in members for need in member.needs],
        streams=_join("stream", names, streams),
        references=_join("reference", names, [member.references for member in members]),
        fields=_join("field", names, [member.fields for member in members]),
        parts=parts if any(member.parts for member in members) else {},
        init=lambda agent, key: first("init", agent, key),
        **stages,
    )


def add_losses(*stages: ppo.Loss) -> ppo.Loss:
    def total(agent: Agent, minibatch: Minibatch, predictions: Predictions) -> PyTree:
        found = [split_metrics(stage(agent, minibatch, predictions)) for stage in stages]
        return sum(loss for loss, _ in found), join_metrics(*(metrics for _, metrics in found))

    return total


def _as_member(stage: Callable[..., Any], index: int) -> Callable[..., Any]:
    def run(agent: Agent, *args: Any) -> Any:
        return stage(dataclasses.replace(agent, _member=(*agent._member, index)), *args)

    return run


def _with_those_of(index: int, own: Metrics, metrics: Metrics) -> Metrics:
    return join_metrics(metrics, {_GRAD_NORM.sub(rf"\g<0>/{index}", n): x for n, x in own.items()})


def _join(kind: str, names: Sequence[str], mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    joined, owners = dict[str, Any](), dict[str, str]()
    for name, mapping in zip(names, mappings, strict=True):
        for key in sorted(joined.keys() & mapping.keys()):
            if kind != "field" or mapping[key] != joined[key]:
                raise InputError(
                    f"These algorithms can't be combined, since two of them have a {kind} {key}: "
                    f"{owners[key]} and {name}."
                )
        joined |= mapping
        owners |= dict.fromkeys(mapping, name)
    return joined


def _keep_both(given: Rollout, before: Rollout, after: Rollout) -> Rollout:
    """`after`, without losing what an earlier algorithm put into the `given` rollout."""
    extras = after.extras
    if isinstance(before.extras, dict) and isinstance(extras, dict):
        for key in (before.extras.keys() & extras.keys()) - set(given.extras or ()):
            old, new = (list(map(id, jax.tree.leaves(x[key]))) for x in (before.extras, extras))
            if old != new:
                raise InputError(
                    f"The prepare stages of two combined algorithms both set rollout.extras"
                    f"[{key!r}], so the first would read the second's. Give each a key of its own."
                )
        extras = before.extras | extras
    elif before.extras is not None and extras is not before.extras:
        raise InputError(
            "A prepare stage of combined algorithms replaced the rollout.extras that were there "
            "before it. Make them dicts with different keys, which are then joined."
        )
    stream_rewards = {**before.stream_rewards, **after.stream_rewards}
    return after.replace(extras=extras, stream_rewards=stream_rewards)
