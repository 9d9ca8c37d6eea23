"""From an `Algorithm` to the `Stages` that run. What it leaves out adds nothing to the program."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.types import PyTree, float_dtype
from jppo.checks.stages import check_same_on_all_devices, checked
from jppo.checks.states import hold_back_nan
from jppo.extending.algorithm import STAGES, Algorithm
from jppo.extending.references import with_references
from jppo.extending.streams import check_streams, for_each_stream, with_streams
from jppo.math.collectives import axis_index, psum, varying
from jppo.math.derivatives import one_seed_at_a_time
from jppo.math.randomness import as_key, side_key
from jppo.math.trees import select, stays_finite
from jppo.policy import acting
from jppo.policy.acting import Decision, History, Predictions
from jppo.policy.view import Metrics
from jppo.ppo import stages as ppo
from jppo.ppo.agent import Agent
from jppo.ppo.metrics import join_metrics
from jppo.ppo.minibatches import Minibatch
from jppo.ppo.rollout import Rollout, erase_padding
from jppo.ppo.stages import Loss, Stages
from jppo.ppo.state import State, with_collector, with_learner
from jppo.ppo.trainer import Trainer


def stages_of(algorithm: Algorithm, references: Mapping[str, Any]) -> Stages:
    """All but the curriculum, which `with_conditions` adds. `references_for` gives the latter."""
    own, stages = checked(algorithm), Stages(needs=frozenset(algorithm.needs))
    if not (own.streams or own.references or any(getattr(own, name) for name in STAGES)):
        return stages
    advantages = own.advantages or ppo.advantages
    stages = dataclasses.replace(
        stages,
        init=functools.partial(_init, own),
        act=functools.partial(_act, own.act) if own.act else stages.act,
        values=own.values and functools.partial(for_each_stream, own, own.values),
        prepare=functools.partial(_prepare, own),
        estimate=functools.partial(ppo.estimate, advantages),
        policy_loss=own.policy_loss or stages.policy_loss,
        value_loss=functools.partial(_value_loss, own.value_loss or stages.value_loss),
        entropy_bonus=own.entropy_bonus or stages.entropy_bonus,
        extra_loss=own.extra_loss,
        finish=functools.partial(_finish, own),
        in_full=True,
    )
    if references:
        stages = with_references(stages, references)
    return with_streams(stages, own, advantages) if own.streams else stages


def _init(algorithm: Algorithm, trainer: Trainer, state: State, key: jax.Array) -> State:
    if (stage := algorithm.init) is not None:
        extras = one_seed_at_a_time(
            lambda state, key: stage(trainer.agent(state), key), state, side_key(key, "algorithm")
        )
        state = with_learner(state, extras=extras)
    if algorithm.init_local is not None:
        key = jax.random.fold_in(side_key(key, "local"), axis_index(trainer.axis_name))
        state = with_collector(state, local=algorithm.init_local(trainer.agent(state), key))
    return _with_eval_params(algorithm, trainer, state)


def _act(
    stage: Callable[..., PyTree],
    agent: Agent,
    keys: jax.Array,
    obs: PyTree,
    history: History,
    local: PyTree,
    noise: PyTree,
) -> tuple[Decision, PyTree]:
    agent, shape = agent.replace(local=local), history.episode_start.shape
    policy, inputs = agent._policy, acting.step_inputs(obs, history)
    distribution, outputs = acting.forward(policy, history.carry, inputs)
    agent = dataclasses.replace(
        agent._over(shape, None),
        obs=obs,
        episode_start=history.episode_start,
        _env_index=agent.env_index[:: len(agent.env_index) // shape[0]],
        _replay=(history.carry, inputs, None),
    )
    predictions = acting.as_predictions(distribution, outputs, None, shape, in_full=True)
    actions, log_probs, local, extras = stage(agent, predictions, side_key(keys[0], "act"))
    decision = acting.as_decision(policy, history, outputs, actions, log_probs)
    return decision.replace(extras=extras), local


def _prepare(
    algorithm: Algorithm, trainer: Trainer, state: State, raw: Rollout
) -> tuple[State, Rollout, Metrics]:
    if algorithm.reset_optimizer is not None:
        agent, learner = trainer.agent(state), state.learner
        fresh = agent.optimizer_state(agent.params), jnp.ones_like(learner.lr_scale)
        kept = learner.opt_state, learner.lr_scale
        opt_state, lr_scale = select(
            _shared("reset_optimizer", algorithm.reset_optimizer, agent), fresh, kept
        )
        state = with_learner(state, opt_state=opt_state, lr_scale=lr_scale)
    if (stage := algorithm.prepare) is None:
        return state, check_streams(algorithm, raw), {}

    def run(agent: Agent, rollout: Rollout) -> tuple[Rollout, PyTree, Metrics]:
        key = side_key(as_key(state.learner.key), "algorithm")
        return stage(agent, rollout, jax.random.fold_in(key, axis_index(agent._axis_name)))

    agent = trainer.agent(state).with_steps(raw)
    rollout, after, metrics = run(agent, raw)
    if jax.tree.leaves(after.extras):
        check_same_on_all_devices("prepare", lambda *args: run(*args)[1].extras, agent, raw)
    rollout = erase_padding(check_streams(algorithm, rollout), raw.valid)
    extras, held = hold_back_nan(after.extras, agent.extras)
    metrics = join_metrics(_pooled(agent.with_steps(rollout), metrics), held)
    state = with_collector(state, local=varying(after.local, trainer.axis_name))
    return with_learner(state, extras=extras), rollout, metrics


def _value_loss(stage: Loss, agent: Agent, minibatch: Minibatch, predictions: Predictions) -> Any:
    return stage(agent, minibatch, predictions.replace(aux=predictions.critic_aux))


def _finish(
    algorithm: Algorithm, trainer: Trainer, state: State, rollout: Rollout, metrics: Metrics
) -> tuple[State, Metrics]:
    if algorithm.update is not None:
        state, own = _update(algorithm.update, trainer, state, rollout)
        metrics = join_metrics(metrics, own)
    if (stage := algorithm.finish) is not None:
        extras = _shared("finish", lambda agent: stage(agent, dict(metrics)), trainer.agent(state))
        extras, held = hold_back_nan(extras, state.learner.extras)
        state, metrics = with_learner(state, extras=extras), join_metrics(metrics, held)
    return _with_eval_params(algorithm, trainer, state), metrics


def _update(
    stage: Callable[..., tuple[Agent, Metrics]], trainer: Trainer, state: State, rollout: Rollout
) -> tuple[State, Metrics]:
    """If the weights would turn NaN or infinite, all that the devices share stays as it was."""

    def shared(agent: Agent) -> PyTree:
        return {"params": agent.params, "opt_state": agent.opt_state, "extras": agent.extras}

    before = trainer.agent(state).with_steps(rollout)
    key = side_key(as_key(state.learner.key), "update")
    after, metrics = stage(before, rollout, key)
    check_same_on_all_devices("update", lambda *x: shared(stage(*x, key)[0]), before, rollout)
    extras, held = hold_back_nan(after.extras, before.extras)
    is_finite = stays_finite(*((x.params, x.opt_state) for x in (before, after)))
    state = with_learner(
        state, **select(is_finite, shared(after) | {"extras": extras}, shared(before))
    )
    skipped = {"skipped_updates": (~is_finite).astype(jnp.int32)}
    metrics = join_metrics(_pooled(before, metrics), held, skipped)
    return with_collector(state, local=varying(after.local, trainer.axis_name)), metrics


def _with_eval_params(algorithm: Algorithm, trainer: Trainer, state: State) -> State:
    if (stage := algorithm.eval_params) is None:
        return state
    return with_learner(state, eval_params=_shared("eval_params", stage, trainer.agent(state)))


def _shared(name: str, stage: Callable[[Agent], PyTree], agent: Agent) -> PyTree:
    """What a stage that sees no steps returns for all devices."""
    found = stage(agent)
    check_same_on_all_devices(name, stage, agent)
    return found


def _pooled(agent: Agent, metrics: Metrics) -> Metrics:
    """Each as one number that is the same on every device."""
    parts = {n: agent._part_of_mean(jnp.asarray(x, float_dtype())) for n, x in metrics.items()}
    means = psum(parts, agent._axis_name) if parts else {}
    if "skipped_updates" in means:
        means["skipped_updates"] = jnp.round(means["skipped_updates"]).astype(jnp.int32)
    return means
