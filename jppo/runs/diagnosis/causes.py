"""The causes of a run that doesn't learn: how each shows, and what helps.

The thresholds lie between the sound and the broken runs of `benchmarks/untuned/diagnosis.py`. A
comparison with NaN is false, so a number that is unknown finds nothing.
"""

import math
from typing import Any

import numpy as np

from jppo.config.fields import FIELDS
from jppo.config.model import ANCHORED
from jppo.runs.diagnosis.evidence import Evidence
from jppo.runs.diagnosis.finding import Finding

# A field of the config, and the value to try.
Advice = tuple[str, Any]
_NEARLY_NO_EXPLORATION = 0.03
_TIME_LIMIT = 1000
_LIMITS = {"brax": "episode_length", "playground": "episode_length", "jumanji": "time_limit"}
_LIMITS |= {"navix": "max_steps", "jaxmarl": "max_steps", "craftax": "max_timesteps"}


def findings_of(run: Evidence) -> list[Finding]:
    """Beside a cause, symptoms are reported only if the run is stuck."""
    has_policy = "epsilon_end" not in run.hyperparams  # PQN has none to have an entropy or a KL
    if _no_signal(run):  # then all is noise but what may have kept the reward out of reach
        first = (_narrow_start, _large_steps) if has_policy else ()
        return [x for check in (*first, _no_signal, _endless_episodes) if (x := check(run))]
    causes = [_saturated_observations, _short_horizon, _endless_episodes]
    symptoms = [_useless_critic, _still_improving]
    if has_policy:
        causes += [_narrow_start, _large_steps, _large_bonus, _saturated_actions, _small_steps]
        symptoms.insert(0, _collapsed_entropy)
    found = [x for check in (*causes, _collapse) if (x := check(run))]
    if not found or run.is_stuck:
        found += [x for check in symptoms if (x := check(run))]
    return found


def _no_signal(run: Evidence) -> Finding | None:
    returns = run.metrics["episode_return"][np.isfinite(run.metrics["episode_return"])]
    changes = run.mean("rollout/reward_changes")
    is_flat = len(returns) > 1 and np.ptp(returns) <= 1e-5 * abs(returns[0]) and not changes > 0
    if not (is_flat or (changes == 0 and not len(returns))) or run.is_warm or not run.has_score:
        return None
    is_zero, is_raw = is_flat and not returns[0], not run.config.normalize_obs and run.observed()
    return _finding(
        "no_reward" if is_zero else "constant_reward",
        f"In {{steps:,.0f}} steps the reward was always {'0' if is_zero else 'the same'}, so no "
        "action looked better than another. Check the reward. If the goal is only hard to find, "
        "pay for progress toward it, or explore more.",
        ("normalize_obs", ANCHORED) if is_raw else ("algorithm", "rnd"),
        steps=run.steps,
    )


def _endless_episodes(run: Evidence) -> Finding | None:
    episodes = run.metrics["episodes"]
    quiet = len(episodes) - 1 - max(np.flatnonzero(episodes), default=-1)
    steps = quiet / len(episodes) * run.steps / run.envs
    if episodes.any() and (quiet < len(episodes) / 2 or steps < 5 * run.most("episode_length")):
        return None
    advice: Advice = "total_timesteps", 10 * _TIME_LIMIT * run.envs
    if steps > _TIME_LIMIT:
        advice = "env_kwargs", {**run.config.env_kwargs, _name_of_the_limit(run): _TIME_LIMIT}
    return _finding(
        "episodes_never_end",
        "No episode ended in the last {steps:,.0f} steps of each environment, so there is no "
        "return to judge by, and no new start to learn from. If the task has no end, truncate it.",
        advice,
        steps=steps,
    )


def _name_of_the_limit(run: Evidence) -> str:
    suite, is_in_suite, _ = (run.config.env or "own/").partition("/")
    if not is_in_suite or hasattr(run.env.params, "max_steps_in_episode"):
        return "max_steps_in_episode"
    return _LIMITS.get(suite, "max_episode_steps")


