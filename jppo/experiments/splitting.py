"""From a batch that has ended to a folder for each run, like that of a run that trained alone."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.config.hyperparams import HYPERPARAMS
from jppo.config.plain import to_plain
from jppo.envs import parameters, spaces
from jppo.envs.make import adapt_env
from jppo.experiments.manifest import DONE
from jppo.experiments.specs import ENV, Spec
from jppo.runs.storage import files
from jppo.runs.storage.checkpoints import Checkpoint, Score
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.log import Log, Row, read_rows
from jppo.runs.storage.record import Record
from jppo.runs.storage.tensorboard import TensorBoard


def split(batch: Folder, paths: Sequence[Path], spec: Spec) -> None:
    """Each of the `paths` is whole or absent at any time. `spec` is that of the first run."""
    record, kept = batch.record(), batch.checkpoints
    rows, best = [row for row, _ in read_rows(batch.log)], kept.best()
    latest = kept.steps()[: record.options["keep_checkpoints"]]
    loaded = {step: kept.load(step) for step in kept.steps()}
    tracked = files.read_json(batch.tracked) if batch.tracked.exists() else {}
    for i, path in enumerate(paths):
        if (path / DONE).exists() and Folder(path).log.exists():
            continue
        if path.exists():
            raise InputError(f"{path} is in the way of a run that has ended. Move it elsewhere.")
        draft, own = Folder(batch.path / "draft"), _record_of(record, i, spec)
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.write_record(own)
        _write_logs(draft, [_of_run(row, i) for row in rows], record.options["tensorboard"])
        for step, whole in sorted(loaded.items()):
            if whole is not None and (step in latest or step == best.get(i)):
                arrays = {name: x[i, ...] for name, x in whole.arrays.items()}
                checkpoint = Checkpoint(step=step, arrays=arrays, record=vars(own))
                score = kept.score(step)
                score = score and Score(**_of_run(score._asdict(), i))
                draft.checkpoints.save(checkpoint, score, keep=len(loaded))
        if tracked:
            each = {name: x | {"runs": [x["runs"][i]]} for name, x in tracked.items()}
            files.write_json(draft.tracked, each)
        files.write_bytes(draft.path / DONE, b"")
        path.parent.mkdir(exist_ok=True)
        files.rename(draft.path, path)


def _of_run(row: Row, index: int) -> dict[str, Any]:
    return {name: x[index] if isinstance(x, list) else x for name, x in row.items()}


def _write_logs(folder: Folder, rows: list[Row], for_tensorboard: bool) -> None:
    rows = [{name: float("nan") if x is None else x for name, x in row.items()} for row in rows]
    logs: list[Log | TensorBoard] = [Log(folder.log)]
    logs += [TensorBoard(folder.tensorboard, 0, {"": [0]})] if for_tensorboard else []
    for log in logs:
        log.write(rows)
        log.sync()
        log.close()


def _record_of(record: Record, index: int, first: Spec) -> Record:
    assert record.runs is not None
    values = dict(record.runs[index])
    seed, spec = values.pop("seed"), first.with_values(values)
    config = {name: getattr(spec.config, name) for name in values.keys() & HYPERPARAMS}
    config |= {"algorithm_kwargs": spec.config.algorithm_kwargs, "num_devices": 1}
    own = {"hyperparams": spec.algorithm.hyperparams}
    return dataclasses.replace(
        record,
        config=record.config | config,
        seed=seed,
        runs=None,
        algorithm=record.algorithm and record.algorithm | own,
        env_params=_env_params(spec) if any(name.startswith(ENV) for name in values) else None,
    )


def _env_params(spec: Spec) -> dict[str, Any] | None:
    env = adapt_env(spec.config.env, spec.config.env_kwargs, spec.parts.env)
    values = parameters.differing(parameters.given_values(env, spec.env_params), env.params)
    actions = spaces.to_plain(parameters.with_defaults(env, values).action_space)
    return {"values": to_plain(values), "actions": actions} if values else None
