"""The suite. The defaults and `diagnose`'s thresholds are chosen without the tasks `SET_ASIDE`."""

from dataclasses import dataclass
from typing import Any

from benchmarks.untuned import applied
from benchmarks.untuned.forage import Forage


@dataclass(frozen=True)
class Task:
    """`poor` and `good` are the returns that count as 0 and as 1.

    `poor` is that of random play, or of doing nothing where that is better. `good` is that of an
    applied problem's rule, and otherwise about that of a solved task.
    """

    env: Any
    steps: int
    poor: float
    good: float

    @property
    def name(self) -> str:
        """As in a table of `load_runs`."""
        env = self.env
        return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)

    @property
    def is_python(self) -> bool:
        return isinstance(self.env, type) or self.name.startswith("gymnasium/")

    @property
    def setting(self) -> dict[str, Any]:
        return {"env": self.env, "total_timesteps": self.steps}


TUNING = (
    Task("CartPole-v1", 60_000, 22, 500),
    Task("MountainCar-v0", 300_000, -200, -105),
    Task("MountainCarContinuous-v0", 300_000, -50, 94),
    Task("Pendulum-v1", 300_000, -1230, -150),
    Task("Reacher-misc", 300_000, 16.6, 42),
    Task("Swimmer-misc", 150_000, 73, 300),
    Task("Catch-bsuite", 30_000, -0.6, 1),
    Task("FourRooms-misc", 60_000, 0.46, 1),
    Task("DiscountingChain-bsuite", 150_000, 1.02, 1.1),
    Task("PointRobot-misc", 100_000, 0.33, 5),
    Task(Forage(), 60_000, 0.6, 9.5),
    Task(applied.Battery(), 150_000, 0, 197),
    Task(applied.Inventory(), 150_000, 0, 259_800),
    Task(applied.Office(), 150_000, 18, 426),
    Task(applied.Loading(), 150_000, 24_200, 35_700),
    Task(applied.Pump(), 150_000, 0, 66_400),
    Task("gymnasium/FrozenLake-v1", 40_000, 0.014, 0.74),
)
SET_ASIDE = (
    Task("Acrobot-v1", 100_000, -499, -80),
    Task("DeepSea-bsuite", 60_000, 0, 0.99),
    Task("SpaceInvaders-MinAtar", 100_000, 4, 100),
    Task(applied.Reservoir(), 150_000, 8.27e6, 1.504e7),
    Task(applied.Tickets(), 150_000, 113_000, 228_700),
    Task(applied.Routing, 100_000, 0.0387, 0.0572),
    Task("gymnasium/LunarLander-v3", 150_000, -190, 200),
    Task("gymnasium/InvertedDoublePendulum-v5", 100_000, 50, 9350),
)
TASKS = {task.name: task for task in (*TUNING, *SET_ASIDE)}
