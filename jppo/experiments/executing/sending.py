"""A job's side of a `Parcel`, which holds a spec and its options."""

import functools
import os
import sys
from typing import Any, NamedTuple

from jppo.envs.catalog import SUITES
from jppo.experiments import jobs
from jppo.experiments.specs import Spec
from jppo.hosted.workers.parcels import CannotSend, Parcel, settings_of
from jppo.runs.descriptions import objects_of
from jppo.runs.options import RunOptions

# A script may have patched these, which another process would import as they were.
_WATCHED = {"jppo", "optax", "flax", *(suite.package for suite in SUITES.values())}


class Refusal(NamedTuple):
    """Why a job's process has not done its work."""

    cause: str
    is_of_the_parcel: bool


def pack(spec: Spec, options: RunOptions, *, is_whole: bool) -> Parcel:
    code = objects_of(spec.config, spec.parts, options.eval_env)
    plain = Spec(config=spec.config, parts=spec.parts, env_params=spec.env_params)
    return Parcel.of((plain, options), code, is_whole=is_whole)


def check(parcel: Parcel, others: list[dict[str, float]]) -> tuple[jobs.Checked, Any] | Refusal:
    """What the check shows, and what `check_settings` takes."""
    try:
        found = jobs.check(*_unpacked(parcel)[:2], others)
    except Exception as error:
        return Refusal(jobs.cause_of(error), isinstance(error, CannotSend))
    modules = [name for name in [*sys.modules] if name.partition(".")[0] in _WATCHED]
    return found, {name: settings_of([name]) for name in modules}


def train(parcel: Parcel, work: jobs.Work, memory: float | None) -> str | Refusal:
    """`memory` is the job's share in bytes, if it shares a machine."""
    if memory is not None:
        os.environ["JPPO_MEMORY_GB"] = str(memory / 1e9)
    try:
        spec, options, traced = _unpacked(parcel)
    except CannotSend as error:
        return Refusal(f"Its code has changed since it was checked, since {error}.", True)
    return jobs.train(spec, options, work, traced)


@functools.lru_cache(16)
def _unpacked(parcel: Parcel) -> tuple[Spec, RunOptions, jobs.Traced]:
    """Once, since its code may change the data of a module that was sent by name."""
    spec, options = parcel.unpack()
    return spec, options, {}
