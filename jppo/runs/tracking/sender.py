"""The script `python sender.py TRACKER FOLDER`, which sends the folder's run as it grows.

It imports neither jppo nor JAX. When its standard input closes, it sends the rest and ends, with
the status 0 if that is all there.
"""

import importlib
import json
import logging
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

# After the run's end, it gives up once the tracker has not answered for this long.
_PATIENCE = 30.0
_SECONDS_BETWEEN_LOOKS, _SECONDS_AFTER_AN_ERROR = 2.0, 20.0
_MOST_VALUES = 1000  # which MLflow takes in one request
# A step, and the values that one run has there.
Point = tuple[int, dict[str, float]]


class Wandb:
    """Its client keeps a queue of its own, so only `end` shows that anything has arrived.

    It passes over a step that it already has.
    """

    is_queued = True

    def __init__(self, entry: dict[str, Any], group: str | None, config: dict[str, Any]) -> None:
        self._library = wandb = importlib.import_module("wandb")
        of_this_process = {"x_disable_stats": True, "x_disable_meta": True, "disable_git": True}
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "jppo"),
            id=entry["id"],
            name=entry["name"],
            group=group or os.environ.get("WANDB_RUN_GROUP"),
            config=config,
            resume="allow",
            reinit="create_new",
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, save_code=False, **of_this_process),
        )
        self._run.define_metric("video", step_metric="video_step")

    def log(self, points: list[Point]) -> None:
        for step, values in points:
            self._run.log(values, step=step, commit=True)

    def add_video(self, path: Path, step: int) -> None:
        video = self._library.Video(str(path), caption=path.stem, format=path.suffix[1:])
        self._run.log({"video": video, "video_step": step})

    def end(self, is_finished: bool) -> None:
        self._run.finish(exit_code=int(not is_finished))


