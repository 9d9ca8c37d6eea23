"""Policy distillation on the student's own steps (Ross et al., 2011; Czarnecki et al., 2019)."""

from __future__ import annotations

import os
from typing import Any

import jax

import jppo


def distill(teacher: Any) -> jppo.Algorithm:
    """The student acts, and minimizes `KL(teacher || student)` at the steps that it visits.

    The metric `policy_loss` is the KL. The student's critic learns as in PPO, and there is no
    entropy bonus.

    Args:
        teacher: A run's folder, a result or a `jppo.Policy`, of the same environment and with the
            same kind of action distribution. It keeps its own normalizer and memory, and sees the
            part of the observation that its own config gives it. Or a function `obs -> action`,
            whose choice counts as certain, and whose Box action as a Gaussian with a standard
            deviation of a twentieth of the range.
    """
    if isinstance(teacher, str | os.PathLike):
        teacher = jppo.load_policy(teacher)
    policy = teacher.policy if isinstance(teacher, jppo.Result) else teacher
    return jppo.Algorithm(
        name="distill",
        references={"teacher": policy},
        policy_loss=policy_loss,
        entropy_bonus=lambda *_: 0.0,
    )


def policy_loss(
    agent: jppo.Agent, minibatch: jppo.Minibatch, predictions: jppo.Predictions
) -> jax.Array:
    return minibatch.references["teacher"].kl(predictions.distribution)