def _saturated_observations(run: Evidence) -> Finding | None:
    raw = [np.abs(x).reshape(len(x), -1) for x, moments in run.observed() if moments is None]
    size = max((float(np.median(x.max(axis=1))) for x in raw), default=1.0)
    is_small = 0 < size < 0.01 and run.is_stuck  # a good controller may keep them all near 0
    if (size > 100 or is_small) and not run.config.normalize_obs:
        return _finding(
            "observations_saturated" if size > 1 else "observations_too_small",
            "The network gets observations of about {size:.2g}, and learns best from ones near 1.",
            ("normalize_obs", ANCHORED),
            size=size,
        )
    limit = run.hyperparams.get("obs_clip", math.inf)
    if not limit < _usual("obs_clip"):
        return None
    beyond = [(np.abs(x - y[0]) > limit * y[1]).ravel() for x, y in run.observed() if y]
    if not beyond or (clipped := np.concatenate(beyond).mean()) < 0.3:
        return None
    return _finding(
        "observations_saturated",
        "{clipped:.0%} of the last observations' numbers are clipped, and so look alike.",
        ("obs_clip", _usual("obs_clip")),
        clipped=clipped,
    )


def _short_horizon(run: Evidence) -> Finding | None:
    """A reward that is the same at every step says something only by the episode's end."""
    horizon = 1 / max(1 - run.hyperparams["gamma"], 1e-12)
    changes, length = run.mean("rollout/reward_changes"), run.mean("episode_length")
    delay = float(np.fmin(2 / changes, length)) if changes > 0 else length + changes
    is_at_its_limit = run.curve and run.curve.has_risen and not np.ptp(run.curve.points[-3:])
    if not delay > 10 * horizon or is_at_its_limit or not run.has_score:
        return None
    return _finding(
        "horizon_too_short",
        "The discount lets the agent see about {horizon:.3g} steps ahead, but about {delay:,.0f} "
        "pass before the reward changes or the episode ends.",
        ("gamma", max(_usual("gamma"), round(1 - _rounded(1 / delay), 12))),
        horizon=horizon,
        delay=delay,
    )


def _narrow_start(run: Evidence) -> Finding | None:
    if not run.first_spread < _NEARLY_NO_EXPLORATION:
        return None
    return _finding(
        "entropy_collapsed",
        "The policy never explored: its noise started at {exploration:.2g} times half of the "
        "actions' range.",
        _usual_spread(run),
        exploration=run.first_spread,
    )


def _usual_spread(run: Evidence) -> Advice:
    return ("scale_actions", True) if run.hyperparams["init_std"] == 1 else ("init_std", None)


def _large_steps(run: Evidence) -> Finding | None:
    kl, rate = run.most("approx_kl"), run.hyperparams["learning_rate"]
    if not kl > 0.3 or _narrow_start(run):
        return None
    return _finding(
        "learning_rate_too_high",
        "Updates throw the policy far off: approx_kl reached {approx_kl:.2g}, where about 0.01 is "
        "usual.",
        ("learning_rate", _lower_rate(run)),
        approx_kl=kl,
        learning_rate=rate,
    )


def _lower_rate(run: Evidence) -> float:
    return _rounded(min(run.hyperparams["learning_rate"] / 4, _usual("learning_rate")))


def _small_steps(run: Evidence) -> Finding | None:
    kl, hp = run.most("approx_kl"), run.hyperparams
    if not kl < 5e-4 or run.is_warm or _large_bonus(run):
        return None
    name, why, rate = "learning_rate_too_low", "", hp["learning_rate"]
    advice: Advice = "learning_rate", _rounded(max(4 * rate, _usual("learning_rate")))
    is_clipped_away = run.mean("grad_norm") > 1000 * hp.get("max_grad_norm", math.inf)
    if hp["clip_eps"] < 0.03:
        name, advice = "clip_too_tight", ("clip_eps", _usual("clip_eps"))
    elif is_clipped_away and not run.scales_rewards:
        name, advice = "rewards_too_large", ("normalize_reward", True)
        why = " The critic's gradient is so large that clipping leaves nothing of the policy's."
    return _finding(
        name,
        "The policy hardly moves: approx_kl stayed below {approx_kl:.2g}, where about 0.01 is "
        "usual." + why,
        advice,
        approx_kl=kl,
        learning_rate=rate,
    )


def _large_bonus(run: Evidence) -> Finding | None:
    left, scheduled = run.exploration(0.9, 1), run.mean("entropy_coef", 0.9, 1)
    coef = run.hyperparams["entropy_coef"] if math.isnan(scheduled) else scheduled
    if not (left > 0.9 and coef > 0.1 and run.has_score):
        return None
    return _finding(
        "entropy_too_high",
        "The entropy bonus outweighs the reward: the policy ends with {exploration:.2g} times the "
        "randomness of an untrained one.",
        ("entropy_coef", _usual("entropy_coef")),
        exploration=left,
    )


