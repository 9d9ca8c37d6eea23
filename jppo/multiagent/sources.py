"""Which source of rollouts and which stepper serve a model's environment."""

from jppo.envs.base import Env
from jppo.multiagent import teams, turns
from jppo.policy.model import Model
from jppo.policy.stepping import Stepper
from jppo.ppo.collect import collect, start_envs
from jppo.ppo.train import learn
from jppo.ppo.trainer import Source


def source_of(env: Env) -> Source:
    if env.team:
        return teams.source(teams.AtOnce)
    return turns.SOURCE if env.in_turns else Source(start_envs, collect, learn)


def stepper_of(model: Model) -> Stepper:
    env = model.env
    return (teams.AtOnce if env.team else turns.InTurns if env.in_turns else Stepper)(model)
