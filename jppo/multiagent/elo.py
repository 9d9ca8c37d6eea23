"""Elo ratings that explain the results of a tournament best (the Bradley-Terry model)."""

import numpy as np

_POINTS = 400 / np.log(10)  # a lead of 400 stands for odds of 10 to 1


def fit_elo(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each player's rating, with that of the first at 0, and the rating's standard error.

    `points[i, j]` is what i has scored against j: 1 for each win, and 1/2 for each draw. Each pair
    gets one further draw, so that the rating of a player who wins every game is finite.

    >>> fit_elo(np.array([[0, 0.5], [9.5, 0]]))[0].round().tolist()
    [0.0, 400.0]
    """
    points = points + (1 - np.eye(len(points))) / 2
    games, strengths = points + points.T, np.zeros(len(points))
    for _ in range(200):  # Newton's method, in steps that are too short to overshoot
        expected = (1 + np.tanh((strengths[:, None] - strengths[None]) / 2)) / 2
        weights = games * expected * (1 - expected)
        covariance = np.linalg.inv((np.diag(weights.sum(axis=1)) - weights)[1:, 1:])
        step = covariance @ (points - games * expected).sum(axis=1)[1:]
        strengths[1:] += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break
    return _POINTS * strengths, _POINTS * np.sqrt(np.append(0, np.diag(covariance)))
