"""What one update hands to the next."""

import jax

from jppo.agent.history import History
from jppo.agent.learner import Learner
from jppo.core.nodes import Node
from jppo.core.types import PyTree
from jppo.train.rollout import Rollout, Totals


class Collector(Node):
    """The half of the state that is split over devices: every leaf is `[num_envs, ...]`.

    Each environment has its own key, so its random numbers don't depend on the device it is on.
    `stream_totals` are like `totals`, for the algorithm's further reward streams. `info_sums` are
    the episode's sums so far, for the `info_keys` that end in ":sum". `reference_histories` are
    those of the algorithm's reference policies that have a memory.
    """

    env_state: PyTree
    obs: PyTree
    history: History
    totals: Totals
    key: jax.Array
    stream_totals: dict[str, Totals] | None = None
    info_sums: dict[str, jax.Array] | None = None
    reference_histories: dict[str, History] | None = None


class State(Node):
    """Everything that training needs to go on. The parameters are `state.learner.params`."""

    learner: Learner
    collector: Collector

    def continues_in(self, rollout: Rollout) -> bool:
        """Whether `rollout` is the collector's, so that running sums and memories go on."""
        is_collected = rollout.totals is not None and bool(self.collector)
        return is_collected and len(self.collector.key) == rollout.rewards.shape[1]
