"""The scores of policies that were not trained, to stand beside runs in a plot or a comparison."""

from collections.abc import Mapping, Sequence
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.config.parsers import parse_argument, real
from jppo.evaluation.results import Evaluation

# By the name of a side, or for the one return under None.
Returns = dict[str | None, float]


def read_baselines(given: Any, envs: Sequence[str]) -> dict[str, dict[str, Returns]]:
    """The argument `baselines`: by each one's name, its returns in some of the `envs`."""
    if not isinstance(given, Mapping | None):
        raise InputError(f'baselines must be a dict such as {{"rule": 312}}; got {given!r:.100}.')
    found = {}
    for name, scores in (given or {}).items():
        if not isinstance(scores, Mapping) and len(envs) > 1:
            raise InputError(
                f"The baseline {name!r} needs a dict with its score in each of {list(envs)}."
            )
        scores = scores if isinstance(scores, Mapping) else {envs[0]: scores}
        for env in (env for env in scores if env not in envs):
            raise unknown(f"environment of the baseline {name!r}:", env, envs)
        found[str(name)] = {env: _returns(name, x) for env, x in scores.items()}
    return found


def level_of(returns: Returns | None, metric: str) -> float | None:
    """What a baseline has for `metric`, if that is a return."""
    kind, _, side = metric.partition("/")
    return (returns or {}).get(side or None) if kind in ("episode_return", "eval_return") else None


def _returns(name: str, score: Any) -> Returns:
    if isinstance(score, Evaluation):
        return {k: float(x) for k, x in ({None: score.mean_return} | score.by_side()).items()}
    return {None: parse_argument(f"The baseline {name!r}", real(), score)}
