"""The score under the defaults when a task's observations and rewards are in other units."""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces

import jppo
from benchmarks.options import make_parser
from benchmarks.results import Table
from benchmarks.untuned.applied import Step, reals
from benchmarks.untuned.tasks import TASKS

# Float32 holds seven digits, so a shift can't be much more than 1e4 times a number's spread.
UNITS = {
    "as it is": (1, 0, 1),
    "small": (1e-3, 0, 1e-3),
    "large": (1e6, 0, 1e6),
    "shifted": (1e3, 1e6, 1),
}
# Battery has a meter that drifts, Office a constant, and Pump a rare flag and a tiny number.
NAMES = ("MountainCar-v0", "Battery", "Office", "Pump", "Forage")
SEEDS = 4
TABLE = Table(
    "defaults_units",
    "Task | As it is | Both times 0.001 | Both times 1,000,000 | Observations times 1,000 plus 1M",
    "Means with the observations and the rewards in other units.",
)


class OtherUnits:
    """Its parameters scale and then shift the observations, and scale the rewards.

    The score stays in the task's own unit, as the info's `reward`.
    """

    default_params = {"scale": 1.0, "shift": 0.0, "pay": 1.0}  # noqa: RUF012

    def __init__(self, env: Any) -> None:
        self.env, self.action_space = env, env.action_space
        self.own = [env.default_params] if hasattr(env, "default_params") else []
        self.max_episode_steps = getattr(env, "max_episode_steps", None)
        space = env.observation_space
        if isinstance(space, spaces.Dict):
            self.observation_space = spaces.Dict({k: reals(*x.shape) for k, x in space.items()})
        else:
            self.observation_space = reals(*space.shape)

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, *self.own)
        return self._shown(obs, params), state

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> Step:
        obs, state, reward, *ends, _ = self.env.step(key, state, action, *self.own)
        return self._shown(obs, params), state, params["pay"] * reward, *ends, {"reward": reward}

    def _shown(self, obs: Any, params: Any) -> Any:
        return jax.tree.map(lambda x: params["scale"] * x + params["shift"], obs)


def main() -> None:
    args = make_parser(__doc__, NAMES).parse_args()
    jppo.setup()
    names = ("env.scale", "env.shift", "env.pay")
    settings = [dict(zip(names, map(float, x), strict=True)) for x in UNITS.values()]
    for task in (TASKS[name] for name in args.names):
        env = OtherUnits(jppo.make_env(task.env) if isinstance(task.env, str) else task.env)
        config = jppo.Config(total_timesteps=task.steps, info_keys="reward:sum")
        result = jppo.run_sweep(config, settings, seeds=SEEDS, env=env, progress=False)
        scores = jppo.summarize(result, metric="episode_sum/reward", last=0.1).scores
        TABLE.add(task.name, *np.reshape(scores, (len(UNITS), SEEDS)).mean(axis=1))


if __name__ == "__main__":
    main()
