"""A policy for each side, or for any groups of agents that act at once.

They collect one rollout together, and each then learns from its own columns by the one `learn`. In
the state, what a policy has for itself is a dict by its name.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.config.config import Config
from jppo.envs.base import Env
from jppo.math.randomness import as_key, next_key
from jppo.math.trees import overlaid
from jppo.multiagent.networks import columns_of, gathered, joined, team_model
from jppo.players.lineup import as_player, by_agent
from jppo.policy.acting import Decision, History
from jppo.policy.learner import Learner
from jppo.policy.normalization import Statistics
from jppo.policy.policy import Policy
from jppo.policy.view import Metrics
from jppo.ppo import normalize
from jppo.ppo import train as ppo
from jppo.ppo.agent import Agent
from jppo.ppo.metrics import join_metrics
from jppo.ppo.rollout import Rollout
from jppo.ppo.stages import Stages, sample
from jppo.ppo.state import State, with_collector, with_learner
from jppo.ppo.trainer import Trainer

SHARED, SIDES = "shared", "sides"
_OWN = ("params", "opt_state", "lr_scale", "extras", "eval_params")
Groups = dict[str, tuple[int, ...]]


def choose(config: Config, env: Env) -> Any:
    """What `config.policies` comes to."""
    if config.policies is None and env.team:
        return SIDES if env.team.sides else SHARED
    return config.policies


def plan(
    config: Config, env: Env, given: Mapping[str, Any] | None
) -> tuple[Groups, dict[int, Any]]:
    """The agents of each policy that learns, and who plays for the others. Both may be empty."""
    how, team = choose(config, env), env.team
    if how in (None, SHARED) and not given:
        return {}, {}
    if team is None:
        raise InputError(
            f"{'fixed' if given else 'policies'} is for agents that act at once, and {env.name} "
            f"has none.{' In a game of turns, one policy plays every seat.' * env.in_turns}"
        )
    groups = _groups(how, env)
    fixed = by_agent(given or {}, env, groups, "fixed")
    fixed = {agent: as_player(x, "Each of fixed") for agent, x in fixed.items()}
    learning = {name: tuple(i for i in own if i not in fixed) for name, own in groups.items()}
    if left := {*range(len(team))}.difference(fixed, *groups.values()):
        raise InputError(
            f"policies has none for {team.names[min(left)]}. Add it to one, or to fixed."
        )
    if not any(learning.values()):
        raise InputError("Every agent is fixed, so none would learn. jppo.evaluate plays them.")
    for agents in team.sharing if team.pays_absent else ():
        if 0 < len(fixed.keys() & agents) < len(agents):
            raise InputError(
                f"In {env.name} an agent that is out takes its value from those whose reward it "
                "shares, but a fixed one has no critic. Fix all of a side, or none of it."
            )
    return {name: agents for name, agents in learning.items() if agents}, fixed


def _groups(how: Any, env: Env) -> Groups:
    assert env.team is not None
    team = env.team
    if how == SIDES and not team.sides:
        raise InputError(f"policies='sides' needs sides, and {env.name} declares no agent_sides.")
    if isinstance(how, str):
        each: Groups = {name: (i,) for i, name in enumerate(team.names)}
        return {SHARED: {SHARED: tuple(range(len(team)))}, SIDES: team.sides}.get(how, each)
    listed = [name for names in how.values() for name in names]
    if len(set(listed)) < len(listed):
        raise InputError(f"policies names {max(listed, key=listed.count)} twice.")
    owners = by_agent({x: name for name, own in how.items() for x in own}, env, {}, "policies")
    return {name: tuple(i for i in sorted(owners) if owners[i] == name) for name in how}


@dataclass(frozen=True, kw_only=True, eq=False)
class TeamTrainer(Trainer):
    """`members` are the trainers of the policies, each of which knows only its own agents."""

    members: Mapping[str, Trainer]

    def member(self, name: str) -> Trainer:
        now = {"axis_name": self.axis_name, "progress_per_step": self.progress_per_step}
        return dataclasses.replace(self.members[name], **now)  # type: ignore[arg-type]

    def agent(self, state: State) -> Agent:
        each = {name: self.member(name).agent(_state_of(state, name)) for name in self.members}
        acting = {name: dataclasses.replace(x, _local=None) for name, x in each.items()}
        return dataclasses.replace(
            next(iter(each.values())),
            opt_state=None,
            _weights=joined(self.fast_model, {name: x._policy for name, x in each.items()}),
            _stages=self.stages,
            _extras=None if self.stages.act is sample else acting,
            _local=state.collector.local,
        )

    def policy(self, learner: Learner) -> Policy:
        each = {name: self.member(name).policy(_learner_of(learner, name)) for name in self.members}
        return joined(self.model, each)


def team_trainer(
    whole: Trainer, members: Mapping[str, Trainer], fixed: Mapping[int, Any]
) -> Trainer:
    """`whole` is the trainer of one policy that all agents would share."""
    policies: Any = {name: x.model.env.plays for name, x in members.items()}
    model, first = team_model(whole.model, policies, fixed), next(iter(members))

    def env(trainer: TeamTrainer, state: State, index: Any) -> Env:
        own = trainer.member(first)
        return own.stages.env(own, _state_of(state, first), index).replace(plays=None)

    def tracked(columns: int) -> dict[str, PyTree]:
        each = {
            k: x.stages.tracked(len(columns_of(x.model).among(columns))) for k, x in members.items()
        }
        return {"policies": each}

    stages = Stages(
        init=_init,
        tracked=tracked,
        env=env,
        act=sample if whole.stages.act is sample else _act,
        needs=whole.stages.needs,
        endless=whole.stages.endless,
        in_full=whole.stages.in_full,
    )
    own: dict[str, Any] = {"model": model, "fast_model": model.fast, "stages": stages}
    own["source"] = dataclasses.replace(whole.source, learn=learn)
    return TeamTrainer(**vars(whole) | own, members=members)


def _init(trainer: TeamTrainer, state: State, key: jax.Array) -> State:
    """The core has made each policy's weights, and any `statistics.policies` are another run's."""
    learner, states = state.learner, {}
    for i, name in enumerate(trainer.members):
        member, params = trainer.member(name), learner.params[name]
        given = (learner.statistics.policies or {}).get(name)
        own = learner.replace(
            params=params,
            opt_state=trainer.optimizer.init(params, learner.hyperparams),
            statistics=overlaid(given, normalize.empty_statistics(member)),
        )
        states[name] = member.stages.init(
            member, state.replace(learner=own), jax.random.fold_in(key, i)
        )
    return _with_states(state, states)


def _act(
    agent: Agent, keys: jax.Array, obs: PyTree, history: History, local: PyTree, noise: PyTree
) -> tuple[Decision, PyTree]:
    """Each policy's stage `act`."""
    decisions, after = [], {}
    for i, (name, member) in enumerate(agent._extras.items()):
        own = columns_of(member._weights.model)
        own_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, i)
        given = *own.of((obs, history)), (local or {}).get(name), own.of(noise)
        decision, after[name] = member._stages.act(member, own_keys, *given)
        decisions.append((own, decision))
    return gathered(decisions, len(history.episode_start)), local and after