class Mlflow:
    is_queued = False

    def __init__(self, entry: dict[str, Any], group: str | None, config: dict[str, Any]) -> None:
        self._library = mlflow = importlib.import_module("mlflow")
        logging.disable(logging.WARNING)
        self._client = client = mlflow.MlflowClient()
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or group or "jppo"
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.jppo_id = '{entry['id']}'")
        tags = {"jppo_id": entry["id"], **({"group": group} if group else {})}
        run = runs[0] if runs else client.create_run(experiment, None, tags, entry["name"])
        entry |= {} if runs else {"step": 0, "videos": []}  # which another store may have got
        self._id, before = run.info.run_id, run.data.params
        texts = {_as_key(name): str(x)[:6000] for name, x in config.items()}
        client.log_batch(  # a parameter can't change, as the length of a resumed run may
            self._id,
            params=[mlflow.entities.Param(k, x) for k, x in texts.items() if k not in before],
            tags=[mlflow.entities.RunTag(k, x) for k, x in texts.items() if before.get(k, x) != x],
        )
        client.update_run(self._id, "RUNNING")

    def log(self, points: list[Point]) -> None:
        metric, now = self._library.entities.Metric, int(1000 * time.time())
        each = [metric(_as_key(k), x, now, step) for step, row in points for k, x in row.items()]
        self._client.log_batch(self._id, each)

    def add_video(self, path: Path, step: int) -> None:
        self._client.log_artifact(self._id, str(path), "videos")

    def end(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")


def _as_key(name: str) -> str:
    """MLflow takes only what would be a plain path."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


class Sender:
    """Only a step beyond the last is sent, so rows that a resume writes again are sent once."""

    def __init__(self, name: str, folder: Path, answered: Callable[[], None]) -> None:
        self._kind: type[Wandb | Mlflow] = Wandb if name == "wandb" else Mlflow
        self._folder = folder
        self._stored, self._answered = _read(folder / "tracked.json"), answered
        self._group, self._entries = (self._stored[name][x] for x in ("group", "runs"))
        for entry in self._entries:
            entry["id"] = entry["id"] or uuid.uuid4().hex[:16]
        self._store()
        self._runs: list[Any] = []
        self._offset = 0

    def catch_up(self) -> None:
        for i in range(len(self._runs), len(self._entries)):
            config = _config(_read(self._folder / "run.json"), i)
            self._runs.append(self._kind(self._entries[i], self._group, config))
            self._answered()
        rows, end = self._new_rows()
        for i, (run, entry) in enumerate(zip(self._runs, self._entries, strict=True)):
            points = [_point(row, i) for row in rows if row["step"] > entry["step"]]
            count = max(1, _MOST_VALUES // max(map(len, rows), default=1))
            for some in (points[at : at + count] for at in range(0, len(points), count)):
                run.log(some)
                entry["step"] = some[-1][0]
                self._note()
            for path in self._new_videos(entry) if len(self._runs) == 1 else ():
                run.add_video(path, _step_of(path))
                entry["videos"].append(path.name)
                self._note()
        self._offset = end
        self._answered()

    def end(self, is_finished: bool) -> None:
        for run in self._runs:
            run.end(is_finished)
            self._answered()
        self._store()

    def _new_rows(self) -> tuple[list[dict[str, Any]], int]:
        with (self._folder / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, self._offset - 1))
            if self._offset and file.read(1) != b"\n":  # the last row has been written again
                file.seek(0)
            start, data = file.tell(), file.read().rpartition(b"\n")[:2]
        rows = [json.loads(line) for line in data[0].splitlines() if line.strip()]
        return rows, start + sum(map(len, data))

    def _new_videos(self, entry: dict[str, Any]) -> list[Path]:
        found = (x for x in self._folder.glob("videos/*") if x.suffix in (".mp4", ".gif"))
        new = (path for path in found if path.name not in entry["videos"])
        return sorted(new, key=lambda path: (_step_of(path), path))

    def _note(self) -> None:
        self._answered()
        if not self._kind.is_queued:
            self._store()

    def _store(self) -> None:
        draft = self._folder / ".tracked.json.sent"
        draft.write_text(json.dumps(self._stored, indent=2))
        draft.replace(self._folder / "tracked.json")


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _config(record: dict[str, Any], index: int) -> dict[str, Any]:
    algorithm, values = record.get("algorithm") or {}, record.get("env_params") or {"values": {}}
    plain = "ppo" if record["kind"] == "ppo" else record["config"]["algorithm"]
    return {
        **record["config"],
        "env": record["config"]["env"] or record.get("env_name"),
        "algorithm": (algorithm.get("name") or "unnamed") if algorithm else plain,
        **algorithm.get("hyperparams", {}),
        **{f"env.{name}": x for name, x in values["values"].items()},
        **(record["runs"][index] if record["runs"] else {"seed": record["seed"]}),
    }


def _point(row: dict[str, Any], index: int) -> Point:
    own = {name: x[index] if isinstance(x, list) else x for name, x in row.items()}
    return own.pop("step"), {name: x for name, x in own.items() if x is not None}


def _step_of(video: Path) -> int:
    return int(match[1]) if (match := re.fullmatch(r"step-(\d+)", video.stem)) else 0


class Ending(threading.Thread):
    """It learns of the run's end, and from then on ends the process if the tracker is silent."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.has_come, self.is_finished, self._answer = threading.Event(), False, time.monotonic()

    def answered(self) -> None:
        self._answer = time.monotonic()

    def run(self) -> None:
        self.is_finished = bool(os.read(0, 8))
        self.has_come.set()
        while time.monotonic() < self._answer + _PATIENCE:
            time.sleep(0.2)
        os._exit(1)


def send(name: str, folder: Path, ending: Ending) -> int:
    sender, errors, late_errors = Sender(name, folder, ending.answered), 0, 0
    while late_errors < 3:  # two jobs that create one store or experiment at once may collide
        is_last, wait = ending.has_come.is_set(), _SECONDS_BETWEEN_LOOKS
        try:
            sender.catch_up()
            if is_last:
                sender.end(ending.is_finished)
                return 0
        except Exception as error:
            if not errors:
                cause = " ".join(str(error).split())[:300]
                print(f"jppo: warning: {name} has failed ({cause}).", file=sys.stderr, flush=True)
            errors, late_errors, wait = errors + 1, late_errors + is_last, _SECONDS_AFTER_AN_ERROR
            time.sleep(0.3)
        ending.has_come.wait(wait)
    return 1


if __name__ == "__main__":
    (ending := Ending()).start()
    # The sender of a run that was killed may still be at work.
    with filelock.FileLock(Path(sys.argv[2], ".tracked.lock")):
        status = send(sys.argv[1], Path(sys.argv[2]), ending)
    sys.exit(status)
