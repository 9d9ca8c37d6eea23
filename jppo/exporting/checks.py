"""Running an exported file against its policy, on made-up episodes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree, float_dtype
from jppo.envs import spaces
from jppo.envs.boundary import is_unusable
from jppo.math.statistics import Moments
from jppo.math.trees import take
from jppo.policy import acting
from jppo.policy.acting import History, first_history
from jppo.policy.networks import probes
from jppo.policy.policy import Policy

_ENVS, _MOST_STEPS = 32, 40


class ExpectedActions:
    """Steps `[T, B, ...]`, the policy's actions in them, and how far rounding could move those.

    With a memory they outlast its window, and half of the environments start anew on the way.
    """

    def __init__(self, policy: Policy) -> None:
        model, rng = policy.model, np.random.default_rng(0)
        reach = model.config.memory_window * model.config.memory_layers
        shape = (min(reach + 4, _MOST_STEPS) if model.has_memory else 1, _ENVS)
        self._obs = _observations(policy, shape, rng)
        self._rewards = rng.normal(size=shape).astype(float_dtype())
        self._starts = np.zeros(shape, bool)
        self._starts[0] = self._starts[2:3, ::2] = True

        def step(weights: PyTree, history: History, now: PyTree) -> tuple[History, PyTree]:
            history = history.observe(reward=now[1], ended=now[2])
            made = acting.act(policy.replace(**weights), now[0], history, None)
            return made.history, (jax.tree.leaves(made.env_action), jnp.isnan(made.log_prob))

        @jax.jit
        def play(weights: PyTree, steps: PyTree) -> PyTree:
            first = first_history(model, _ENVS)
            return jax.lax.scan(lambda *args: step(weights, *args), first, steps)[1]

        weights = {"params": policy.params, "obs_moments": policy.obs_moments}
        steps = self._obs, self._rewards, self._starts
        self._actions, is_nan = jax.device_get(play(weights, steps))
        if is_nan.all() or (is_nan.any() and is_unusable(weights, allows_inf=True)):
            raise InputError(
                "The policy gives NaN, so nothing was written. If its run diverged, export an "
                "earlier checkpoint."
            )
        # Shaken both ways, so that a choice which is nearly a tie falls the other way once.
        error = 10 * probes.roundoff(play.trace(weights, steps).jaxpr.jaxpr)
        shaken = [
            play(probes.jittered(weights, sign * error, np.random.default_rng(seed)), steps)[0]
            for seed in range(2)
            for sign in (1, -1)
        ]
        self._slack = [
            _slack(x, np.array(others), is_nan)
            for x, *others in zip(self._actions, *shaken, strict=True)
        ]

    def check(self, step: Callable[[PyTree, Any, np.ndarray], PyTree], carry: np.ndarray) -> None:
        """Raise unless `step(obs, carry, reward) -> (actions, carry)` gives the policy's actions.

        `carry` is the row that starts an episode. The batch is a single row, and then all of them.
        """
        for count in (1, _ENVS):
            carries = np.tile(carry, (count, 1))
            for t in range(len(self._starts)):
                now = np.s_[t, :count]
                carries = np.where(self._starts[now][:, None], carry, carries)
                actions, carries = step(take(self._obs, now), carries, self._rewards[now])
                for found, expected, slack in zip(actions, self._actions, self._slack, strict=True):
                    _compare(
                        found, expected[now], slack[now], f"at step {t + 1} of a batch of {count}"
                    )


def _observations(policy: Policy, shape: tuple[int, int], rng: np.random.Generator) -> PyTree:
    """Like those that the normalizer has seen. Half are positive, for a network that needs that."""

    def typical(leaf: spaces.Leaf, x: Any, seen: Moments | None) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        if seen is not None:
            x = (seen.mean + np.sqrt(seen.var) * rng.normal(size=x.shape)).astype(x.dtype)
        x[:, _ENVS // 2 :] = np.abs(x[:, _ENVS // 2 :])
        return spaces.clip(leaf, x)

    obs = probes.random_values(space := policy.model.env.observation_space, shape, rng)
    moments = policy.obs_moments or jax.tree.map(lambda _: None, obs)
    return jax.tree.map(typical, space, obs, moments)


def _slack(actions: np.ndarray, shaken: np.ndarray, is_nan: np.ndarray) -> np.ndarray:
    """A memory passes a difference on, so each step has the slack of those before it."""
    x = np.nan_to_num(actions.astype(float))
    slack = 2 * np.nan_to_num(np.abs(shaken - x), nan=np.inf).max(axis=0)
    if jnp.issubdtype(actions.dtype, jnp.floating):
        slack += 1e-3 * x.std(axis=(0, 1)) + 1e-5 * np.abs(x)
    else:  # after another choice, any may follow
        slack[slack > 0] = np.inf
    slack[is_nan] = np.inf
    return np.maximum.accumulate(slack)


def _compare(found: Any, expected: np.ndarray, slack: np.ndarray, where: str) -> None:
    if (found := np.asarray(found)).shape != expected.shape:
        raise ValueError(f"{where} its action has the shape {found.shape}, not {expected.shape}")
    is_close = np.abs(found.astype(float) - expected.astype(float)) <= slack
    if (is_off := ~is_close & np.isfinite(slack)).any():
        raise ValueError(
            f"{where} it gives {found[is_off][0]} where the policy gives {expected[is_off][0]}"
        )
