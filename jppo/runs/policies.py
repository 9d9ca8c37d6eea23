"""The entry points for a trained policy, which may be in a folder or in a result."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.paths import local_path
from jppo.base.types import PyTree
from jppo.compile.devices import environment_variable
from jppo.config.parsers import optional, parse_argument, real, whole
from jppo.config.plain import PathLike
from jppo.envs import opengl
from jppo.evaluation import videos
from jppo.evaluation.conditions import NOMINAL, Conditions
from jppo.evaluation.episodes import played_steps
from jppo.evaluation.results import Evaluation
from jppo.evaluation.runners import MAX_STEPS, EpisodeRunner, open_runner, open_without_network
from jppo.evaluation.ways import resolve_greedy
from jppo.math.trees import take
from jppo.offline.columns import flatten, from_table
from jppo.offline.dataset import Dataset, Spaces
from jppo.offline.sources import require_one_agent
from jppo.players.lineup import as_player
from jppo.players.scripts import is_function
from jppo.policy.policy import Policy
from jppo.runs.loading import load_as_needed, load_policy
from jppo.runs.storage import files
from jppo.runs.storage.folder import Folder
from jppo.sweeps.scores import MOST_DROPPED


def as_policy(source: Any) -> Policy:
    """The one policy of a run's folder or of a result, or `source` if it is one."""
    if not isinstance(policy := _as_player(source), Policy):
        raise InputError(
            "A function has no network to export. Distil it into one with jppo.algorithms.distill."
        )
    return policy


def _as_player(source: Any) -> Any:
    is_folder = isinstance(source, str | os.PathLike)
    return as_player(load_policy(source) if is_folder else source, "The policy")


def as_opponent(source: Any, run: int | None = None, parts: Mapping[str, Any] | None = None) -> Any:
    """A policy or a function. A folder may be one checkpoint's, such as runs/a/checkpoints/4096."""
    if not isinstance(source, str | os.PathLike):
        return None if source is None else as_player(source, "The opponent")
    path = local_path(source, "opponent").absolute()
    if path.name.isdecimal() and Folder(path.parent.parent).checkpoints.path == path.parent:
        return load_as_needed(path.parent.parent, path.name, run, parts or {})
    return load_as_needed(path, "last", run, parts or {})


def evaluate(
    policy: Any,
    episodes: int = 100,
    *,
    greedy: bool | None = None,
    seed: int = 0,
    env: Any = None,
    max_steps: int = MAX_STEPS,
    env_params: PyTree = None,
    randomize: Any = None,
    opponent: Any = None,
) -> Evaluation:
    """Play whole episodes. Their number is fixed beforehand, so short ones get no extra weight.

    Args:
        policy: A `Policy`, a run's folder, the result of `run` or of `make_train`'s function, or a
            function `obs -> action`. For agents that act at once, also a dict of those by the names
            of sides or agents.
        episodes: How many to play.
        greedy: True takes the likeliest actions, and False samples. By default both are played, and
            the result is the greedy one unless sampling is clearly better. A policy with a cost
            limit or with rival agents only samples. The result's `sampled` says which it is. If
            fewer than 8 episodes favour sampling, up to 8 are played to check.
        seed: The same seed gives the same episodes.
        env: An environment or its name. By default, the one that the policy was trained on. A
            function needs it, and also takes a `Config`, for its `env_kwargs` and `max_items`.
        max_steps: An episode is cut off here, and counts with its return so far.
        env_params: Other parameters of the environment, or a dict of those that differ. By
            default the nominal ones: those of the training, before any randomization.
        randomize: As in `make_ppo`, at a progress of 1. The result's `env_params` then has what
            was drawn for each episode.
        opponent: Who takes the other seats of a game, or the agents that `policy` has none for: a
            policy, a function, or the folder of a run or of one checkpoint. It samples its moves.
            By default a game's are uniformly random, and the agents are as `fixed` had them.

    Returns:
        Each episode's return and length, and their means as `mean_return` and `mean_length`.
    """
    conditions = Conditions(
        env_params=env_params, randomize=randomize, opponent=as_opponent(opponent)
    )
    with opened(policy, episodes, seed, env, max_steps, conditions) as (runner, own, seed, limit):
        found = _played(runner, own, seed, is_function(policy) or greedy, limit)
    is_dropped = np.isnan(found.returns)
    _report_dropped(int(is_dropped.sum()), len(is_dropped), MOST_DROPPED * len(is_dropped))
    found = take(found, ~is_dropped).replace(dropped=int(is_dropped.sum()))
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
    """Whole episodes of one agent, as a dataset for `run_offline`.

    Args:
        policy: Anything that `evaluate` takes.
        episodes: How many to play.
        greedy: Whether to take the likeliest actions. By default they are sampled.
        seed: The same seed gives the same episodes.
        env: An environment or its name. By default, the one that the policy was trained on.
        max_steps: An episode is cut off here, and ends as if by a time limit.
    """
    with opened(policy, episodes, seed, env, max_steps) as (runner, policy, seed, limit):
        require_one_agent(runner.env)
        steps = played_steps(runner.transitions(policy, seed, greedy, limit))
    lasts = steps.terminated | steps.truncated | steps.is_cut
    episode = np.cumsum(lasts) - lasts
    is_dropped = np.isin(episode, episode[steps.faulty])
    count = int(lasts.sum())
    _report_dropped(len(np.unique(episode[steps.faulty])), count, count - 1)
    steps = take(steps, ~is_dropped)
    named = {
        "observations": steps.obs,
        "actions": steps.action,
        "rewards": steps.reward,
        "terminals": steps.terminated,
        "timeouts": steps.truncated | steps.is_cut,
        # After a termination it may be anything, but a dataset holds only finite numbers.
        "next_observations": jax.tree.map(
            lambda x, before: np.where(np.isnan(x), before, x), steps.next_obs, steps.obs
        ),
    }
    known = Spaces(runner.env.observation_space, policy.model.env.action_space)
    return from_table(flatten(named), known, is_exact=True)


