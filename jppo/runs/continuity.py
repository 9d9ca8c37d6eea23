"""A run that resumes, starts from or imitates another keeps what that one had, or is refused."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import unknown
from jppo.config.config import Config
from jppo.config.plain import to_plain
from jppo.envs import parameters
from jppo.policy.parts import Parts
from jppo.policy.policy import Policy
from jppo.runs.descriptions import DESCRIBED, carried_on, difference
from jppo.runs.storage.record import Record
from jppo.train.trainers import algorithm_of

CHANGEABLE = (*DESCRIBED, "env_params", "curriculum", "log")
# These env_kwargs say how an environment is run, and are no part of its task.
_OF_THE_PROCESS = ("vectorization_mode", "render_mode")


def allowed_changes(given: Any) -> list[str]:
    """The option `allow_changes` as a list of names."""
    names = given.split(",") if isinstance(given, str) else () if given is None else given
    if not isinstance(names, Collection):
        raise InputError(f"allow_changes must name parts, such as 'env,algorithm'; got {given!r}.")
    names = [str(name).strip().replace("-", "_") for name in names]
    if strangers := [name for name in names if name not in CHANGEABLE]:
        raise unknown("part in allow_changes", strangers[0], CHANGEABLE)
    return names


def how_to_allow(names: Collection[str]) -> str:
    listed = ",".join(names)
    return f"If you mean that, add --allow-changes {listed}, or allow_changes={listed!r}."


def with_same_parts(
    stored: Record, now: Record, step: int, allowed: Collection[str], folder: object
) -> Record:
    """The record to go on with from `step`, if no part differs but those that are `allowed` to."""
    if stored.descriptions is None or now.descriptions is None:
        return now
    before, after, found = stored.descriptions, now.descriptions, {}
    for name in before | after:
        if name not in after:
            found[name] = f"{name} was given, and now is not"
        elif not step:  # nothing is kept of what the other parts did
            continue
        elif name not in before:
            # A run that was not evaluated has no scores that others could be mistaken for.
            if stored.options.get("eval_every") or not name.startswith("eval_"):
                found[name] = f"{name} is new"
        elif text := difference(before[name], after[name]):
            found[name] = text.replace("PART", name, 1)
    if refused := {name: text for name, text in found.items() if name not in allowed}:
        raise InputError(
            f"The run in {folder} had another {' and '.join(refused)}: "
            f"{'; '.join(refused.values())}. Resume it with what it had. {how_to_allow(refused)}"
        )
    changes = [*(stored.changes or []), *({"step": step, "part": name} for name in found)]
    descriptions = {name: carried_on(before.get(name), x) for name, x in after.items()}
    return dataclasses.replace(now, descriptions=descriptions, changes=changes or None)


@dataclasses.dataclass(frozen=True)
class EarlierEnv:
    """What is known of the environment of a run that another starts from or imitates."""

    who: str
    env: str | None
    env_kwargs: Mapping[str, Any]
    env_params: Mapping[str, Any]
    varied_by: Collection[str]

    @classmethod
    def of_record(cls, who: str, record: Record) -> "EarlierEnv":
        return cls(
            who,
            None if "env" in record.parts else record.config["env"],
            record.config["env_kwargs"],
            record.env_params["values"] if record.env_params else {},
            record.varied_by,
        )

    def is_in(self, config: Any, parts: Parts) -> bool:
        """Whether the new run has its environment. Two objects are taken to be the same one."""
        return self.env == (config.env if parts.env is None else None)


def origins(source: Record | None, config: Any, parts: Parts) -> list[EarlierEnv]:
    """Those of a new run in its own environment: the `source` of its weights, and its teacher."""
    found = [EarlierEnv.of_record("The run that this one starts from", source)] if source else []
    references = (
        algorithm_of(config, parts.algorithm).references if isinstance(config, Config) else {}
    )
    if isinstance(teacher := references.get("teacher"), Policy):
        model, values = teacher.model, teacher.model.env.stored_values or {}
        if teacher.env_params is not None:
            values = parameters.differing(parameters.named(teacher.env_params), model.env.params)
        name, kwargs = model.config.env, model.config.env_kwargs
        found.append(EarlierEnv("The teacher", name, kwargs, values, model.env.varied_by))
    return [origin for origin in found if origin.is_in(config, parts)]


def inherited_params(
    origins: Collection[EarlierEnv], stored: Record | None, config: Any, allowed: Collection[str]
) -> dict[str, Any]:
    """The `env_params` that a run has unless it sets them itself."""
    if stored is not None:
        has_origin = origins or stored.options["init_from"]
        return stored.env_params["values"] if stored.env_params and has_origin else {}
    values = next((x.env_params for x in origins if x.env_params), {})
    kept = {name: x for name, x in values.items() if name not in config.env_kwargs}
    return {} if "env_params" in allowed else kept


def refuse_omissions(
    origin: EarlierEnv, record: Record, parts: Parts, allowed: Collection[str]
) -> None:
    """Raise if a new run leaves out a setting of its `origin`, unless that is `allowed`."""
    given = {*record.config["env_kwargs"], *_OF_THE_PROCESS}
    given |= set(record.env_params["values"] if record.env_params else ())
    given |= {name.removeprefix("env.") for label in record.runs or () for name in label}
    had = {}
    if missing := {k: x for k, x in origin.env_kwargs.items() if k not in given}:
        had["env_kwargs"] = f"env_kwargs={to_plain(missing)}"
    if record.runs and (missing := {k: x for k, x in origin.env_params.items() if k not in given}):
        had["env_params"] = f"env_params={to_plain(missing)}, which a sweep takes as env_kwargs"
    if parts.randomize is None and getattr(parts.algorithm, "curriculum", None) is None:
        had |= {name: f"its own {name}" for name in origin.varied_by}
    if left_out := {name: text for name, text in had.items() if name not in allowed}:
        raise InputError(
            f"{origin.who} was trained with {' and '.join(left_out.values())}. Give that here too, "
            f"or this run is trained without. {how_to_allow(left_out)}"
        )
