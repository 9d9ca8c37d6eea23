"""`HostEnvs`: environments that Python steps, whatever their suite, as plain arrays."""

import abc
import contextlib
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree, float_dtype
from jppo.config.model import ModelConfig
from jppo.describing.code import is_library
from jppo.envs import spaces
from jppo.envs.agents import as_seen
from jppo.envs.arrange import arrange, as_observations
from jppo.envs.base import Env
from jppo.envs.boundary import is_faulty
from jppo.envs.info import is_raw
from jppo.envs.masks import read_masks
from jppo.envs.sequences import MaxItems
from jppo.hosted.infos import InfoReader

if TYPE_CHECKING:
    from jppo.hosted.tape import Tape

_OF_CONNECTIONS = (ConnectionError, EOFError, TimeoutError)
_MOST_LINES = 5


class EnvironmentFailure(RuntimeError):
    """A host environment raised, or its worker process has failed again and again."""


class LostConnection(EnvironmentFailure):
    """It can no longer reach its simulator. That is no bug, and a restart may mend it."""


@dataclass(kw_only=True, slots=True)
class HostStep:
    """What one action in each of B environments, or of each of their agents, led to.

    Attributes:
        obs: What to act on next.
        final_obs: What the action really led to, also at the end of an episode.
        valid: False where the environment only reset itself, or where an agent was absent.
        faulty: The step was not finite. Its episode has ended, as `truncated` if not by itself.
        info: The entries asked for, as `infos.InfoReader` reads them.
        score: The reward to report. In Atari it is the game's own, whatever training clips.
        game_over: Whether the episode to report has ended. In Atari a lost life is no such end.
        lost: The environment was restarted, since its worker died or hung. It is also `faulty`.
        is_out: In a game of turns, `[B, seats]`: where the game is `truncated`, the players for
            whom it had terminated.
    """

    obs: PyTree
    final_obs: PyTree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    faulty: np.ndarray
    info: dict[str, np.ndarray]
    score: np.ndarray
    game_over: np.ndarray
    lost: np.ndarray | None = None
    is_out: np.ndarray | None = None


class HostEnvs(abc.ABC):
    """`num_envs` environments that reset themselves. A mask becomes part of the observation.

    Attributes:
        spec: Their spaces, once `inspect` has run.
        max_items: What `inspect` pads the lists in their observations to.
        entries: Reads the entries of the info that are kept.
        resets_late: Whether an episode's end is followed by a step that only resets.
        has_games: Whether a step's `score` and `game_over` may differ from its reward and end.
        absent: In a team, the agents that don't act next.
        has_paid_absent: Whether such an agent has ever been paid.
        last_picture: In a game of turns that has been rendered, how the first environment's last
            game looked at its end.
    """

    spec: Env
    max_items: MaxItems = None
    resets_late = has_games = has_paid_absent = False
    absent: np.ndarray | None = None
    last_picture: np.ndarray | None = None

    def __init__(self, name: str, num_envs: int, info_keys: Sequence[str]) -> None:
        self.name, self.num_envs, self.entries = name, num_envs, InfoReader(info_keys)

    @abc.abstractmethod
    def inspect(self, read_masks: bool) -> None:
        """Reset once, to learn what the environments give. `read_masks` is as in `open_envs`."""

    @abc.abstractmethod
    def reset(self, seed: int) -> PyTree:
        """The first observations. Environment i gets the seed `seed + i`."""

    @abc.abstractmethod
    def step(self, action: PyTree, allows_inf: bool) -> HostStep:
        """`allows_inf` says whether the policy can take infinite observations."""

    def record(self, tape: "Tape", t: int, action: PyTree, allows_inf: bool) -> None:
        """Take a step, and write it into a `tape` that has been cleared."""
        step = self.step(action, allows_inf)
        tape.write(t, step, self.absent)

    @abc.abstractmethod
    def close(self) -> None:
        """Close the environments, unless they are the user's."""

    @abc.abstractmethod
    def _picture(self) -> Any:
        """That of the first environment, or None unless its render mode is "rgb_array"."""

    def render(self) -> np.ndarray:
        """An RGB image of the first environment."""
        with self._reporting():
            picture = self._picture()
        if picture is None:
            raise InputError(f"{self.name} can't render itself: it needs render_mode='rgb_array'.")
        return np.array(picture)

    def inspect_raw_info(self) -> None:
        """Take one legal step if entries of the info are kept raw, to learn their shapes."""
        if any(map(is_raw, self.entries.names)):
            obs, rng = self.reset(0), np.random.default_rng(0)
            self.step(some_legal(self.spec, obs, rng), allows_inf=True)
            self.spec = self.spec.replace(raw_info=self.entries.raw)

    def show_as(self, config: ModelConfig) -> None:
        """Give agents that act at once the observations that a policy of that config takes."""
        self.spec = as_seen(self.spec, config)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._named(error) from error

    def _named(self, error: Exception) -> Exception:
        if isinstance(error, InputError):
            return InputError(f"Environment {self.name}: {error}")
        return failure_of(f"Environment {self.name}", error)


def failure_of(who: str, error: Exception) -> EnvironmentFailure:
    kind = LostConnection if isinstance(error, _OF_CONNECTIONS) else EnvironmentFailure
    return kind(f"{who} failed with {type(error).__name__}: {error}\n{_own_lines(error)}")


