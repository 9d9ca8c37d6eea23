"""Which parts a training command uses: those that its options name, and those that it resumes."""

from argparse import Namespace
from collections.abc import Collection
from typing import Any

from jppo import algorithms
from jppo.base.errors import InputError
from jppo.base.names import SUITES_RANDOMIZER
from jppo.cli import imports
from jppo.cli.commands import NETWORKS
from jppo.config.config import Config
from jppo.config.parsers import mapping, parse_argument
from jppo.runs.continuity import allowed_changes
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record


def read_parts(
    args: Namespace, fields: dict[str, Any], stored: Record | None, teacher: Record | None = None
) -> dict[str, Any]:
    """The parts as keyword arguments of `run`, with their `part_names` and any `env_params`.

    With a `teacher`, the algorithm is left to the caller, and the run inherits its `env_params`.
    """
    source = stored or teacher or record_given_as_config(args)
    before = (source.part_names if source else None) or {}
    names = _names(args, before)
    members = ((source and source.algorithm) or {}).get("name") or "?"
    if set(members.split("+")) <= algorithms.SHIPPED.keys():  # which were given as objects
        before = {"algorithm": members.replace("+", ",")} | before
    if stored is not None:
        has_algorithm = args.command == "distill" or (
            fields.get("algorithm") and args.command != "offline"
        )
        _check_resumable(args, stored, [*names, *["algorithm"] * bool(has_algorithm)], before)
    elif source is not None:
        _check_repeatable(args, source, names, before)

    parts: dict[str, Any] = {}
    if "env" in names:
        env_kwargs = Config.parse_field("env_kwargs", fields.get("env_kwargs"))
        parts["env"] = imports.load_env(names["env"], env_kwargs)
    if "network" in names:
        parts["network"] = imports.load_network(names["network"])
    if "fixed" in names:
        if not all("=" in x for x in args.fixed):
            raise InputError(f"--fixed takes NAME=DIR or NAME=module:name; got {args.fixed}.")
        pairs = (x.split("=", 1) for x in args.fixed)
        parts["fixed"] = {name: imports.load_player("--fixed", who) for name, who in pairs}
    if "randomize" in names:
        parts["randomize"] = imports.load_randomizer(names["randomize"])
    elif getattr(args, "randomize", None) == "none":
        parts["randomize"] = False
    if "algorithm" in names and args.command == "offline":
        parts["algorithm"] = imports.load_offline_algorithm(names["algorithm"])
    elif "algorithm" in names:
        parts["algorithm"] = imports.load_algorithm(names["algorithm"])
    return (parts | {"part_names": names} if parts else {}) | _env_params(
        args, stored if teacher else source
    )


def _env_params(args: Namespace, source: Record | None) -> dict[str, Any]:
    """The argument `env_params`, if the option or the run that this one follows has any."""
    values = source.env_params["values"] if source and source.env_params else {}
    if values and args.command == "sweep":
        raise InputError(
            f"The run of {args.config} had env_params, which a sweep does not take. Copy its "
            "config into a file of its own, and set them with --env-kwargs or --vary env.NAME=..."
        )
    typed = parse_argument("--env-params", mapping, getattr(args, "env_params", None))
    return {"env_params": {**values, **typed}} if values or typed else {}


def record_given_as_config(args: Namespace) -> Record | None:
    is_record = args.config is not None and args.config.name == "run.json"
    return Folder(args.config.parent).find_record() if is_record else None


def _names(args: Namespace, before: dict[str, str]) -> dict[str, str]:
    """The names of the parts that are objects, and not values of the config."""
    names, algorithm = {}, getattr(args, "algorithm", None)
    if imports.names_code(env := getattr(args, "name", None) or getattr(args, "env", None)):
        names["env"] = str(env)
    if args.network is not None and args.network not in NETWORKS:
        names["network"] = args.network
    randomize = getattr(args, "randomize", None)
    if randomize is None and before.get("randomize") == SUITES_RANDOMIZER:
        randomize = SUITES_RANDOMIZER
    if randomize not in (None, "none"):
        names["randomize"] = str(randomize)
    if fixed := getattr(args, "fixed", None):
        names["fixed"] = " --fixed ".join(fixed)
    if imports.lists_code(algorithm):
        names["algorithm"] = str(algorithm)
    return names


def _check_repeatable(
    args: Namespace, source: Record, names: Collection[str], before: dict[str, str]
) -> None:
    """A run that takes the config of another must not leave out the other's code unnoticed."""
    is_student = args.command == "distill"
    allowed = allowed_changes(args.allow_changes)
    is_varied = "randomize" in names or getattr(args, "randomize", None) is not None
    if (
        is_student
        and source.varied_by == ("curriculum",)
        and not is_varied
        and "curriculum" not in allowed
    ):
        raise InputError(
            f"The run of {args.teacher} had a curriculum, which a student can't follow. Add "
            "--randomize module:name to vary the environment's parameters, or --randomize none for "
            "the nominal ones."
        )
    ways_out = {"randomize": ", or --randomize none", "fixed": ", or --allow-changes fixed"}
    ways_out |= {"env": ""} if is_student else {"algorithm": ", or --algorithm ppo"}
    for part, way_out in ways_out.items():
        if (
            part in source.parts
            and part not in (*names, *allowed)
            and not getattr(args, part, None)
        ):
            raise InputError(
                f"The run of {args.teacher if is_student else args.config} had its own {part}, and "
                f"a file holds no code. Add --{part} {before.get(part, 'module:name')}{way_out}."
            )


def _check_resumable(
    args: Namespace, stored: Record, names: Collection[str], before: dict[str, str]
) -> None:
    missing = [part for part in stored.parts if part not in names]
    problem = f"The run in {args.out} had its own {', '.join(missing)}"
    if set(missing) - {"env", "network", "algorithm", "randomize", "fixed"}:
        raise InputError(f"{problem}. Resume it from Python.")
    if missing:
        flags = " ".join(f"--{part} {before.get(part, 'module:name')}" for part in missing)
        raise InputError(
            f"{problem}, and jppo never imports code that a folder names. Add {flags}, or resume "
            "it from Python."
        )
