"""`Tracker`: the process that follows a run's folder, so that training never waits for a server.

The folder's `tracked.json` has, for each tracker, the `group` and a list of `runs`. Each of those
has its `name`, its `id` there, the `step` up to which it was sent, and the `videos` that were.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.base.names import TRACKERS
from jppo.base.optional import missing
from jppo.runs.storage import files
from jppo.runs.storage.folder import Folder
from jppo.sweeps.labels import runs_by_setting

_SENDER = str(Path(__file__).with_name("sender.py"))
# Neither client reports to its makers, unless the user's environment says so.
_PRIVATE = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# The sender tries again by itself, and gives up sooner once the run has ended.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}


def check_tracker(name: str | None) -> None:
    if name in TRACKERS and importlib.util.find_spec(name) is None:
        raise missing(f"Sending a run to {TRACKERS[name]}", name)


class Tracker(contextlib.AbstractContextManager["Tracker"]):
    """`tracked_as` is the group and the runs' names, if the folder has none for this tracker yet.

    If it is left without `finish`, the process sends what there is by then, and ends by itself.
    """

    def __init__(self, folder: Folder, name: str, tracked_as: tuple[str, list[str]] | None) -> None:
        self._folder, self._name = folder, name
        try:
            stored = dict(files.read_json(folder.tracked)) if folder.tracked.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{folder.tracked} is damaged ({error}). Delete it to have the run tracked anew."
            ) from None
        if name not in stored:
            group, names = tracked_as or _names_in(folder)
            runs: Any = [{"name": x, "id": None, "step": 0, "videos": []} for x in names]
            files.write_json(folder.tracked, stored | {name: {"group": group, "runs": runs}})
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", _SENDER, name, folder.path.absolute()],
            env={**_PRIVATE, **_IMPATIENT, **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # which leaves Ctrl-C to the run
        )

    def finish(self) -> bool:
        """Wait for as long as the tracker keeps answering, and say whether it has got it all."""
        self._process.communicate(b"finished")
        if self._process.returncode:
            warnings.warn(
                f"{TRACKERS[self._name]} has not got all of the run in {self._folder.path}. To "
                f"send the rest, run `jppo track {self._name}` on its folder.",
                stacklevel=2,
            )
        return not self._process.returncode

    def __exit__(self, *_: object) -> None:
        self._process.stdin.close()
        self._process.returncode = self._process.poll() or 0  # or Python warns that it still runs


def _names_in(folder: Folder) -> tuple[str | None, list[str]]:
    """A sweep is a group."""
    own, labels = folder.path.resolve().name, folder.record().runs
    if labels is None:
        return None, [own]
    settings = {i: text for text, runs in runs_by_setting(labels).items() for i in runs}
    return own, [f"{settings[i] or own}, seed={x['seed']}" for i, x in enumerate(labels)]
