"""`jppo train`, `jppo sweep` and `jppo offline`. On several nodes, only the first prints."""

import contextlib
import time
from argparse import Namespace
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.cli import imports
from jppo.cli.algorithm import algorithm_fields, with_hyperparams
from jppo.cli.commands import NETWORKS
from jppo.cli.parts import read_parts, record_given_as_config
from jppo.cli.settings import read_population, read_settings
from jppo.config import presets
from jppo.config.config import Config
from jppo.config.conversions import brax, sb3
from jppo.config.conversions.settings import overridden
from jppo.config.documents import refuse_import
from jppo.config.fields import FIELDS
from jppo.config.files import read_fields
from jppo.config.offline import OFFLINE_FIELDS
from jppo.config.parsers import parse_argument, whole
from jppo.runs.continuity import allowed_changes
from jppo.runs.diagnosis.entry import as_lines, diagnose
from jppo.runs.loading import network_fields
from jppo.runs.preparing import stored_record
from jppo.runs.progress import say
from jppo.runs.starting import start_offline, start_run, start_sweep
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record
from jppo.runs.summaries import summarize

_OPTIONS = (
    *("out", "resume", "overwrite", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "eval_randomize", "eval_opponent"),
    *("eval_greedy", "eval_metric", "tensorboard", "init_from", "allow_changes"),
    *("env_workers", "env_timeout", "tracker", "video_every"),
)
NOTHING_KEPT = "Nothing is kept. Give --out DIR for a log and checkpoints."


def train(args: Namespace) -> None:
    stored = resumed(args, "train")
    fields, seed = read_config_fields(args, FIELDS, stored)
    own = read_parts(args, fields, stored)
    is_plain = args.config is None and args.from_brax is None and args.from_sb3 is None
    config = config_of(args, fields, stored, own, has_own_preset=is_plain)
    config, own = with_hyperparams(args, config, own, stored or record_given_as_config(args))
    if findings := diagnose(start_run(config, seed, **own, **run_options(args))):
        say("", "What may have kept it from learning:", *as_lines(findings), "")
    if args.out is None:
        say(NOTHING_KEPT)


def sweep(args: Namespace) -> None:
    stored = resumed(args, "sweep")
    fields, seed = read_config_fields(args, FIELDS, stored)
    before = (stored and stored.runs) or []
    seeds = list(dict.fromkeys(label["seed"] for label in before)) or list(range(8))
    if seed is not None or args.seeds is not None:
        first = seeds[0] if seed is None else parse_argument("seed", whole(0, 2**32 - 1), seed)
        seeds = list(range(first, first + (args.seeds or len(seeds))))
    settings = read_settings(args.vary, args.samples, seeds[0])
    if before and not args.vary:
        settings = [{k: v for k, v in label.items() if k != "seed"} for label in before]
    own = read_parts(args, fields, stored)
    config = config_of(args, fields, stored, own, has_own_preset=False)
    config, own = with_hyperparams(args, config, own, stored or record_given_as_config(args))
    population = read_population(
        args, stored.population if stored else None, config.total_timesteps
    )
    if args.out is None and not args.resume:
        args.out = Path("runs", time.strftime("sweep-%Y%m%d-%H%M%S"))
    options = {"runs_per_batch": args.runs_per_batch, "population": population, **run_options(args)}
    result = start_sweep(config, settings, seeds=seeds, **own, **options)
    record = stored_record(args.out)
    metric = record.options.get("eval_metric") if record else None
    team = result.policy.model.env.team
    if metric is None and team and team.sides:  # no one table ranks rivals
        for name in (f"episode_return/{side}" for side in team.sides):
            say("", f"By {name}:", str(summarize(result, metric=name)))
        return
    say("", str(summarize(result, metric=metric)), "", f"Saved {Folder(args.out).summary}")


def offline(args: Namespace) -> None:
    stored = resumed(args, "offline")
    fields, seed = read_config_fields(args, OFFLINE_FIELDS, stored)
    own, data = read_parts(args, fields, stored), args.data[0] if len(args.data) == 1 else args.data
    start_offline(fields, data, seed, **own, **run_options(args))
    if args.out is None:
        say(NOTHING_KEPT)


def resumed(args: Namespace, command: str) -> Record | None:
    stored = stored_record(args.out) if args.resume else None
    if stored is not None:
        began = "offline" if stored.kind == "offline" else "sweep" if stored.runs else "train"
        if (stored.part_names or {}).get("algorithm") == "distill":
            began = "distill"
        if began != command:
            raise InputError(
                f"The run in {args.out} is one of `jppo {began}`. Resume it with that."
            )
    return stored


