"""`make_trainer`: a config and the user's parts, checked and put together."""

import dataclasses
import functools
import math
from typing import Any

from jppo import algorithms
from jppo.base.errors import InputError
from jppo.base.types import AxisName
from jppo.checks.action_range import check_action_range
from jppo.checks.hyperparams import check_schedules, default_hyperparams
from jppo.checks.stages import checked
from jppo.config.config import Config
from jppo.config.schedules import with_annealing
from jppo.envs.agents import as_seen
from jppo.envs.base import Env
from jppo.envs.info import check_info
from jppo.envs.make import adapt_env
from jppo.envs.parameters import require_params
from jppo.envs.randomization import as_randomizer
from jppo.extending.algorithm import Algorithm, as_algorithm, costs_of, info_keys
from jppo.extending.combining import add_losses, combine
from jppo.extending.conditions import anew_each_rollout, with_conditions
from jppo.extending.parts import with_fields_of, with_parts_of
from jppo.extending.references import references_for
from jppo.extending.stages import stages_of
from jppo.multiagent import policies
from jppo.multiagent.fixed import source_with
from jppo.multiagent.sources import source_of
from jppo.players.lineup import player_of
from jppo.policy.model import Model, make_model
from jppo.policy.networks.replay import check_replay
from jppo.policy.optimizer import Optimizer, muon
from jppo.policy.parts import Parts
from jppo.ppo.stages import Stages
from jppo.ppo.trainer import Source, Trainer
from jppo.train import sharding


def algorithm_of(config: Config, given: Any) -> Algorithm:
    """Those that the config names and the argument `algorithm=`, in that order, as one."""
    named = algorithms.named(config.algorithm, config.algorithm_kwargs)
    return combine(*named, *([] if given is None else [as_algorithm(given)]))


def make_trainer(
    config: Config, parts: Parts, axis_name: AxisName = None, *, env: Env | None = None
) -> Trainer:
    """Raises for every mistake that shows without tracing an update. `env` is an adapted one."""
    algorithm = algorithm_of(config, parts.algorithm)
    config = with_fields_of(algorithm, config)
    env = env or adapt_env(config.env, config.env_kwargs, parts.env)
    check_info(env, info_keys(config, algorithm, ()))
    if algorithm.parts:
        parts = with_parts_of(algorithm, parts, as_seen(env, config.model))
    model = make_model(config.model, env, parts, tuple(algorithm.streams))
    model = model.replace(costs=costs_of(algorithm))
    check_replay(model.architecture, model.network)
    groups, fixed = policies.plan(config, model.env, parts.fixed)
    source = source_of(env)
    if fixed and not env.is_detached:
        source = source_with({i: player_of(x, model.env, i) for i, x in fixed.items()})
    stages_for = functools.partial(_stages_and_source, config, parts, algorithm, source)
    stages, source = stages_for(model, has_references=not groups)
    if (config.opponent_pool or 0) > config.num_envs:
        raise InputError(
            f"Each environment meets one snapshot, so opponent_pool={config.opponent_pool} needs "
            f"at least that many. Lower it, or raise num_envs={config.num_envs}."
        )

    make = muon if parts.optimizer is None and config.optimizer == "muon" else parts.optimizer
    optimizer, hyperparams = Optimizer(make, model.kernel), default_hyperparams(config, algorithm)
    unused = config.unused_fields() | model.unused
    if parts.optimizer is not None:
        unused |= {"adam_eps": "the default optimizer", "optimizer": "no argument optimizer="}
    config.refuse_changed({k: x for k, x in unused.items() if k not in algorithm.fields})
    if parts.optimizer and not optimizer.follows_rate(model.network, hyperparams):
        unused["learning_rate"] = need = "an optimizer= that uses the rate which it is given"
        config.refuse_changed({"adaptive_kl": need})
    check_action_range(config, model)
    check_schedules(hyperparams, config, algorithm, unused)

    is_automatic = axis_name is None and config.num_devices is None
    config = _with_choices(config, model, axis_name)
    is_split = axis_name is None and config.num_devices != 1
    trainer = Trainer(
        config=config,
        model=model,
        fast_model=model.fast,
        algorithm=algorithm,
        stages=stages,
        source=source,
        optimizer=optimizer,
        axis_name=sharding.AXIS if is_split else axis_name,
        chose_to_split=is_split and is_automatic,
        info_keys=info_keys(config, algorithm, model.env.reward_terms),
        schedules=with_annealing(config.schedules, config.anneal_lr),
        unused=unused,
        progress_per_step=1 / config.actual_timesteps,
    )

    def member(own: Model) -> Trainer:
        changes: dict[str, Any] = {"model": own, "fast_model": own.fast}
        return dataclasses.replace(trainer, **changes, stages=stages_for(own)[0])

    members = {name: member(model.of_agents(agents)) for name, agents in groups.items()}
    return policies.team_trainer(trainer, members, fixed) if members else trainer


def _stages_and_source(
    config: Config,
    parts: Parts,
    algorithm: Algorithm,
    source: Source,
    model: Model,
    has_references: bool = True,
) -> tuple[Stages, Source]:
    env, references = (
        model.env,
        references_for(algorithm.references, model) if has_references else {},
    )
    if config.recompute_advantages:
        algorithm = algorithm.replace(needs=(*algorithm.needs, "next_obs"))
    if (term := parts.extra_loss) is not None:
        if not callable(term):
            raise InputError("extra_loss must be a function of (params, minibatch, predictions).")
        own = Algorithm(extra_loss=lambda agent, *args: term(agent.params, *args))
        losses = [x.extra_loss for x in map(checked, (algorithm, own)) if x.extra_loss]
        algorithm = algorithm.replace(extra_loss=add_losses(*losses))
    stages = stages_of(algorithm, references)
    if algorithm.curriculum is not None:
        require_params(env, "the algorithm's stage curriculum")
    if config.reset_each_rollout:
        source = anew_each_rollout(source)
    if (randomize := as_randomizer(env, parts.randomize)) or algorithm.curriculum:
        return with_conditions(stages, source, algorithm.curriculum, randomize)
    return stages, source


def _with_choices(config: Config, model: Model, axis_name: AxisName) -> Config:
    """`config` with what jppo has chosen in place of each None."""
    chosen = ("normalize_obs", "memory", "critic_keys", "scale_actions", "agent_id")
    config = config._with_choices(**{name: getattr(model.config, name) for name in chosen})
    if config.init_std is None and not config.scale_actions:  # otherwise each element has its own
        config = config._with_choices(init_std=1.0)
    env, count = model.env, config.num_devices
    if axis_name is None:
        count = sharding.choose_devices(config, math.prod(env.actors))
    sizes = sharding.sizes_on(config, count or 1)
    sizes.check()
    return config._with_choices(
        num_devices=count,
        policies=policies.choose(config, env),
        finite_horizon=env.finite_horizon
        if config.finite_horizon is None
        else config.finite_horizon,
        chunk_length=sizes.chunk_length if model.has_memory else None,
    )
