"""Which parts a training command uses: those that its options name, and those that it resumes."""

from argparse import Namespace
from typing import Any

from jppo.cli import imports
from jppo.cli.settings import read_pairs
from jppo.config.config import Config
from jppo.core.errors import InputError
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record


def read_parts(args: Namespace, fields: dict[str, Any], stored: Record | None) -> dict[str, Any]:
    """The parts as keyword arguments of `run`, with their `part_names`, or nothing."""
    source = stored or _record_given_as_config(args)
    before = (source.part_names if source else None) or {}
    names = _names(args, before)
    if stored is not None:
        _check_resumable(args, stored, names, before)
    elif source and source.algorithm and "algorithm" not in names and args.algorithm is None:
        raise InputError(
            f"The run of {args.config} had its own algorithm, and a file holds no code. Add "
            f"--algorithm {before.get('algorithm', 'module:name')}, or --algorithm ppo."
        )

    parts: dict[str, Any] = {}
    if "env" in names:
        env_kwargs = Config.parse_field("env_kwargs", fields.get("env_kwargs"))
        parts["env"] = imports.load_env(names["env"], env_kwargs)
    if "network" in names:
        parts["network"] = imports.load_network(names["network"])
    hyperparams = read_pairs("--hyperparam", getattr(args, "hyperparam", []))
    if "algorithm" in names and args.command == "offline":
        parts["algorithm"] = imports.load_offline_algorithm(names["algorithm"])
    elif "algorithm" in names:
        kept = source.algorithm["hyperparams"] if source and source.algorithm else {}
        parts["algorithm"] = imports.load_algorithm(names["algorithm"], hyperparams, kept)
    elif hyperparams:
        raise InputError(
            "--hyperparam sets a hyperparameter of --algorithm. PPO's own are options, such as "
            "--gamma 0.9."
        )
    return parts | {"part_names": names} if parts else {}


def _record_given_as_config(args: Namespace) -> Record | None:
    is_record = args.config is not None and args.config.name == "run.json"
    return Folder(args.config.parent).find_record() if is_record else None


def _names(args: Namespace, before: dict[str, str]) -> dict[str, str]:
    """The names of the parts that are objects, and not values of the config."""
    names, algorithm = {}, getattr(args, "algorithm", None)
    if imports.names_code(env := getattr(args, "name", None) or getattr(args, "env", None)):
        names["env"] = str(env)
    if args.network is not None and args.network not in imports.NETWORKS:
        names["network"] = args.network
    if algorithm is None and imports.is_shipped_algorithm(before.get("algorithm", "")):
        algorithm = before["algorithm"]
    is_field = args.command == "offline" and not imports.names_code(algorithm)
    if algorithm not in (None, "ppo") and not is_field:
        names["algorithm"] = str(algorithm)
    return names


def _check_resumable(
    args: Namespace, stored: Record, names: dict[str, str], before: dict[str, str]
) -> None:
    missing = [part for part in stored.parts if part not in names]
    problem = f"The run in {args.out} had its own {', '.join(missing)}"
    if set(missing) - {"env", "network", "algorithm"}:
        raise InputError(f"{problem}. Resume it from Python.")
    if missing:
        flags = " ".join(f"--{part} {before.get(part, 'module:name')}" for part in missing)
        raise InputError(
            f"{problem}, and jppo never imports code that a folder names. Add {flags}, or resume "
            "it from Python."
        )