def learn(trainer: Trainer, state: State, rollout: Rollout) -> tuple[State, Metrics]:
    """Each metric is a mean over the policies, or a count of all, and each has it as `/NAME`."""
    assert isinstance(trainer, TeamTrainer)
    states, found, totals, key = {}, {}, state.collector.totals, state.learner.key
    for i, name in enumerate(trainer.members):
        member, own = trainer.member(name), columns_of(trainer.member(name).model)
        before = with_collector(_state_of(state, name), totals=own.of(totals))
        before = with_learner(before, key=jax.random.key_data(jax.random.fold_in(as_key(key), i)))
        steps = own.of(rollout.replace(_sums={}), 1).replace(_sums=rollout._sums)
        states[name], found[name] = ppo.learn(member, before, steps)
        totals = own.put(totals, states[name].collector.totals)
    tracked = {"policies": {name: x.collector.tracked for name, x in states.items()}}
    state = with_collector(state, totals=totals, tracked=state.collector.tracked | tracked)
    state = with_learner(state, key=next_key(key), steps=states[name].learner.steps)

    common, apart = dict[str, Any](), dict[str, Any]()
    for metric, x in found[name].items():
        each = jnp.stack([own[metric] for own in found.values()])
        is_scheduled = metric.removeprefix("schedule/") in {*trainer.schedules} - {"learning_rate"}
        if metric in rollout._sums or metric.startswith("limit/") or is_scheduled:
            common[metric] = x
        elif jnp.issubdtype(x.dtype, jnp.integer):
            common[metric] = each.sum(dtype=x.dtype)
        else:
            common[metric] = each.mean()
            apart |= {f"{metric}/{name}": own[metric] for name, own in found.items()}
    return _with_states(state, states), join_metrics(common, apart)


def _learner_of(learner: Learner, name: str) -> Learner:
    assert learner.statistics.policies is not None
    own = {field: (getattr(learner, field) or {}).get(name) for field in _OWN}
    return learner.replace(**own, statistics=learner.statistics.policies[name])


def _state_of(state: State, name: str) -> State:
    collector = state.collector
    tracked = (collector.tracked or {}).get("policies", {}).get(name, {})
    own = collector.replace(local=(collector.local or {}).get(name), tracked=tracked)
    return State(learner=_learner_of(state.learner, name), collector=own)


def _with_states(state: State, states: Mapping[str, State]) -> State:
    def by_name(field: str, half: str = "learner") -> PyTree:
        each = {name: getattr(getattr(x, half), field) for name, x in states.items()}
        return None if all(x is None for x in each.values()) else each

    statistics = Statistics(obs=None, policies=by_name("statistics"))
    state = with_learner(state, **{field: by_name(field) for field in _OWN}, statistics=statistics)
    return with_collector(state, local=by_name("local", "collector"))
