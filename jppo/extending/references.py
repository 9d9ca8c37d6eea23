"""References, such as a teacher: policies or functions that see every step, and never act."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import AxisName, PyTree
from jppo.envs import spaces
from jppo.math.collectives import axis_index
from jppo.math.randomness import own_key, side_key
from jppo.math.trees import take
from jppo.players.base import Turn
from jppo.players.teaching import Teacher
from jppo.policy.acting import History, first_history, forward, replay_until
from jppo.policy.model import Model
from jppo.policy.networks.distributions import Distribution
from jppo.policy.policy import Policy
from jppo.policy.view import Metrics
from jppo.ppo.rollout import Rollout, breaks, replay_inputs
from jppo.ppo.stages import Stages
from jppo.ppo.state import State, with_collector
from jppo.ppo.trainer import Trainer


def references_for(given: Mapping[str, Any], model: Model) -> dict[str, Policy | Teacher]:
    """Each as it sees the columns of `model`. A side's learner gets that side's policy."""
    policies = {name: x for name, x in given.items() if isinstance(x, Policy)}
    _check(policies, model)
    agents, found = model.env.plays or range(model.env.num_agents), dict[str, Any]()
    for name, policy in policies.items():
        each = [policy.of_agent(agent) for agent in agents]
        if model.env.plays and len({x.model.env.plays for x in each}) > 1:
            raise InputError(
                f"The {name} has several policies for the agents of one. Give both the same "
                "policies."
            )
        own = each[0] if model.env.plays else policy
        found[name] = (
            own.replace(model=own.model.of_agents(model.env.plays)) if model.env.plays else own
        )
    return {name: found.get(name) or Teacher(x, model, name) for name, x in given.items()}


def _check(references: Mapping[str, Policy], model: Model) -> None:
    """Raise unless each of them gives distributions that those of `model` can be compared with."""
    for name, policy in references.items():
        theirs = policy.model
        for field in ("central_critic", "agent_id") if model.env.team and theirs.env.team else ():
            if (value := getattr(theirs.config, field)) != getattr(model.config, field):
                raise InputError(
                    f"The {name} has {field}={value}, and must get the same observations as this "
                    f"run. Set {field}={value}."
                )
        for side in ("observation_space", "action_space"):
            ours, other = (spaces.outline(getattr(m.env, side)) for m in (model, theirs))
            if ours != other:
                raise InputError(
                    f"The {side} of the {name} is {other}, but that of {model.env.name} is {ours}. "
                    "Both need the same environment. To give an actor fewer sensors, use actor_obs."
                )
        if theirs.network.has_own_distribution or model.network.has_own_distribution:
            raise InputError(
                f"With a {name}, both networks must return logits or (mean, log_std), and not a "
                "distribution object."
            )
        if not spaces.has_box(model.env.action_space):
            continue
        if (kind := theirs.box_kind) != model.box_kind:
            config = theirs.config
            raise InputError(
                f"The actions of the {name} have a {kind} distribution, so set action_distribution="
                f"{config.action_distribution!r} and squash_actions={config.squash_actions}."
            )
        bounds = [spaces.to_plain(m.env.action_space) for m in (model, theirs)]
        if model.is_squashed and bounds[0] != bounds[1]:
            raise InputError(
                f"The {name} stretches its actions to other bounds than {model.env.name} has. Give "
                "both the same env_kwargs."
            )


def with_references(stages: Stages, references: Mapping[str, Policy | Teacher]) -> Stages:
    """`stages`, whose rollouts have the distributions of the `references`."""

    def tracked(columns: int) -> dict[str, PyTree]:
        own = {
            name: x.first_states(columns)
            if isinstance(x, Teacher)
            else first_history(x.model, columns)
            for name, x in references.items()
            if isinstance(x, Teacher) or x.model.has_memory
        }
        return stages.tracked(columns) | ({"references": own} if own else {})

    def prepare(trainer: Trainer, state: State, raw: Rollout) -> tuple[State, Rollout, Metrics]:
        # Unless the rollout continues the collector's episodes, their memories start empty.
        before = state.collector.tracked.get("references", {}) if raw._continues else {}
        found, after = dict[str, Any](), dict[str, Any]()
        for name, policy in references.items():
            if isinstance(policy, Teacher):
                given = before.get(name), _turns(trainer, state, raw), breaks(raw)
                found[name], after[name] = policy.follow(*given, trainer.axis_name)
            else:
                found[name], after[name] = _follow(policy, before.get(name), raw, trainer.axis_name)
        if before:
            own = {"references": {name: after[name] for name in before}}
            state = with_collector(state, tracked=state.collector.tracked | own)
        return stages.prepare(trainer, state, raw.replace(references=found))

    return dataclasses.replace(stages, tracked=tracked, prepare=prepare)


def _turns(trainer: Trainer, state: State, rollout: Rollout) -> Turn:
    key = side_key(own_key(state.learner.key, axis_index(trainer.axis_name)), "players")
    keys = jax.random.bits(key, (*rollout.rewards.shape, 2), np.uint32)
    valid = rollout.terminated | True if rollout.valid is None else rollout.valid
    return Turn(obs=rollout.obs, reward=None, keys=keys, active=valid)


def _follow(
    policy: Policy, start: History | None, rollout: Rollout, axis_name: AxisName
) -> tuple[Distribution, History | None]:
    """The policy's distribution at each step, and its history after the last."""
    # In main memory, its arrays are tied to no device of the run that trained it.
    policy = jax.device_get(policy.replace(model=policy.model.fast, env_params=None))
    own = rollout.replace(history=take(start, None), _inputs=None)
    distribution, outputs = forward(policy, *replay_inputs(policy.model, own, axis_name))
    found, ends = distribution.last(rollout.rewards.shape), breaks(rollout)
    if start is None:
        return found, None
    if rollout._waiting is not None:
        taken = rollout.obs, rollout.actions, rollout.rewards
        return found, replay_until(policy, start, *taken, ended=ends, waiting=rollout._waiting)
    if start.last_action is not None:
        start = start.replace(last_action=take(rollout.actions, -1))
    history = start.observe(reward=rollout.rewards[-1], ended=ends[-1])
    return found, history.replace(carry=outputs.carry)
