"""Letting a policy play whole episodes: to score it, to log them, or to watch one."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jppo.core.trees import take
from jppo.jobs.arenas import MAX_STEPS, Arena, open_arena
from jppo.offline.columns import flatten, from_columns
from jppo.offline.dataset import Dataset, Spaces
from jppo.ppo.episodes import Evaluation, Move
from jppo.ppo.parsers import parse_argument, whole
from jppo.ppo.policy import Policy
from jppo.runs.loading import load_policy
from jppo.storage import files
from jppo.storage.folder import PathLike

_SMALLEST_PICTURE = 200


def as_policy(source: Any) -> Policy:
    """The one policy of a run's folder or of what `run` returned, or `source` if it is one."""
    policy = load_policy(source) if isinstance(source, str | os.PathLike) else source
    policy = getattr(policy, "policy", policy)
    if not isinstance(policy, Policy):
        raise ValueError(
            "Expected a jppo.Policy, a run's folder or the result of jppo.run; got "
            f"{type(source).__name__}. For a state, use jppo.make_ppo(config).policy(state)."
        )
    if np.ndim(policy.learner.hyperparams.gamma):
        raise ValueError(
            "These are a sweep's policies. Take one: jax.tree.map(lambda x: x[i], policy)."
        )
    return policy


def evaluate(
    policy: Any,
    episodes: int = 100,
    *,
    greedy: bool = True,
    seed: int = 0,
    env: Any = None,
    max_steps: int = MAX_STEPS,
) -> Evaluation:
    """Play whole episodes. Their number is fixed beforehand, so short ones get no extra weight.

    Args:
        policy: A `Policy`, a run's folder, or what `run` returned.
        greedy: Take the likeliest actions, and don't sample.
        env: An environment or its name. By default, the one that the policy was trained on.
        max_steps: An episode is cut off here, and counts with its return so far.
    """
    with _arena(policy, env, episodes, seed, max_steps) as (arena, policy, seed, limit):
        found = jax.device_get(arena.score(policy, seed, greedy, limit))
    if cut := int(np.sum(~found.finished)):
        warnings.warn(f"{cut} episodes were cut off at max_steps={limit:,}.", stacklevel=2)
    return found


def record(
    policy: Any,
    episodes: int,
    *,
    greedy: bool = False,
    seed: int = 0,
    env: Any = None,
    max_steps: int = MAX_STEPS,
) -> Dataset:
    """Whole episodes as a dataset. The arguments are those of `evaluate`, but it samples."""
    with _arena(policy, env, episodes, seed, max_steps) as (arena, policy, seed, limit):
        steps = played_steps(arena.moves(policy, seed, greedy, limit))
    named = {
        "observations": steps.obs,
        "actions": steps.action,
        "rewards": steps.reward,
        "terminals": steps.terminated,
        "timeouts": steps.truncated | steps.is_cut,
        "next_observations": steps.next_obs,
    }
    return from_columns(
        flatten(named), Spaces(arena.env.observation_space, policy.ctx.env.action_space)
    )


def save_gif(
    policy: Any,
    path: PathLike,
    *,
    greedy: bool = True,
    seed: int = 0,
    env: Any = None,
    max_steps: int = 500,
    fps: int = 25,
) -> None:
    """Draw one episode, or its first `max_steps`. The other arguments are those of `evaluate`."""
    from PIL import Image

    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # or pygame looks for a sound card each frame
    milliseconds = 1000 // parse_argument("fps", whole(1, 50), fps)
    with _arena(policy, env, 1, seed, max_steps, drawn=True) as (arena, policy, seed, limit):
        moves = [move for move in arena.moves(policy, seed, greedy, limit) if move.playing[0]]
        images = []
        for pixels in arena.draw(moves):
            if pixels.dtype.kind == "f":
                pixels = np.clip(pixels * (255 if pixels.max() <= 1 else 1), 0, 255)
            zoom = -(-_SMALLEST_PICTURE // max(pixels.shape[:2]))
            pixels = pixels.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1)
            images.append(Image.fromarray(pixels).convert("RGB").quantize())
    data = io.BytesIO()
    images[0].save(
        data, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0
    )
    files.write_bytes(Path(path), data.getvalue())


def played_steps(moves: Iterable[Move]) -> Any:
    """The steps that count, episode after episode, as one `Move` with arrays of `[N, ...]`."""
    steps = jax.tree.map(lambda *column: np.stack(column, axis=1), *moves)
    is_last = np.cumsum(steps.playing[:, ::-1], axis=1)[:, ::-1] == 1
    is_cut = is_last if steps.is_cut is None else is_last | steps.is_cut
    return take(steps.replace(is_cut=is_cut), steps.playing)


@contextlib.contextmanager
def _arena(
    source: Any, env: Any, episodes: int, seed: int, max_steps: int, *, drawn: bool = False
) -> Iterator[tuple[Arena, Policy, int, int]]:
    episodes = parse_argument("episodes", whole(1, 1_000_000), episodes)
    seed = parse_argument("seed", whole(0, 2**32 - 1), seed)
    limit = parse_argument("max_steps", whole(1, 2**31 - 1), max_steps)
    policy = as_policy(source)
    with contextlib.closing(open_arena(policy.ctx, env, episodes, drawn=drawn)) as arena:
        yield arena, policy, seed, limit
