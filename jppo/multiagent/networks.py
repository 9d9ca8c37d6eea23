"""Several policies as one `Model`, in which each network computes its own agents' columns."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.policy.acting import forward
from jppo.policy.model import Model
from jppo.policy.networks.base import Inputs, Outputs
from jppo.policy.networks.distributions import OwnDistribution
from jppo.policy.policy import Policy


@dataclass(frozen=True, kw_only=True, eq=False)
class TeamModel(Model):
    """Its `params` are, by name, each policy without its model. An agent without one gets zeros.

    Attributes:
        shared: What each policy is, as a model of all the agents.
    """

    shared: Model

    def of_agents(self, agents: tuple[int, ...]) -> Model:
        if agents not in self._members:  # one object for each, so that it compiles once
            self._members[agents] = self.shared.of_agents(agents)
        return self._members[agents]

    @functools.cached_property
    def _members(self) -> dict[tuple[int, ...], Model]:
        return {}

    @functools.cached_property
    def fast(self) -> Model:
        shared = self.shared.replace(kernel=self.kernel).fast
        return team_model(shared, self.policies, self.fixed)


def team_model(
    shared: Model, policies: Mapping[str, tuple[int, ...]], fixed: Mapping[int, Any]
) -> TeamModel:
    members = {name: shared.of_agents(agents) for name, agents in policies.items()}

    def init(key: jax.Array, init_std: Any) -> PyTree:
        keys = jax.random.split(key, len(members))
        return {
            name: shared.network.init(k, init_std) for name, k in zip(members, keys, strict=True)
        }

    network = dataclasses.replace(
        shared.network, init=init, apply=functools.partial(_apply, shared, members)
    )
    given = {x.name: getattr(shared, x.name) for x in dataclasses.fields(Model) if x.init}
    own: dict[str, Any] = {"network": network, "policies": dict(policies), "fixed": dict(fixed)}
    return TeamModel(**given | own, shared=shared)


def joined(model: Model, members: Mapping[str, Policy]) -> Policy:
    """The policy of a `TeamModel`."""
    first = next(iter(members.values()))
    weights = {
        name: x.replace(model=None, steps=None, env_params=None) for name, x in members.items()
    }
    return Policy(model=model, params=weights, steps=first.steps, env_params=first.env_params)


class Columns:
    """Those of some `agents`, among the `count` that lie side by side for each environment."""

    def __init__(self, agents: tuple[int, ...], count: int) -> None:
        self._agents, self._count = np.array(agents), count

    def among(self, columns: int) -> np.ndarray:
        if columns % self._count:
            raise InputError(
                f"Each side has a policy of its own, so a batch needs a row for each of the "
                f"{self._count} agents of each environment, side by side; got {columns} rows. Act "
                "on a dict by agent, or take one side's policy, as in policy[name]."
            )
        return (np.arange(0, columns, self._count)[:, None] + self._agents).ravel()

    def of(self, tree: PyTree, axis: int = 0) -> PyTree:
        def own(x: jax.Array) -> jax.Array:
            self.among(x.shape[axis])
            by_env = x.reshape(*x.shape[:axis], -1, self._count, *x.shape[axis + 1 :])
            parts = [jax.lax.slice_in_dim(by_env, *run, axis=axis + 1) for run in self._runs]
            return jnp.concatenate(parts, axis + 1).reshape(
                *x.shape[:axis], -1, *x.shape[axis + 1 :]
            )

        return jax.tree.map(own, tree)

    def put(self, whole: PyTree, own: PyTree) -> PyTree:
        """`whole`, with `own` as its rows in these columns."""

        def put(x: jax.Array, rows: jax.Array) -> jax.Array:
            by_env = x.reshape(-1, self._count, *x.shape[1:])
            rows, used = rows.reshape(len(by_env), -1, *x.shape[1:]), 0
            for start, end in self._runs:
                by_env = by_env.at[:, start:end].set(rows[:, used : used + end - start])
                used += end - start
            return by_env.reshape(x.shape)

        return jax.tree.map(put, jax.tree.map(jnp.asarray, whole), own)

    @functools.cached_property
    def _runs(self) -> list[tuple[int, int]]:
        runs = np.split(self._agents, np.flatnonzero(np.diff(self._agents) != 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]


def columns_of(model: Model) -> Columns:
    """Those of a model of only some agents."""
    assert model.env.plays is not None
    assert model.env.team is not None
    return Columns(model.env.plays, len(model.env.team))


def gathered(parts: list[tuple[Columns, PyTree]], rows: int) -> PyTree:
    """Each part's rows in its columns, of that many `rows`, and zeros in the others."""
    whole = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(rows, *x.shape[1:])), parts[0][1])
    return functools.reduce(lambda whole, part: part[0].put(whole, part[1]), parts, whole)


def _apply(
    shared: Model, members: Mapping[str, Model], params: PyTree, carry: PyTree, inputs: Inputs
) -> Outputs:
    (steps, batch), found = inputs.episode_start.shape, list[Any]()
    for name, model in members.items():
        own = columns_of(model)
        found.append(
            (own, *forward(params[name].replace(model=model), own.of(carry), own.of(inputs, 1)))
        )
    rows = steps * batch
    if shared.network.has_own_distribution:
        each = _Joined([(own, x) for own, x, _ in found], rows)
        policy: Any = OwnDistribution(shared.env.action_space, each, (rows,), (rows,))
    else:
        policy = gathered([(own, x.outputs) for own, x, _ in found], rows)
    return Outputs(
        policy=policy,
        values=gathered([(own, x.values) for own, _, x in found], rows),
        carry=gathered([(own, x.carry) for own, _, x in found], batch),
        critic_output=None,
    )


@dataclass(frozen=True)
class _Joined:
    """The users' distribution objects of all policies, as one."""

    parts: list[tuple[Columns, Any]]
    rows: int

    def sample(self, key: jax.Array) -> PyTree:
        keys = iter(jax.random.split(key, len(self.parts)))
        return self._each(lambda _, x: x.sample(next(keys)))

    def mode(self) -> PyTree:
        return self._each(lambda _, x: x.mode())

    def log_prob(self, action: PyTree) -> jax.Array:
        return self._each(lambda own, x: x.log_prob(own.of(action)))

    def entropy(self) -> jax.Array:
        return self._each(lambda _, x: x.entropy())

    def _each(self, function: Any) -> PyTree:
        return gathered([(own, function(own, x)) for own, x in self.parts], self.rows)
