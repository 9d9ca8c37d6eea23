"""`EpisodeRunner`: playing whole episodes with a policy, in a JAX or a host environment."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.compile.programs import forget_traces
from jppo.config.config import Config
from jppo.config.plain import Unstored
from jppo.envs import catalog, spaces
from jppo.envs.agents import as_seen
from jppo.envs.base import Env, Step, detached
from jppo.envs.make import adapt_env
from jppo.envs.masks import has_mask
from jppo.envs.parameters import named, with_defaults
from jppo.envs.sequences import MaxItems
from jppo.evaluation import episodes
from jppo.evaluation.alongside import Alongside
from jppo.evaluation.casting import Cast, may_keep_state
from jppo.evaluation.conditions import NOMINAL, Conditions
from jppo.evaluation.episodes import PendingEvaluation, Transition
from jppo.evaluation.hosted import HostEpisodes
from jppo.evaluation.random_play import random_policy
from jppo.evaluation.ways import greedy_or_sampled, resolve_greedy
from jppo.hosted.base import HostEnvs
from jppo.hosted.make import can_open_more, open_envs
from jppo.math.trees import take
from jppo.policy.model import Model
from jppo.policy.policy import Policy

# Some environments have no time limit, and a good policy may never end their episodes.
MAX_STEPS = 100_000
_MOST_HOST_ENVS = 16


class EpisodeRunner(abc.ABC):
    """A fixed number of episodes. An episode that reaches `limit` steps is cut off there."""

    env: Env
    _cast: Cast
    _opponent: Policy | None = None

    def play_against(self, opponent: Policy | None) -> None:
        """In a game of turns, give the other seats to `opponent`, or for None to random play."""
        self._opponent = opponent_in(self.env, opponent)

    @abc.abstractmethod
    def transitions(
        self, policy: Policy, seed: int, greedy: bool, limit: int, render_every: int = 0
    ) -> Iterator[Transition]:
        """Every step of the episodes, as NumPy arrays. One in `render_every` has a `scene`."""

    def score(
        self, policy: Policy, seed: int, greedy: bool | None, limit: int
    ) -> PendingEvaluation:
        """The episodes' results. For `greedy=None`, those of the better way to play."""
        greedy = resolve_greedy(policy.model, greedy)
        return greedy_or_sampled(
            functools.partial(self._score, policy, greedy, limit), seed, greedy
        )

    @abc.abstractmethod
    def _score(
        self, policy: Policy, greedy: bool | None, limit: int, samples: bool, seed: int
    ) -> PendingEvaluation:
        """One round of episodes. `greedy` is None if the other way will be played too."""

    @abc.abstractmethod
    def render(self, transitions: Iterable[Transition]) -> Iterable[np.ndarray]:
        """An RGB image of the first environment, for each of `transitions` with a `scene`."""

    def compile(self, policy: Policy, greedy: bool | None) -> None:  # noqa: B027
        """Do now what would otherwise hold up the first `score`. It takes no step."""

    def close(self) -> None:  # noqa: B027
        """Release the environments."""