def read_config_fields(
    args: Namespace,
    known: Collection[str],
    stored: Record | None,
    inherited: Mapping[str, Any] | None = None,
    teacher: Record | None = None,
) -> tuple[dict[str, Any], Any]:
    """The fields and the seed. Options override the file, and that the run which is resumed."""
    fields = dict((inherited or {}) if stored is None else stored.config)
    fields.pop("num_devices", None)  # this machine may have fewer
    has_preset = (getattr(args, "preset", None) or "none").lower() != "none"
    of_preset = presets.fields_of(args.preset, {}) if has_preset else {}
    if stored is not None:
        fields |= of_preset | {"env": fields["env"]}
    kind = "offline" if args.command == "offline" else "ppo"
    of_file = {} if args.config is None else read_fields(args.config, kind)
    if record := record_given_as_config(args):  # which also knows the options that it was given
        of_file["algorithm"] = record.config["algorithm"]
    fields |= of_file
    typed = {name: value for name, value in vars(args).items() if name in known}
    if getattr(args, "name", None) is not None:
        typed["env"] = args.name
    for name, value in NETWORKS.get(args.network, {}).items():
        if typed.setdefault(name, value) != value:
            raise InputError(f"--network {args.network} means --{name} {value}. Give only one.")
    for name in ("env", "algorithm"):
        if imports.names_code(typed.get(name)):  # an object, and no value of the config
            del typed[name]
    if kind == "ppo":
        typed = algorithm_fields(typed.pop("algorithm", None), of_preset | fields) | typed
    if "env" not in typed:
        refuse_import(fields.get("env"))
    if converted := _converted(args, (fields | typed).get("env"), of_file | typed):
        fields = overridden(fields | converted, of_file | typed)
    else:
        fields |= typed
    fields |= _kept_env_kwargs(args, fields, stored, teacher)
    seed = fields.pop("seed", None)
    return fields, seed if args.seed is None else args.seed


def _kept_env_kwargs(
    args: Namespace, fields: Mapping[str, Any], stored: Record | None, teacher: Record | None
) -> dict[str, Any]:
    """A run in the environment of --init-from or of its teacher has the same `env_kwargs`.

    Those that it is given go on top.
    """
    init_from = getattr(args, "init_from", None)
    if teacher is None and init_from is None:
        return {}
    source = stored or teacher or stored_record(init_from)
    if source is None or "env_kwargs" in allowed_changes(args.allow_changes):
        return {}
    env = getattr(args, "name", None) or getattr(args, "env", None) or fields.get("env")
    if env != (source.part_names or {}).get("env", source.config["env"]):
        return {}
    given = Config.parse_field("env_kwargs", fields.get("env_kwargs", {}))
    return {"env_kwargs": {**source.config["env_kwargs"], **given}}


def _converted(args: Namespace, env: str | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of --from-brax or --from-sb3, whose sizes follow the `changes` on top."""
    if getattr(args, "from_sb3", None) is not None:
        return sb3.fields_of(args.from_sb3, env, args.entry, changes)
    if getattr(args, "entry", None) is not None:
        raise InputError("--entry needs --from-sb3 FILE.")
    if (source := getattr(args, "from_brax", None)) is not None:
        return brax.fields_of(None if source is True else source, env, changes)
    return {}


def config_of(
    args: Namespace,
    fields: dict[str, Any],
    stored: Record | None,
    own: dict[str, Any],
    has_own_preset: bool,
) -> Config:
    if fields.get("env") is None and "env" not in own:
        raise InputError(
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
    if has_own_preset and args.init_from is None and fields.get("env") in presets.names():
        if fields.get("algorithm") or own.keys() - {"randomize", "env_params", "part_names"}:
            say(
                f"Using the plain defaults, since the preset for {fields['env']} is tuned for PPO "
                "with the built-in network. For a fair comparison, run that with --preset none."
            )
            return Config(**fields)
        with contextlib.suppress(InputError):
            config = Config.preset(fields["env"], **fields)
            say(f"Using the preset for {config.env}. For the plain defaults, add --preset none.")
            return config
        config = Config(**fields)
        say(f"Using the plain defaults, since the options don't suit the preset for {config.env}.")
        return config
    return Config(**fields)


def run_options(args: Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _OPTIONS if hasattr(args, name)}
    if opponent := options.get("eval_opponent"):
        options["eval_opponent"] = imports.load_player("--eval-opponent", opponent)
    return options
