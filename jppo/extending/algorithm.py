"""`Algorithm` and `Stream`: how a method differs from PPO."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.base.subclasses import fields_in_effect, inherit_fields
from jppo.base.types import PyTree, float_dtype
from jppo.config import parsers
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.hyperparams import HYPERPARAMS, Hyperparams
from jppo.players.scripts import is_function
from jppo.policy.acting import Predictions
from jppo.policy.networks.base import REWARD
from jppo.policy.policy import Policy
from jppo.policy.view import Metrics
from jppo.ppo.agent import Agent
from jppo.ppo.rollout import Rollout
from jppo.ppo.stages import Advantages, Loss

STAGES = (
    *("init", "init_local", "curriculum", "act", "values", "reset_optimizer", "prepare"),
    *("advantages", "policy_loss", "value_loss", "entropy_bonus", "extra_loss"),
    *("update", "finish", "eval_params"),
)
_INFO = "info/"
# The runner reads these before it knows the algorithm.
_THE_USERS = (
    *("env", "env_kwargs", "algorithm", "algorithm_kwargs"),
    *("total_timesteps", "num_envs", "num_steps", "num_devices"),
)


def _add(agent: Agent, advantages: jax.Array, own: jax.Array) -> jax.Array:
    return advantages + own


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A further reward, with a value head of its own. `prepare` supplies its rewards.

    The stages `advantages` and `value_loss` run again for each stream, and then see its rewards,
    values and discount. Its metrics are `episode_NAME`, `value_loss/NAME` and
    `explained_variance/NAME`. In a loop of your own, learn from each rollout once and in order,
    since its sums pass from one `learn` to the next.

    Attributes:
        gamma: Its discount: a number, or the name of a hyperparameter. By default PPO's.
        episodic: If False, its return runs on through the end of an episode.
        finite_horizon: Whether a time limit ends its return, or is bootstrapped from the final
            observation. None follows the config.
        normalize: Whether to divide it by the running standard deviation of its discounted
            return. None follows `normalize_reward`.
        mix: `(agent, advantages, own) -> advantages` joins its `own` advantages to those so far,
            before they are normalized. By default they are added. Streams are mixed in their order.
        limit: For a cost, the most that an episode may sum to on average: a number, or the name of
            a hyperparameter. Whatever ranks policies puts those that exceed it last. Keeping to it
            in training is up to `mix`.
        info_key: With a `limit`, the entry of the environment's info that evaluations add up.
    """

    gamma: float | str = "gamma"
    episodic: bool = True
    finite_horizon: bool | None = None
    normalize: bool | None = None
    mix: Callable[[Agent, jax.Array, jax.Array], jax.Array] = _add
    limit: float | str | None = None
    info_key: str | None = None

    def __post_init__(self) -> None:
        inherit_fields(self, Stream, usable=["mix"])
        if not isinstance(self.limit, str | None):
            limit = parsers.parse_argument("A Stream's limit", parsers.real(), self.limit)
            object.__setattr__(self, "limit", limit)
        if (self.limit is None) == isinstance(self.info_key, str):
            raise InputError(
                "A Stream's limit needs an info_key, the name of its cost in the environment's "
                f"info. Give both or neither; got {self.limit!r} and {self.info_key!r}."
            )
        if not isinstance(self.gamma, str):
            gamma = parsers.parse_argument("A Stream's gamma", parsers.real(0, 1), self.gamma)
            object.__setattr__(self, "gamma", gamma)
        if not self.episodic and self.finite_horizon is not None:
            raise InputError(
                "A Stream with episodic=False runs on through time limits, so finite_horizon has "
                "no effect. Leave it out."
            )
        if not callable(self.mix):
            raise InputError(f"A Stream's mix must be a function; got {self.mix!r}.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Algorithm:
    """A method, as the stages in which it differs from PPO. Each that is left out is PPO's own.

    `docs/guides/own-method.md` is the introduction. A subclass may have stages as its methods, and
    the other fields as attributes of the class.

    A stage must keep the structure and the shapes of `extras` and `local`. A number in the extras
    that turns NaN keeps its old value, and is counted in `nan_extras`. A metric is one number, or
    one for each step or sample, of which the mean is logged under a name that must be new.

    Attributes:
        name: Stored with a run, so that it can't be resumed under another algorithm.
        hyperparams: Its own, by name. They are traced, swept, scheduled and stored like PPO's. To
            give `train` other values, start from `PPO.hyperparams`.
        ranges: For any of those, `(lowest, highest)`. Other values are refused.
        needs: What the rollout keeps only on request: "next_obs", "distribution", and "info/NAME"
            for an entry of the environment's info as one number. "info/NAME:raw" keeps its own
            shape and dtype, as `rollout.info["NAME:raw"]`.
        streams: Further rewards, by name.
        references: Trained policies or functions, by name, that see every step and never act. A
            stage finds their distributions in `rollout.references` and `minibatch.references`.
        fields: Fields of the config that it needs, such as `{"layer_norm": True}`. They replace
            the defaults, and a config that sets one to something else is refused. Hyperparameters
            stay the user's.
        parts: What it needs of `network`, `encoder`, `memory_cell`, `policy_head`, `value_head`
            and `optimizer`: a dict, or a function `(observation_space, action_space)` that gives
            one. Each space has a `shape`, and `n`, or `low` and `high`.
        init: `(agent, key) -> extras`. Runs once, and makes the algorithm's own state: any pytree
            of arrays that is the same on every device.
        init_local: `(agent, key) -> local`. Runs once, and makes its state for each of this
            device's columns: arrays `[B, ...]`, with `B = len(agent.env_index)`.
        curriculum: `(agent, key, env_params) -> env_params`. Runs for each environment at each
            reset in training, before any `randomize`. What it draws reaches the rollout only
            through the environment's observation or info.
        act: `(agent, predictions, key) -> (actions, log_probs, local)`. Runs at each step of
            training, in place of sampling. Evaluation, export and `PPO.act` don't use it. A fourth
            result, a pytree of `[B, ...]` arrays, becomes that step's row of `rollout.extras`.
        values: `(agent, predictions) -> values`. Wherever training reads the critic, it takes the
            place of the value head's output. It runs again for each stream, and sees no `local`.
        reset_optimizer: `(agent) -> flag`. Runs before `prepare`. If it is true, the optimizer and
            any adaptive learning rate start afresh.
        prepare: `(agent, rollout, key) -> (rollout, extras, metrics)`. Runs on each rollout, before
            the rewards are scaled. Each device has its own key. It may change `rewards` and `obs`,
            mark steps as not `valid`, and set `extras`. The metrics of episodes, the observation
            normalizer and `memory_feedback` keep to what the environment gave. To change `local`
            too, return `agent.replace(extras=, local=)` in place of the extras.
        advantages: `(agent, rollout) -> (advantages, targets)`. Runs on the scaled rewards, and
            again for each stream. jppo normalizes the result. The flags already account for
            `finite_horizon` and padding, and `next_values` is 0 where `terminated` is set.
        policy_loss: `(agent, minibatch, predictions) -> loss[N]`, or `(loss[N], metrics)`.
        value_loss: The same for the critic. It runs again for each stream.
        entropy_bonus: The same for what `entropy_coef` weighs, which by default is the policy's
            entropy. It may also be one number, such as 0 for a method that has no such bonus.
        extra_loss: The same for a term that is added to the loss. It may also be one number.
        update: `(agent, rollout, key) -> (agent, metrics)`. Runs after the epochs, and returns
            `agent.replace(params=, opt_state=, extras=, local=)`. The key is the same on every
            device, so for numbers that differ between columns, fold `agent.env_index` into it.
            Weights that turn NaN or infinite are held back, and counted in `skipped_updates`. Its
            rollout has scaled `rewards`, and `advantages` and `targets`.
        finish: `(agent, metrics) -> extras`. Runs last, with the metrics of the update.
        eval_params: `(agent) -> params`. The weights that are evaluated, saved as the policy and
            exported, such as an average. Training goes on with its own.
    """

    name: str | None = None
    hyperparams: Mapping[str, float] = dataclasses.field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    needs: Collection[str] = ()
    streams: Mapping[str, Stream] = dataclasses.field(default_factory=dict)
    references: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parts: Mapping[str, Any] | Callable[[Any, Any], Mapping[str, Any]] = dataclasses.field(
        default_factory=dict
    )
    init: Callable[[Agent, jax.Array], PyTree] | None = None
    init_local: Callable[[Agent, jax.Array], PyTree] | None = None
    curriculum: Callable[[Agent, jax.Array, PyTree], PyTree] | None = None
    act: Callable[[Agent, Predictions, jax.Array], tuple[PyTree, jax.Array, PyTree]] | None = None
    values: Callable[[Agent, Predictions], jax.Array] | None = None
    reset_optimizer: Callable[[Agent], jax.Array] | None = None
    prepare: Callable[[Agent, Rollout, jax.Array], tuple[Rollout, PyTree, Metrics]] | None = None
    advantages: Advantages | None = None
    policy_loss: Loss | None = None
    value_loss: Loss | None = None
    entropy_bonus: Loss | None = None
    extra_loss: Loss | None = None
    update: Callable[[Agent, Rollout, jax.Array], tuple[Agent, Metrics]] | None = None
    finish: Callable[[Agent, Metrics], PyTree] | None = None
    eval_params: Callable[[Agent], PyTree] | None = None

    def __post_init__(self) -> None:
        inherit_fields(self, Algorithm, usable=self.__dataclass_fields__)
        for stage in STAGES:
            if not ((function := getattr(self, stage)) is None or callable(function)):
                raise InputError(f"The stage {stage} must be a function; got {function!r}.")
        needs = (self.needs,) if isinstance(self.needs, str) else tuple(self.needs)
        for need in needs:
            if need not in ("next_obs", "distribution") and not str(need).startswith(_INFO):
                raise unknown("entry in needs", need, ("next_obs", "distribution", "info/NAME"))
        for field in ("hyperparams", "ranges", "streams", "references", "fields"):
            _check_names(field, getattr(self, field))
        self._check_streams()
        for name, policy in self.references.items():
            if not is_function(policy) and (
                not isinstance(policy, Policy) or np.ndim(policy.steps.low)
            ):
                raise InputError(
                    f"The {name} must be a function or one jppo.Policy; got {policy!r:.100}. Of a "
                    "sweep's policies, take that of run i with jax.tree.map(lambda x: x[i], "
                    "policy)."
                )
        object.__setattr__(self, "references", dict(self.references))
        object.__setattr__(self, "needs", tuple(dict.fromkeys(needs)))
        object.__setattr__(self, "streams", dict(self.streams))
        object.__setattr__(self, "fields", self._parse_fields())
        object.__setattr__(self, "hyperparams", self._parse_hyperparams())

    def __repr__(self) -> str:
        stages = [stage for stage in STAGES if getattr(self, stage) is not None]
        shown = {"name": self.name, "stages": stages, "hyperparams": self.hyperparams}
        shown |= {"streams": list(self.streams), "references": list(self.references)}
        return f"Algorithm({', '.join(f'{name}={x!r}' for name, x in shown.items() if x)})"

    def replace(self, **changes: Any) -> "Algorithm":
        """A copy with other stages, hyperparameters or other fields."""
        return dataclasses.replace(as_algorithm(self), **changes)

    def _parse_fields(self) -> dict[str, Any]:
        for name in self.fields:
            if name not in FIELDS:
                raise unknown("config field in the algorithm's fields", name, FIELDS)
            if name in HYPERPARAMS or name in _THE_USERS:
                raise InputError(
                    f"The algorithm's fields has {name}, which is for the user to choose. Set it "
                    "in the config."
                )
        return {name: Config.parse_field(name, x) for name, x in self.fields.items()}

    def _parse_own(self, name: str, value: Any) -> float:
        """One value of its hyperparameter `name`, within its range."""
        is_discount = any(stream.gamma == name for stream in self.streams.values())
        bounds = self.ranges.get(name, (0, 1) if is_discount else (-math.inf, math.inf))
        if isinstance(value, jax.core.Tracer):
            raise InputError(
                f"{name} is traced, but an Algorithm holds plain values. To vary it under jit, "
                "vmap or grad, pass make_ppo(config, algorithm=...).hyperparams.replace(...) to "
                "train."
            )
        return parsers.parse_argument(name, parsers.real(*bounds), value)

    def _parse_hyperparams(self) -> dict[str, float]:
        for name in self.hyperparams:
            if (
                name in FIELDS
                or name in ("seed", "run", "step", "seconds", "parent")
                or hasattr(Hyperparams, name)
            ):
                raise InputError(
                    f"The algorithm's hyperparameter {name!r} has a name that jppo uses itself. "
                    "Rename it, or if you mean jppo's, set it in the config."
                )
        for name in self.ranges:
            if name not in self.hyperparams:
                raise unknown("hyperparameter in ranges", name, self.hyperparams)
            if np.shape(self.ranges[name]) != (2,):
                raise InputError(f"ranges[{name!r}] must be a pair (lowest, highest).")
        return {name: self._parse_own(name, x) for name, x in self.hyperparams.items()}

    def _check_streams(self) -> None:
        known = [*HYPERPARAMS, *self.hyperparams]
        for name, stream in self.streams.items():
            if not isinstance(stream, Stream):
                raise InputError(f"streams[{name!r}] must be a jppo.Stream; got {stream!r}.")
            if name in (REWARD, "return", "length"):
                raise InputError(f"A stream can't be called {name!r}, which jppo uses itself.")
            for field, value in (("gamma", stream.gamma), ("limit", stream.limit)):
                if isinstance(value, str) and value not in known:
                    raise unknown(f"hyperparameter for the {field} of {name}:", value, known)


def info_needs(algorithm: Algorithm) -> tuple[str, ...]:
    """The entries of the environment's info that the algorithm reads."""
    return tuple(need.removeprefix(_INFO) for need in algorithm.needs if need.startswith(_INFO))


def info_keys(config: Config, algorithm: Algorithm, reward_terms: Sequence[str]) -> tuple[str, ...]:
    """The entries of the environment's info that a rollout keeps."""
    sums = [] if config.log_reward_terms is False else [f"{name}:sum" for name in reward_terms]
    return tuple(dict.fromkeys([*config.info_keys, *info_needs(algorithm), *sums]))


def costs_of(algorithm: Algorithm) -> tuple[tuple[str, str], ...]:
    """Each stream that has a limit, and its entry in the environment's info."""
    return tuple((name, s.info_key) for name, s in algorithm.streams.items() if s.info_key)


def limit_metrics(algorithm: Algorithm, hyperparams: Hyperparams) -> Metrics:
    """The limits in force, as the log has them."""
    return {
        f"limit/{name}": jax.numpy.asarray(
            getattr(hyperparams, limit) if isinstance(limit, str) else limit, float_dtype()
        )
        for name, stream in algorithm.streams.items()
        if (limit := stream.limit) is not None
    }


def as_algorithm(algorithm: Any) -> Algorithm:
    """The argument `algorithm=` as a plain `Algorithm`, where None is PPO."""
    if algorithm is None or type(algorithm) is Algorithm:
        return algorithm or Algorithm()
    if isinstance(algorithm, Algorithm):  # whose own __init__ may have skipped ours
        plain = Algorithm(**fields_in_effect(algorithm, Algorithm, Algorithm.__dataclass_fields__))
        _check_methods(type(algorithm), plain)
        return plain
    advice = "Call it first" if callable(algorithm) else "jppo.algorithms has some"
    raise InputError(
        f"algorithm must be a jppo.Algorithm; got {algorithm!r}. {advice}, as in "
        "algorithm=jppo.algorithms.spo()."
    )


def _check_methods(subclass: type, plain: Algorithm) -> None:
    """Raise for a method that was meant as a stage, and that jppo would never call."""
    names = [name for name in dir(subclass) if not (name[0] == "_" or hasattr(Algorithm, name))]
    methods = [name for name in names if callable(getattr(subclass, name))]
    absent = [stage for stage in STAGES if getattr(plain, stage) is None]
    for name in methods:
        if near := difflib.get_close_matches(name, absent, n=1, cutoff=0.85):
            advice = f"Did you mean {near[0]!r}?"
        elif len(absent) == len(STAGES) and not plain.streams:
            advice = f"The stages are {', '.join(STAGES)}."
        else:
            continue
        raise InputError(
            f"{subclass.__name__}.{name} is not a stage, so jppo would never call it. {advice} If "
            "it is a helper, start its name with an underscore."
        )


def _check_names(field: str, entries: Any) -> None:
    if not isinstance(entries, Mapping):
        raise InputError(f"The algorithm's {field} must be a mapping from names; got {entries!r}.")
    for name in entries:
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"The algorithm's {field} has {name!r}, which is not a Python name.")
