"""What folders and results have logged, and which of them are seeds of the same thing."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.config.plain import to_plain
from jppo.envs import parameters, spaces
from jppo.math.collectives import fetch
from jppo.offline.dataset import Spaces
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import read_columns
from jppo.sweeps.labels import Labels, labels_of


@dataclass(frozen=True, kw_only=True)
class Logged:
    """The runs of one folder or result.

    Attributes:
        name: Those with the same `name` and `env` differ only in their seeds and `labels`.
        env: The name of their environment, or "" if that is not known.
        task: What else decides the meaning of a return, such as the environment's arguments.
        method: Equal for folders that would be the same run with the same seed, or else None.
        metrics: Each is `[runs, updates]`.
        steps: The steps up to each update, if they are known.
        goal: The metric that the run was told to be ranked by.
    """

    name: str = ""
    path: Path | None = None
    env: str = ""
    task: Mapping[str, Any] = field(default_factory=dict)
    method: str | None = None
    metrics: Mapping[str, np.ndarray]
    steps: np.ndarray
    labels: Labels
    population: Mapping[str, Any] | None = None
    in_turns: bool = False
    sides: tuple[str, ...] = ()
    goal: str | None = None

    def __len__(self) -> int:
        return len(next(iter(self.metrics.values())))


def read_sources(sources: Sequence[Any], labels: Any = None) -> list[Logged]:
    """From folders, results, lists of those, and dicts from names to those.

    `labels` is a name for each source, or a dict for each run within a source.
    """
    sources, run_labels = _apply_labels([x for source in sources for x in _listed(source)], labels)
    found = []
    for i, source in enumerate(sources):
        for name, members in source.items() if isinstance(source, Mapping) else [(None, source)]:
            for member in _listed(members):
                is_folder = isinstance(member, str | os.PathLike)
                one = _of_folder(member) if is_folder else _of_result(member)
                if name is not None:
                    one = replace(one, name=str(name), method=f"called {name}", path=None)
                elif not is_folder and len(sources) > 1:
                    one = replace(one, name=f"run {i + 1}")
                one = replace(one, labels=run_labels or one.labels)
                if len(one.labels) != len(one):
                    raise InputError(f"There are {len(one.labels)} labels for {len(one)} runs.")
                found.append(one)
    return _named(found)


def _listed(source: Any) -> Sequence[Any]:
    return source if isinstance(source, list | tuple) else [source]


def _apply_labels(sources: list[Any], labels: Any) -> tuple[list[Any], Labels | None]:
    """The sources under their names, or else the labels of the runs within each source."""
    if labels is None:
        return sources, None
    labels = [labels] if isinstance(labels, str) else list(labels)
    if labels and all(isinstance(label, Mapping) for label in labels):
        return sources, labels
    if any(isinstance(source, Mapping) for source in sources):
        raise InputError("A dict of sources already names them, so leave labels out.")
    if len(labels) != len(sources):
        raise InputError(
            f"There are {len(labels)} labels for {len(sources)} sources. Give a name for each "
            "source, or the labels of a sweep's plan."
        )
    return [{str(label): source} for label, source in zip(labels, sources, strict=True)], None


def _of_folder(source: str | os.PathLike[str]) -> Logged:
    folder = Folder(source)
    record, (steps, metrics) = folder.record(), read_columns(folder.log)
    if not len(steps):
        raise InputError(f"The run in {folder.path} has logged nothing yet.")
    path, part_names = Path(os.path.abspath(folder.path)), record.part_names or {}
    alike = [
        record.config | {"num_devices": None},
        # A record can tell one part of the user's from another only if it has a name.
        path if set(record.parts) - set(part_names) else None,
        [record.data, part_names, record.algorithm, record.population],
        record.options["init_from"],
    ]
    env = None if "env" in record.parts else record.config["env"]
    known = Spaces.from_plain(record.spaces)
    values = record.env_params["values"] if record.env_params else {}
    return Logged(
        name=path.name,
        path=path,
        env=env or record.env_name or part_names.get("env", ""),
        task=_task(record.config["env_kwargs"], values, known.observation, known.action),
        method=json.dumps(to_plain(alike)),
        metrics={name: x for name, x in metrics.items() if name != "seconds"},
        steps=steps,
        labels=record.runs or [{}],
        population=record.population,
        in_turns=record.players > 1,
        sides=tuple(record.sides),
        goal=record.options.get("eval_metric"),
    )


def _of_result(result: Any) -> Logged:
    if not hasattr(result, "metrics"):
        raise InputError(f"Expected a run's folder or a result; got {type(result).__name__}.")
    metrics = {name: np.asarray(x) for name, x in fetch(dict(result.metrics)).items()}
    updates = next(iter(metrics.values())).shape[-1]
    learner = getattr(result.state, "learner", None)
    steps = learner and fetch(learner.steps)
    total = updates if steps is None else float(np.max(steps.high * 2.0**32 + steps.low))
    found = Logged(
        metrics={name: x.reshape(-1, updates) for name, x in metrics.items()},
        steps=np.arange(1, updates + 1) * total / updates,
        labels=labels_of(result),
    )
    try:
        model = result.policy.model
    except (InputError, AttributeError):  # it has forgotten its network, or never had one
        return found
    env, params, values = model.env, learner and learner.env_params, {}
    if params is not None and len(found) == 1:
        values = parameters.differing(parameters.named(params), env.params)
    return replace(
        found,
        env=model.config.env or env.name,
        task=_task(model.config.env_kwargs, values, env.observation_space, env.action_space),
        in_turns=env.in_turns,
        sides=tuple(env.team.sides) if env.team else (),
    )


def _task(kwargs: Mapping[str, Any], params: Mapping[str, Any], *seen: Any) -> dict[str, Any]:
    observations, actions = map(spaces.outline, seen)
    values = {f"env.{name}": x for name, x in params.items()}
    return to_plain({**kwargs, **values, "observations": observations, "actions": actions})


def _named(found: list[Logged]) -> list[Logged]:
    """With one name for all that are seeds of the same thing, and another for any other."""
    envs = {one.env for one in found} - {""}
    only = envs.pop() if len(envs) == 1 else ""  # in whose panel those of an unknown one go
    groups: dict[Any, list[int]] = {}
    for i, one in enumerate(found):
        task = json.dumps(one.task, sort_keys=True)
        groups.setdefault((one.env, task, one.method or i), []).append(i)
    alike: dict[tuple[str, str], list[list[int]]] = {}
    for members in groups.values():
        first, *others = dict.fromkeys(found[i].name for i in members)
        name = f"{first} to {others[-1]}" if others else first
        alike.setdefault((found[members[0]].env or only, name), []).append(members)
    found, taken = list(found), Counter[tuple[str, str]]()
    for (env, shared), namesakes in alike.items():
        names = _told_apart(shared, [found[members[0]] for members in namesakes])
        for name, members in zip(names, namesakes, strict=True):
            for i in members:
                found[i] = replace(found[i], env=env, name=name + "'" * taken[env, name])
            taken[env, name] += 1
    return found


def _told_apart(name: str, namesakes: Sequence[Logged]) -> list[str]:
    """By the folders that they lie in, or by how their tasks differ."""
    if len(namesakes) == 1:
        return [name]
    parents = [one.path.parent for one in namesakes if one.path]
    if len(set(parents)) == len(namesakes):
        root = os.path.commonpath(parents)
        return [str(parent.relative_to(root) / name) for parent in parents]
    if len({one.env for one in namesakes}) > 1:
        return [name if one.env else f"{name}: unknown environment" for one in namesakes]
    keys = dict.fromkeys(key for one in namesakes for key in one.task)
    tasks = [{key: one.task.get(key, "default") for key in keys} for one in namesakes]
    varied = [key for key in keys if any(task[key] != tasks[0][key] for task in tasks)]
    details = (", ".join(f"{key}={task[key]!s:.40}" for key in varied) for task in tasks)
    return [": ".join(filter(None, (name, text))) for text in details]
