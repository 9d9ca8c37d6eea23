"""The checkpoints of a run: one folder each, named by its step, which is whole or absent."""

import contextlib
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from jppo.runs.storage import files
from jppo.runs.storage.arrays import Arrays, read_arrays, write_arrays

_MANIFEST, _STATE, _DRAFT = "checkpoint.json", "state", ".draft-"
# An evaluation's return outranks any training return: (is it one, the return).
Score = tuple[bool, float]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    step: int
    arrays: Arrays


@dataclass(frozen=True)
class Checkpoints:
    path: Path

    def steps(self) -> list[int]:
        """Newest first."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        return sorted((int(n) for n in names if n.isdecimal() and n == str(int(n))), reverse=True)

    def score(self, step: int) -> Score | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            manifest = files.read_json(self.path / str(step) / _MANIFEST)
            return bool(manifest["evaluated"]), float(manifest["score"])
        return None

    def best(self) -> int | None:
        """The step with the highest score, and of equal ones the newest."""
        scored = [(score, step) for step in self.steps() if (score := self.score(step))]
        return max(scored)[1] if scored else None

    def save(self, checkpoint: Checkpoint, score: Score | None, keep: int) -> None:
        """Add `checkpoint`, and then drop all but the last `keep` and the best."""
        self.path.mkdir(exist_ok=True)
        draft = self.path / f"{_DRAFT}{checkpoint.step}"
        try:
            draft.mkdir()
            manifest = {
                "format": files.FORMAT,
                "step": checkpoint.step,
                "score": score and score[1],
                "evaluated": bool(score and score[0]),
                "versions": files.versions(),
                "state": write_arrays(draft / _STATE, checkpoint.arrays),
            }
            files.write_json(draft / _MANIFEST, manifest)
            files.rename(draft, self.path / str(checkpoint.step))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for step in set(self.steps()[keep:]) - {self.best()}:
            (self.path / str(step)).rename(self.path / f"{_DRAFT}{step}")
        self.drop_drafts()

    def load(self, which: str | int = "last") -> Checkpoint | None:
        """The "last", the "best" or that of a step. A damaged last one gives way to the next."""
        steps = self.steps()
        if not steps:
            return None
        if which == "best" and (which := self.best() or "best") == "best":
            raise ValueError(f"No checkpoint in {self.path} has a score, so none is the best.")
        if which != "last":
            if str(which) not in map(str, steps):
                raise ValueError(
                    f"{self.path} has no checkpoint {which!r}: give last, best or one of {steps}."
                )
            steps = [int(which)]
        problems: list[str] = []
        for step in steps:
            try:
                found = self._read(step)
            except (files.NewerFormat, MemoryError, PermissionError):
                raise
            except Exception as error:  # Orbax raises all kinds
                cause = str(error).partition(" [")[0].partition("\n")[0][:200]
                problems.append(f"{self.path / str(step)} is damaged ({cause}).")
                continue
            if problems:
                warnings.warn(f"{' '.join(problems)} Using that of step {step:,}.", stacklevel=2)
            return found
        raise ValueError(f"No checkpoint can be read. {' '.join(problems)}")

    def set_aside_after(self, step: int) -> None:
        """Before going on from `step`: later ones are damaged, and are kept under another name."""
        self.drop_drafts()
        for later in (s for s in self.steps() if s > step):
            aside = Path(tempfile.mkdtemp(prefix=f"damaged-{later}-", dir=self.path))
            (self.path / str(later)).rename(aside / str(later))

    def drop_drafts(self) -> None:
        for draft in self.path.glob(f"{_DRAFT}*"):
            shutil.rmtree(draft)

    def _read(self, step: int) -> Checkpoint:
        folder = self.path / str(step)
        manifest = files.read_json(folder / _MANIFEST)
        files.check_format(manifest["format"], folder)
        if manifest["step"] != step:
            raise ValueError(f"it is the checkpoint of step {manifest['step']}")
        return Checkpoint(step=step, arrays=read_arrays(folder / _STATE, manifest["state"]))
