"""`jppo train`, `jppo sweep` and `jppo offline`. On several hosts, only the first prints."""

import contextlib
import time
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jppo.cli.settings import read_settings
from jppo.jobs import hosts
from jppo.offline.config import OFFLINE_FIELDS
from jppo.ppo import presets
from jppo.ppo.config import Config
from jppo.ppo.options import FIELDS
from jppo.runs.entry import run, run_offline, run_sweep
from jppo.runs.launch import stored_record
from jppo.runs.loading import network_fields
from jppo.storage.configs import read_fields
from jppo.storage.folder import Folder, Record
from jppo.sweeps.summary import summarize

_OPTIONS = (
    *("out", "resume", "overwrite", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "tensorboard", "init_from"),
)
_NOTHING_KEPT = "Nothing is kept. Give --out DIR for a log and checkpoints."


def train(args: Namespace) -> None:
    stored = _resumed(args, "train")
    fields, seed = _fields(args, FIELDS, stored)
    run(_config(args, fields, stored, has_own_preset=args.config is None), seed, **_options(args))
    if args.out is None:
        _say(_NOTHING_KEPT)


def sweep(args: Namespace) -> None:
    stored = _resumed(args, "sweep")
    fields, seed = _fields(args, FIELDS, stored)
    before = (stored and stored.runs) or []
    seeds = list(dict.fromkeys(label["seed"] for label in before)) or list(range(8))
    if seed is not None or args.seeds is not None:
        first = seeds[0] if seed is None else int(seed)
        seeds = list(range(first, first + (args.seeds or len(seeds))))
    settings = read_settings(args.vary, args.samples, seeds[0])
    if before and not args.vary:
        settings = [{k: v for k, v in label.items() if k != "seed"} for label in before]
    config = _config(args, fields, stored, has_own_preset=False)
    if args.out is None and not args.resume:
        args.out = Path("runs", time.strftime("sweep-%Y%m%d-%H%M%S"))
    result = run_sweep(
        config, settings, seeds=seeds, runs_per_batch=args.runs_per_batch, **_options(args)
    )
    _say("", str(summarize(result, result.labels)), "", f"Saved {Folder(args.out).summary}")


def offline(args: Namespace) -> None:
    fields, seed = _fields(args, OFFLINE_FIELDS, _resumed(args, "offline"))
    run_offline(fields, args.data[0] if len(args.data) == 1 else args.data, seed, **_options(args))
    if args.out is None:
        _say(_NOTHING_KEPT)


def _resumed(args: Namespace, command: str) -> Record | None:
    stored = stored_record(args.out) if args.resume else None
    if stored is not None:
        began = "offline" if stored.kind == "offline" else "sweep" if stored.runs else "train"
        if began != command:
            raise ValueError(
                f"The run in {args.out} is one of `jppo {began}`. Resume it with that."
            )
        if stored.parts:
            raise ValueError(
                f"The run in {args.out} had its own {', '.join(stored.parts)}. Resume it from "
                "Python."
            )
    return stored


def _fields(
    args: Namespace, known: Collection[str], stored: Record | None
) -> tuple[dict[str, Any], Any]:
    """The fields and the seed. Options override the file, and that the run which is resumed."""
    fields = {} if stored is None else dict(stored.config)
    fields.pop("num_devices", None)  # this machine may have fewer
    if stored is not None and (getattr(args, "preset", None) or "none").lower() != "none":
        fields |= presets.fields_of(args.preset, {}) | {"env": fields["env"]}
    fields |= {} if args.config is None else read_fields(args.config)
    fields |= {name: value for name, value in vars(args).items() if name in known}
    if getattr(args, "name", None) is not None:
        fields["env"] = args.name
    seed = fields.pop("seed", None)
    return fields, seed if args.seed is None else args.seed


def _config(
    args: Namespace, fields: dict[str, Any], stored: Record | None, has_own_preset: bool
) -> Config:
    if fields.get("env") is None:
        raise ValueError(
            "the following arguments are required: ENV (or env in the file of --config)"
        )
    if stored is not None:
        return Config(**fields)
    if args.init_from is not None:
        source = stored_record(args.init_from) or Folder(args.init_from).record()
        fields = network_fields(source) | fields
    if args.preset is not None:
        is_off = args.preset.lower() == "none"
        return Config(**fields) if is_off else Config.preset(args.preset, **fields)
    if has_own_preset and args.init_from is None and fields["env"] in presets.names():
        with contextlib.suppress(ValueError):
            config = Config.preset(fields["env"], **fields)
            _say(f"Using the preset for {config.env}. For the plain defaults, add --preset none.")
            return config
        config = Config(**fields)
        _say(f"Using the plain defaults, since the options don't suit the preset for {config.env}.")
        return config
    return Config(**fields)


def _options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _OPTIONS if hasattr(args, name)}


def _say(*lines: str) -> None:
    if hosts.is_first():
        print(*lines, sep="\n", flush=True)
