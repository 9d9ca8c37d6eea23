"""The entry point that brings a model of Stable-Baselines3 in, as a run that has taken no step."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jppo.base.paths import local_path
from jppo.config.config import Config
from jppo.config.plain import PathLike
from jppo.importing import weights
from jppo.importing.archive import read_archive
from jppo.importing.statistics import read_normalization
from jppo.policy.parts import Parts
from jppo.runs.launch import RunResult, claim
from jppo.runs.options import RunOptions
from jppo.runs.preparing import prepare
from jppo.runs.starting import job_maker
from jppo.runs.storage.arrays import to_arrays
from jppo.runs.storage.folder import Folder
from jppo.runs.writer import RunWriter


def load_sb3(
    path: PathLike,
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    normalization: Any = None,
    activation: str | None = None,
    out: PathLike | None = None,
) -> RunResult:
    """The actor and the critic in a `.zip` of Stable-Baselines3's PPO, or of MaskablePPO.

    It takes the policies for vectors, images and dicts, with or without gSDE. No code in the file
    runs. A layer or an activation that jppo has no equal of is refused. It needs the extra `torch`.

    Args:
        path: The file that `model.save` wrote.
        env: The environment that it was trained in, with its wrappers: a name, or what `run` takes.
        env_kwargs: As in `Config`.
        normalization: If it was trained under `VecNormalize`, that object. Or its arrays, as a dict
            or an `.npz` file: `mean` and `var`, which for a dict observation are `mean/KEY` and
            `var/KEY`. Add `clip_obs` and `epsilon` unless they were the defaults, and for
            fine-tuning `return_var`, which is `ret_rms.var`. If it normalized only rewards,
            `{"norm_obs": False}` says so.
        activation: That of the MLP, if the file has a function in place of one of torch's classes.
        out: A new folder to write it to as a run, for `init_from` and for the command line.

    Returns:
        A result with the `policy`, and a `config` of the model's own settings to fine-tune with. A
        schedule is code, so a learning rate that had one is 3e-4 there, and a clip range 0.2.
    """
    archive = read_archive(local_path(path, "path"))
    known, fields = read_normalization(normalization, archive), weights.network_fields(archive)
    fields |= known.fields(has_images=bool(fields["image_features"]))
    fields |= {"activation": archive.activation(activation), "env_kwargs": env_kwargs or {}}
    name, parts = (env, Parts()) if isinstance(env, str) else (None, Parts(env=env))
    config = Config.from_sb3(archive.settings(), **fields).replace(env=name)
    options = RunOptions(out=out, progress=False, env_workers=0)
    with contextlib.ExitStack() as stack:
        run = prepare(stack, job_maker(None), config, 0, parts, options)
        job = run.job
        state = job.start((weights.parameters(archive, job.model), known.statistics(job.model)))
        if out is not None:
            claim(stack, folder := Folder(out), None, options)
            writer = RunWriter(folder, run.record, 0, run.options, run.watch.revised)
            stack.callback(writer.close)
            writer.save(0, to_arrays(job.export(state)), None)
        policy = job.policy(state)
    return RunResult(state=state, metrics={}, _policy=policy, config=job.config, labels=None)
