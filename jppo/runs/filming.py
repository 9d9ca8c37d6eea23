"""`Camera`: the videos of a run under way."""

from jppo.evaluation import videos
from jppo.evaluation.conditions import Conditions
from jppo.evaluation.runners import open_runner
from jppo.policy.parts import Parts
from jppo.policy.policy import Policy
from jppo.runs.evaluating import EVALUATION_SEED
from jppo.runs.jobs.base import Job
from jppo.runs.options import RunOptions
from jppo.runs.policies import as_opponent, film

_MOST_STEPS = 1000


class Camera:
    """It films as `save_video` does, in the environment and in the way that evaluations play."""

    def __init__(self, job: Job, parts: Parts, options: RunOptions) -> None:
        self.interval, self._last = job.in_updates(options.video_every or 1), job.config.num_updates
        self._encode, self._greedy = videos.encoder_for(".mp4"), options.eval_greedy
        self._runner = open_runner(
            job.model,
            options.eval_env,
            1,
            trained_in=parts.env,
            rendered=True,
            conditions=Conditions(opponent=as_opponent(options.eval_opponent, parts=vars(parts))),
        )

    def is_due(self, updates: int) -> bool:
        """The video before the first update shows at once if the environment can't render."""
        return updates % self.interval == 0 or updates == self._last

    def film(self, policy: Policy) -> bytes:
        seed, greedy = EVALUATION_SEED, self._greedy
        return film(self._runner, policy, seed, _MOST_STEPS, greedy, None, self._encode)

    def close(self) -> None:
        self._runner.close()