def _saturated_actions(run: Evidence) -> Finding | None:
    """Actions at their bounds may be the best ones, unless noise puts them there."""
    part, spread = run.mean("rollout/saturated_actions", 0.9, 1), run.exploration(0.9, 1)
    if not (part > 0.6 and (spread > 2 or (part > 0.9 and run.is_stuck))):
        return None
    advice: Advice = ("entropy_coef", 0.0) if spread > 2 else ("action_distribution", "beta")
    return _finding(
        "actions_saturated",
        "In the end {saturated:.0%} of the actions lie beyond their bounds, where a change of the "
        "policy changes nothing.",
        _usual_spread(run) if run.first_spread > 2 else advice,
        saturated=part,
    )


def _collapsed_entropy(run: Evidence) -> Finding | None:
    left = run.exploration(0.2, 0.5)
    if not (left < _NEARLY_NO_EXPLORATION and run.is_stuck) or _narrow_start(run):
        return None
    return _finding(
        "entropy_collapsed",
        "The policy stopped exploring before it had learned: early on it had {exploration:.2g} "
        "times the randomness of an untrained one.",
        ("entropy_coef", _rounded(max(5 * run.hyperparams["entropy_coef"], 0.05))),
        exploration=left,
    )


def _useless_critic(run: Evidence) -> Finding | None:
    explained, why = run.most("explained_variance"), ""
    if run.hyperparams["value_coef"] < 1e-3:
        advice: Advice = "value_coef", _usual("value_coef")
    elif not run.scales_rewards:
        advice = "normalize_reward", True
    elif run.is_stuck and run.config.memory == "none" and not _small_steps(run):
        advice, why = ("memory", "gru"), " The observations may not show what the reward is for."
    else:
        return None
    if not explained < 0.2 or len(run.metrics["episodes"]) < 10:
        return None
    return _finding(
        "critic_explains_nothing",
        "The critic never explained more than {explained_variance:.2g} of the returns' variance, "
        "so the advantages are mostly noise." + why,
        advice,
        explained_variance=explained,
    )


def _collapse(run: Evidence) -> Finding | None:
    """Under a cost limit, giving up return is the aim."""
    if (curve := run.curve) is None or any(name.startswith("limit/") for name in run.metrics):
        return None
    peak, rates = float(curve.smooth.max()), run.metrics["learning_rate"]
    gain, loss = peak - curve.start, peak - curve.end
    if min(gain, loss) <= 5 * curve.noise or loss <= gain / 2:
        return None
    advice: Advice = "learning_rate", _lower_rate(run)
    return _finding(
        "collapse_after_peak",
        "The return rose from {start:.4g} to {peak:.4g}, and then fell to {end:.4g}.",
        ("anneal_lr", True) if not np.ptp(rates) else advice,
        start=curve.start,
        peak=peak,
        end=curve.end,
    )


def _still_improving(run: Evidence) -> Finding | None:
    if (curve := run.curve) is None or run.is_warm or not curve.has_risen:
        return None
    before, gain = curve.at(2 / 3), curve.end - curve.start
    noise = curve.noise / math.sqrt(math.ceil(len(curve.points) / 10))
    part = 1 / 3 if curve.spans.sum() > 10 else 1 / 8  # few updates are suspect by themselves
    if curve.end - before < max(part * gain, 2 * noise):
        return None
    if curve.end - curve.at(0.85) < gain / 20 or not np.ptp(curve.points[-2:]):  # it has arrived
        return None
    return _finding(
        "still_improving",
        "The run ended while it was still learning fast: its return rose from {start:.4g} to "
        "{before:.4g} in two thirds of it, and to {end:.4g} in the last.",
        ("total_timesteps", round(_rounded(5 * run.steps))),
        start=curve.start,
        before=before,
        end=curve.end,
    )


def _finding(name: str, message: str, advice: Advice, **evidence: float) -> Finding:
    """`message` has a place for each number of the `evidence`."""
    numbers, (field, value) = {key: float(x) for key, x in evidence.items()}, advice
    text = message.format(**numbers)
    return Finding(name=name, message=text, evidence=numbers, field=field, value=value)


def _usual(field: str) -> Any:
    return FIELDS[field].default


def _rounded(x: float) -> float:
    return float(f"{x:.2g}")
