"""`check_env`: play an environment at random, and say what is wrong with it."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.config.config import Config
from jppo.envs.base import Env
from jppo.envs.masks import has_no_legal_action
from jppo.envs.spaces import Discrete, MultiDiscrete
from jppo.evaluation.episodes import played_steps
from jppo.evaluation.random_play import random_policy
from jppo.evaluation.runners import open_runner
from jppo.hosted.make import can_open_more, env_of
from jppo.math.trees import take

_EPISODES = 16


def check_env(
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    max_items: int | Mapping[str, int] | None = None,
    max_steps: int = 2000,
) -> None:
    """Play 16 episodes with an untrained policy, and explain what is wrong with `env`.

    A fault raises ValueError. What is only suspicious, or would slow learning, gets a warning.

    Faults are wrong return values, Python control flow on traced values, NaN, a discrete
    observation outside its space, and a mask with no legal action. It is suspicious if episodes
    never end, all terminate at one length, or all start or end alike, or if there is no reward.

    Args:
        env: Any environment that `run` takes, or its name.
        env_kwargs: The arguments that make it, as in `Config`.
        max_items: The most items that a Sequence in its observation can hold, as in `Config`.
        max_steps: How long to wait for an episode to end.
    """
    name, given = (env, None) if isinstance(env, str) else (None, env)
    config = Config(env=name, env_kwargs=env_kwargs or {}, max_items=max_items)
    fields: dict[str, Any] = {x: getattr(config, x) for x in ("env", "env_kwargs", "max_items")}
    with _explaining():
        adapted = env_of(env, config.env_kwargs, max_items=config.max_items)
        # With normalize_obs, an infinite observation does not end an episode, and is only a doubt.
        policy = random_policy(adapted, **fields, normalize_obs=True)
        existing = None if not adapted.is_detached or can_open_more(given) else given
        runner = open_runner(policy.model, existing, _EPISODES, trained_in=given)
        with contextlib.closing(runner):
            steps = played_steps(runner.transitions(policy, 0, False, max_steps))

    adapted = policy.model.env
    if not len(steps.reward):
        raise InputError(f"Environment {adapted.name}: no agent is present after a reset.")
    for doubt in _doubts(adapted, steps, max_steps):
        warnings.warn(f"Environment {adapted.name}: {doubt}", stacklevel=2)
    if faults := list(_faults(adapted, steps)):
        raise InputError(f"Environment {adapted.name}: {' Also, '.join(faults)}")


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    errors = jax.errors
    try:
        yield
    except (
        errors.ConcretizationTypeError,
        errors.TracerArrayConversionError,
        errors.TracerIntegerConversionError,
    ) as error:
        raise InputError(
            "The environment needs the value of a traced array, as Python's `if`, `float` and "
            "NumPy do. Use jnp.where, jax.lax.cond and jax.numpy, or write a gymnasium.Env, which "
            f"jppo.run steps in Python. JAX says: {str(error).splitlines()[0]}"
        ) from error


def _leaves(env: Env, *observations: Any) -> Iterator[tuple[str, Any, np.ndarray]]:
    joined = jax.tree.leaves(jax.tree.map(lambda *xs: np.concatenate(xs), *observations))
    for (path, space), x in zip(
        jax.tree.leaves_with_path(env.observation_space), joined, strict=True
    ):
        yield f"observation{jax.tree_util.keystr(path)}", space, x


def _faults(env: Env, steps: Any) -> Iterator[str]:
    if not np.isfinite(steps.reward).all():
        yield "it gives rewards that are NaN or infinite."
    for what, space, x in _leaves(env, steps.obs, take(steps.next_obs, ~steps.terminated)):
        if np.isnan(x).any():
            yield f"its {what} holds NaN."
        if isinstance(space, Discrete | MultiDiscrete):
            sizes = space.n if isinstance(space, Discrete) else np.reshape(space.sizes, space.shape)
            if (x < 0).any() or (x >= sizes).any():
                yield f"its {what} runs from {x.min()} to {x.max()}, outside {space}."
    is_empty = has_no_legal_action(env.action_space, steps.obs, steps.terminated.shape)
    # A last state with no move left is harmless if any action ends the episode there.
    if is_empty is not None and (is_empty & ~steps.terminated).any():
        yield "its action mask leaves no legal action in a state where the episode goes on."


def _doubts(env: Env, steps: Any, max_steps: int) -> Iterator[str]:
    if steps.faulty.any():  # which cuts episodes short, and is a fault
        return
    ends = take(steps, steps.terminated | steps.truncated)
    lasts = np.flatnonzero(steps.terminated | steps.truncated | steps.is_cut)
    lengths = np.diff(lasts, prepend=-1)
    first = take(steps.obs, lasts + 1 - lengths)
    if not len(ends.reward):
        yield (
            f"no episode ended within {max_steps:,} steps, so there may be no return to report. "
            "Give it a time limit."
        )
    elif lengths.max() == 1 and not ends.terminated.any():
        yield (
            "every episode is truncated after one step. In gymnax, set max_steps_in_episode, "
            "whose default is 1."
        )
    elif lengths.min() == lengths.max() > 1 and not ends.truncated.any():
        yield (
            f"every episode terminated after exactly {lengths[0]} steps. If that is a time limit, "
            "report it as truncated, or the value of what would follow is taken to be 0."
        )
    if _all_alike(first) and not env.in_turns:  # a board starts empty
        yield (
            "all episodes start with the same observation. If they shouldn't, use the key or the "
            "seed in reset."
        )
        if (
            len(ends.reward)
            and lengths.min() > 1
            and _all_alike(jax.tree.map(lambda *x: np.concatenate(x), first, ends.next_obs))
        ):
            yield (
                "episodes also end with that observation. Its step must not reset: jppo needs "
                "the final one."
            )
    if not steps.reward.any():
        yield "no step had a reward, so random play gives nothing to learn from."


def _all_alike(obs: Any) -> bool:
    return all((x == x[0]).all() for x in jax.tree.leaves(obs))