class _JaxRunner(EpisodeRunner):
    def __init__(self, model: Model, env: Env, count: int, conditions: Conditions) -> None:
        self._count, self._is_own, self._seat = count, env is model.env, conditions.seat
        env = env if env.plays is None else env.replace(plays=None)
        env = env if self._is_own else as_seen(env, model.config)
        self.env = env = there = conditions.applied_to(env)
        if not self._is_own:  # the policy keeps its own bounds, to which it may squash its actions

            def step(key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Step:
                return env.step(key, state, spaces.clip(env.action_space, action), params)

            there = env.replace(step=step, action_space=model.env.action_space)
        self._model = model if there is model.env else model.replace(env=there)

    def transitions(
        self, policy: Policy, seed: int, greedy: bool, limit: int, render_every: int = 0
    ) -> Iterator[Transition]:
        policy = self._here(policy)
        self._params = policy.env_params_in_use
        if self._cast:
            for i, (_, step, _) in enumerate(self._beside_players(policy, seed, not greedy, limit)):
                is_rendered = render_every and i % render_every == 0
                yield step.replace(scene=jax.device_get(step.scene) if is_rendered else None)
            return
        running = episodes.start(
            policy, jax.random.key(np.uint32(seed)), self._count, self._opponent
        )
        for i in range(limit):
            running, transition = episodes.advance(policy, running, greedy)
            is_rendered = render_every and i % render_every == 0
            yield jax.device_get(transition if is_rendered else transition.replace(scene=None))
            if not np.asarray(running.playing).any():
                return

    def _score(
        self, policy: Policy, greedy: bool | None, limit: int, samples: bool, seed: int
    ) -> PendingEvaluation:
        policy = self._here(policy)
        if self._cast:
            return self._alongside.score(self._beside_players(policy, seed, samples, limit))
        play = functools.partial(episodes.score, policy, greedy=greedy)
        return episodes.play_to_end(play, self._start(policy, seed, samples), limit)

    def compile(self, policy: Policy, greedy: bool | None) -> None:
        if not self._cast:
            greedy, policy = resolve_greedy(policy.model, greedy), self._here(policy)
            episodes.score(policy, self._start(policy, 0, samples=False), 0, greedy=greedy)

    def _start(self, policy: Policy, seed: int, samples: bool) -> episodes.Tally:
        key = jax.random.key(np.uint32(seed))
        tally = episodes.start_tally(policy, key, self._count, self._opponent)
        if self._seat is not None:
            seats = np.full(self._count, self._seat, np.int32)
            tally = tally[0].replace(seats=seats), tally[1].replace(seats=seats)
        return episodes.sampling(tally, samples)

    def _beside_players(
        self, policy: Policy, seed: int, samples: bool, limit: int
    ) -> Iterator[Any]:
        return self._alongside.steps(
            policy, self._start(policy, seed, samples), seed, samples, limit
        )

    @functools.cached_property
    def _alongside(self) -> Alongside:
        return Alongside(self._cast)

    def render(self, transitions: Iterable[Transition]) -> Iterable[np.ndarray]:
        if self.env.render is None:
            raise InputError(f"{self.env.name} can't render itself.")
        states = [take(step.scene, 0) for step in transitions if step.scene is not None]
        if self.env.in_turns:  # the last move decides the game
            states = [*(before for before, _ in states), states[-1][1]]
        return self.env.render(states, self._params)

    def _here(self, policy: Policy) -> Policy:
        env_params = policy.env_params if self._is_own else None
        return policy.replace(model=self._model, env_params=env_params)


class _HostRunner(EpisodeRunner):
    def __init__(self, envs: HostEnvs, count: int, seat: int | None) -> None:
        self.env, self._envs, self._episodes = envs.spec, envs, HostEpisodes(envs, count, seat)

    def transitions(
        self, policy: Policy, seed: int, greedy: bool, limit: int, render_every: int = 0
    ) -> Iterator[Transition]:
        lineup = self._cast.lineup(not greedy, self._envs.num_envs) if self._cast else None
        others = self._opponent, lineup
        return self._episodes.transitions(policy, *others, seed, greedy, limit, render_every)

    def _score(
        self, policy: Policy, greedy: bool | None, limit: int, samples: bool, seed: int
    ) -> PendingEvaluation:
        transitions = self.transitions(policy, seed, not samples, limit)
        return self._episodes.score(transitions, [name for name, _ in policy.model.costs], samples)

    def render(self, transitions: Iterable[Transition]) -> Iterable[np.ndarray]:
        return self._episodes.pictures(transitions)

    def close(self) -> None:
        self._envs.close()


def open_runner(
    model: Model,
    env: Any,
    count: int,
    *,
    trained_in: Any = None,
    rendered: bool = False,
    conditions: Conditions = NOMINAL,
    open_own: Callable[[int], HostEnvs] | None = None,
) -> EpisodeRunner:
    """A runner in `env`, which is an object or a name, or for None where `model` was trained.

    If there is an `open_own`, it opens that many more of the host environments that train.
    """
    forget_traces()
    if env is None and open_own is not None:
        runner = _on_host(model, model.env.name, open_own, count, conditions)
    else:
        runner = _open(model, env, count, trained_in, rendered, conditions)
    return _with_cast(runner, model, conditions)


def open_without_network(
    env: Any, count: int, conditions: Conditions, *, rendered: bool
) -> tuple[EpisodeRunner, Policy]:
    """For `conditions.players` that are all functions: a runner, and a policy to give it.

    `env` may also be a config, whose environment it then is.
    """
    if env is None:
        raise InputError(
            "A function has no environment of its own. Give one as env=, or with --env."
        )
    forget_traces()
    config = env if isinstance(env, Config) else Config(env=env if isinstance(env, str) else None)
    name, kwargs, env = config.env, dict(config.env_kwargs), None if config.env else env
    fields = {"normalize_obs": True, "agent_id": False, "max_items": config.max_items}
    if not catalog.is_host(name, env):
        policy = random_policy(adapt_env(name, kwargs, env), **fields)  # which allows infinities
        runner: EpisodeRunner = _JaxRunner(policy.model, policy.model.env, count, conditions)
    else:
        opener = _opener(
            name, kwargs, env, rendered, (), config.read_masks is not False, config.max_items
        )
        envs = _host_envs(None, name or "The environment", opener, count, conditions)
        envs.show_as((policy := random_policy(envs.spec, **fields)).model.config)
        runner = _HostRunner(envs, count, conditions.seat)
    return _with_cast(runner, policy.model, conditions), policy


def _with_cast(runner: EpisodeRunner, model: Model, conditions: Conditions) -> EpisodeRunner:
    try:
        _check_spaces("policy", model.env, runner.env)
        runner._cast = Cast(model, runner.env, conditions)
        is_network = runner.env.in_turns and isinstance(conditions.opponent, Policy)
        runner.play_against(conditions.opponent if is_network else None)
    except BaseException:
        runner.close()
        raise
    return runner


def opponent_in(env: Env, opponent: Policy | None) -> Policy | None:
    """Who takes the other seats of `env`: `opponent`, by default random play, or nobody."""
    if not env.in_turns:
        return None
    if opponent is None:
        return random_policy(detached(env.name, env.observation_space, env.action_space))
    _check_spaces("opponent", opponent.model.env, env)
    return jax.device_get(opponent.replace(env_params=None))  # tied to no device of its own run


def _check_spaces(who: str, own: Env, env: Env) -> None:
    for side in ("observation_space", "action_space"):
        ours, theirs = (spaces.outline(getattr(e, side)) for e in (own, env))
        if ours != theirs:
            raise InputError(f"The {who}'s {side} is {ours}, but that of {env.name} is {theirs}.")


def _open(
    model: Model, env: Any, count: int, trained_in: Any, rendered: bool, conditions: Conditions
) -> EpisodeRunner:
    if env is None and not model.env.is_detached:
        return _JaxRunner(model, model.env, count, conditions)
    name, kwargs = model.config.env, dict(model.config.env_kwargs)
    if env is None:
        env = trained_in
        _check_can_make(name, kwargs, env)
        if env is None and model.env.is_stored:
            catalog.refuse_import(name)
    elif isinstance(env, str):
        name, kwargs, env = env, kwargs if env == name else {}, None
    elif name is None and trained_in is None and model.env.is_detached:
        kwargs = _taken_by(env, kwargs)  # the run's own environment can only be given as an object
    else:
        kwargs = {}

    if catalog.is_host(name, env):
        keys, masks = [key for _, key in model.costs], has_mask(model.env.observation_space)
        opener = _opener(name, kwargs, env, rendered, keys, masks, model.config.max_items)
        return _on_host(model, name or "The environment", opener, count, conditions)
    made = adapt_env(name, kwargs, env)
    values = model.env.stored_values or {}
    # A run that had its own environment can only be given it again as an object.
    is_own = not model.config.env and values.keys() <= named(made.params).keys()
    if values and (is_own if env is not None else name == model.config.env):
        made = with_defaults(made, values)
    return _JaxRunner(model, made, count, conditions)


def _on_host(
    model: Model, name: str, opener: Callable[[int], HostEnvs], count: int, conditions: Conditions
) -> EpisodeRunner:
    envs = _host_envs(model, name, opener, count, conditions)
    envs.show_as(model.config)
    return _HostRunner(envs, count, conditions.seat)


def _host_envs(
    model: Model | None,
    name: str,
    opener: Callable[[int], HostEnvs],
    count: int,
    conditions: Conditions,
) -> HostEnvs:
    conditions.applied_to(detached(name, None, None))  # which refuses any
    return opener(1 if may_keep_state(model, conditions) else min(count, _MOST_HOST_ENVS))


def _opener(
    name: str | None,
    kwargs: dict[str, Any],
    env: Any,
    rendered: bool,
    keys: Sequence[str],
    masks: bool,
    most: MaxItems,
) -> Callable[[int], HostEnvs]:
    if rendered and (
        env is None or (can_open_more(env) and "render_mode" in inspect.signature(env).parameters)
    ):
        kwargs = kwargs | {"render_mode": "rgb_array"}
    return functools.partial(
        open_envs, name, kwargs, env, info_keys=keys, read_masks=masks, max_items=most
    )


def _taken_by(env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's `env_kwargs` that `env` takes, since it may also be another environment."""
    if not catalog.is_host(None, env):
        with contextlib.suppress(InputError):
            return kwargs if kwargs and adapt_env(None, kwargs, env) else {}
    elif can_open_more(env):
        accepted = inspect.signature(env).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in accepted.values())
        return {name: x for name, x in kwargs.items() if takes_any or name in accepted}
    return {}


def _check_can_make(name: str | None, kwargs: dict[str, Any], env: Any) -> None:
    if env is not None and catalog.is_host(None, env) and not can_open_more(env):
        raise InputError("Evaluation would disturb the environments that train. Give it eval_env=.")
    if env is None and (name is None or any(isinstance(x, Unstored) for x in kwargs.values())):
        raise InputError(
            "The policy's environment can't be made again from a name and plain values. "
            "Give one to play in: --env NAME or --env module:name, or in Python env= (during "
            "training, eval_env=)."
        )