def _own_lines(error: BaseException) -> str:
    """Of the traceback of `error`, the last lines in the user's code, and the last of all."""
    *outer, last = traceback.walk_tb(error.__traceback__)
    own = [x for x in outer if not is_library(x[0].f_globals.get("__name__"))]
    return "".join(traceback.StackSummary.extract([*own[-_MOST_LINES:], last]).format()).rstrip()


def faulty_steps(
    obs: PyTree, reward: np.ndarray, terminated: np.ndarray, next_obs: PyTree, allows_inf: bool
) -> np.ndarray:
    """`is_faulty` of the reward as a rollout holds it, where it may overflow."""
    with np.errstate(over="ignore"):
        return is_faulty(obs, reward.astype(float_dtype()), terminated, next_obs, allows_inf)


def checked_obs(
    raw: Any, space: PyTree, leading: tuple[int, ...] = (), what: str = "its observation"
) -> PyTree:
    """`raw` as a value of `space`, and a copy, since environments write into their arrays again."""
    if (plain := _if_plain(raw, space, leading)) is not None:
        return plain
    return as_observations(_declared_part(raw, space), space, what, leading, np)


def empty_batch(space: PyTree, count: int) -> PyTree:
    if isinstance(space, dict | tuple):
        return jax.tree.map(lambda leaf: empty_batch(leaf, count), space)
    return np.zeros((count, *space.shape), spaces.dtype(space))


def put_rows(tree: PyTree, rows: Any, values: PyTree) -> None:
    """`leaf[rows] = value` for every leaf."""
    if type(tree) is np.ndarray:
        tree[rows] = values
        return
    for column, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        column[rows] = value


def stacked(rows: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *column: np.array(column), *rows)


def as_declared(space: Any, value: PyTree, *, clip: bool = False) -> PyTree:
    """`value` in the dtypes of the Gymnasium `space`, as a copy, since some envs write into it."""
    if isinstance(value, dict):
        return {name: as_declared(space[name], x, clip=clip) for name, x in value.items()}
    if isinstance(value, tuple):
        return tuple(as_declared(space[i], x, clip=clip) for i, x in enumerate(value))
    declared = np.array(value, space.dtype)
    if clip and declared.dtype == np.float64:  # its bounds may have no float32 between them
        return declared.clip(space.low, space.high)
    return declared


def some_legal(spec: Env, obs: PyTree, rng: np.random.Generator) -> PyTree:
    """For each of a batch of observations, an action that its mask allows. Choices are random."""
    batch, actions = jax.tree.leaves(obs)[0].shape[:1], spec.action_space

    def some(leaf: spaces.Leaf, mask: Any) -> np.ndarray:
        is_flags = isinstance(leaf, spaces.MultiBinary) and mask is not None
        if is_flags and mask.shape[-1] == 2 * spaces.size(leaf):  # its mask can force one on
            may_be_off = np.asarray(mask, bool).reshape(*batch, *leaf.shape, 2)[..., 0]
            return (~may_be_off).astype(spaces.dtype(leaf))
        if not (sizes := spaces.choices(leaf)):
            return np.zeros(batch + leaf.shape, spaces.dtype(leaf))
        scores = rng.random((*batch, sum(sizes))) + (0 if mask is None else np.asarray(mask))
        each = [x.argmax(axis=1) for x in np.split(scores, np.cumsum(sizes)[:-1], axis=1)]
        return np.stack(each, axis=1).reshape(batch + leaf.shape).astype(np.int32)

    legal = read_masks(actions, obs, batch, spec.observation_space)
    legal = jax.tree.map(lambda _: None, actions) if legal is None else legal
    return spaces.clip(actions, jax.tree.map(some, actions, legal))


def _if_plain(value: Any, space: PyTree, leading: tuple[int, ...]) -> PyTree:
    """A copy of `value` if it needs no checks, which take longer than a cheap step, or None."""
    if type(space) is dict:
        if spaces.is_padded(space):
            try:
                value = arrange(value, space, "", leading, np)
            except InputError:  # the full checks say where it is
                return None
        if type(value) is not dict or value.keys() != space.keys():
            return None
        parts = {name: _if_plain(value[name], x, leading) for name, x in space.items()}
        return None if any(x is None for x in parts.values()) else parts
    if isinstance(space, tuple) or not isinstance(value, np.ndarray | np.generic | int):
        return None
    value, dtype = np.asarray(value), spaces.dtype(space)
    fits = value.shape == leading + space.shape and value.dtype.kind in "biu" + dtype.kind
    return value.astype(dtype) if fits else None


def _declared_part(value: Any, space: PyTree) -> Any:
    """`value` without the keys that its space lacks, which Gymnasium's vector envs drop too."""
    if not (isinstance(space, dict) and isinstance(value, Mapping)) or spaces.is_padded(space):
        return value
    if extra := [name for name in value if name not in space]:
        warnings.warn(
            f"An observation has the keys {extra}, which its space lacks. They are ignored.",
            stacklevel=2,
        )
    return {name: _declared_part(x, space[name]) for name, x in value.items() if name in space}