def save_video(
    policy: Any,
    path: PathLike,
    *,
    greedy: bool | None = None,
    seed: int = 0,
    env: Any = None,
    max_steps: int = 1000,
    fps: float | None = None,
    env_params: PyTree = None,
    randomize: Any = None,
    opponent: Any = None,
) -> None:
    """Render one episode as a video.

    An MP4, gymnax's classic control and Pgx need the extra `render`. MuJoCo and Brax need OpenGL,
    which without a display is EGL or OSMesa, unless `MUJOCO_GL` chooses. They show the nominal
    shapes, whatever the parameters are. An environment of your own needs a method `render`, which
    gives `[height, width, 3]` numbers from 0 to 1 or from 0 to 255.

    Args:
        policy: Anything that `evaluate` takes.
        path: A file whose name ends in .mp4 or .gif.
        greedy: True takes the likeliest actions, and False samples. By default it plays in the way
            that `evaluate` would report.
        seed: The same seed gives the same episode.
        env: An environment or its name. By default, the one that the policy was trained on.
        max_steps: The video ends here, if the episode has not.
        fps: The steps that one second shows. Above 50, only some of them get a frame. By default a
            simulation plays in real time.
        env_params: Other parameters of the environment, as in `evaluate`.
        randomize: Samples the episode's parameters, as in `evaluate`.
        opponent: Who takes the other seats or agents, as in `evaluate`.
    """
    path, fps = local_path(path, "path"), parse_argument("fps", optional(real(0.1, 1e6)), fps)
    encode = videos.encoder_for(path.suffix)
    conditions = Conditions(
        env_params=env_params, randomize=randomize, opponent=as_opponent(opponent)
    )
    with opened(policy, 1, seed, env, max_steps, conditions, rendered=True) as found:
        files.write_bytes(path, film(*found, is_function(policy) or greedy, fps, encode))


def film(
    runner: EpisodeRunner,
    policy: Policy,
    seed: int,
    limit: int,
    greedy: bool | None,
    fps: float | None,
    encode: videos.Encode,
) -> bytes:
    fps = fps or runner.env.steps_per_second or 25
    every = math.ceil(round(fps / videos.MOST_FPS, 3))
    with contextlib.ExitStack() as stack:
        for name in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or pygame looks for real devices
            stack.enter_context(environment_variable(name, os.environ.get(name, "dummy")))
        if runner.env.uses_opengl:
            stack.enter_context(environment_variable("MUJOCO_GL", opengl.backend()))
            with opengl.context(1, 1):  # so that it fails before the episode is played
                pass
        if (greedy := resolve_greedy(policy.model, greedy)) is None:
            greedy = not np.any(_played(runner, policy, seed, None, limit).sampled)
        frames = runner.render(runner.transitions(policy, seed, greedy, limit, every))
        return encode(frames, fps / every)


def _played(
    runner: EpisodeRunner, policy: Policy, seed: int, greedy: bool | None, limit: int
) -> Evaluation:
    return next(x for x in runner.score(policy, seed, greedy, limit) if x is not None)


def _report_dropped(count: int, total: int, most: float) -> None:
    problem = "had a reward or an observation that is NaN or infinite"
    if count == total:
        raise InputError(f"Every episode {problem}. jppo.check_env says more.")
    if count > most:
        raise InputError(
            f"{count:,} of {total:,} episodes {problem}, so the others can't stand for the policy. "
            "Look for what blows the environment up, such as large actions or parameters."
        )
    if count:
        warnings.warn(f"{count:,} episodes {problem}, and are left out.", stacklevel=3)


@contextlib.contextmanager
def opened(
    source: Any,
    episodes: int,
    seed: int,
    env: Any,
    max_steps: int = MAX_STEPS,
    conditions: Conditions = NOMINAL,
    *,
    rendered: bool = False,
) -> Iterator[tuple[EpisodeRunner, Policy, int, int]]:
    """A runner, the policy to give it, and the checked seed and limit."""
    episodes = parse_argument("episodes", whole(1, 1_000_000), episodes)
    seed = parse_argument("seed", whole(0, 2**32 - 1), seed)
    limit = parse_argument("max_steps", whole(1, 2**31 - 1), max_steps)
    if isinstance(source, Mapping) and source:
        given = {name: as_opponent(x) for name, x in source.items()}
        policy = next((x for x in given.values() if isinstance(x, Policy)), None)
    elif isinstance(given := _as_player(source), Policy):
        policy, given = given, None
    else:
        policy = None
    conditions = dataclasses.replace(conditions, players=conditions.players or given)
    if policy is None:
        runner, policy = open_without_network(env, episodes, conditions, rendered=rendered)
    else:
        runner = open_runner(policy.model, env, episodes, rendered=rendered, conditions=conditions)
    with contextlib.closing(runner):
        yield runner, policy, seed, limit
