"""`jppo distill`: a student of a run, and PPO from there."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from jppo import algorithms
from jppo.base.errors import InputError
from jppo.cli import imports
from jppo.cli.parts import read_parts
from jppo.cli.training import NOTHING_KEPT, read_config_fields, resumed, run_options
from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.offline import OfflineConfig
from jppo.envs.team import WORLD_STATE
from jppo.policy.parts import NETWORK_PARTS
from jppo.runs.loading import checksum_of_weights, load_policy
from jppo.runs.progress import say
from jppo.runs.starting import start_run
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record

# A student has its own algorithm, sensors and memory, and nothing should slow its way.
_NOT_INHERITED = (
    "algorithm",
    "algorithm_kwargs",
    "actor_obs",
    "num_devices",
    "chunk_length",
    "target_kl",
    "adaptive_kl",
)
_FINETUNED = "finetuned"


def distill(args: Namespace) -> None:
    if args.out is None and args.finetune_steps is not None:
        raise InputError("--finetune-steps needs a folder: give --out DIR.")
    if args.out is not None and args.out.resolve() == args.teacher.resolve():
        raise InputError("--out is the teacher's folder. Choose another one.")
    stored, (teacher, record) = resumed(args, "distill"), _teacher(args)
    inherited = _inherited(record, args.run) if record else None
    fields, seed = read_config_fields(args, FIELDS, stored, inherited, record)
    if fields.get("actor_obs") and "critic_keys" not in vars(args):
        fields["critic_keys"] = ()
    parts = read_parts(args, fields, stored, teacher=record)
    names = parts.pop("part_names", {})

    config = Config(**fields)
    options, tuned = run_options(args) | parts, None
    steps = args.finetune_steps
    if stored is not None:
        tuned = Folder(args.out / _FINETUNED).find_record()
        steps = steps or (tuned.config["total_timesteps"] if tuned else stored.finetune_steps)
    if stored is not None and tuned is not None:
        _check_began_from_student(
            args.out, tuned, config.total_timesteps != stored.config["total_timesteps"]
        )
    finetuning = steps and config.replace(
        total_timesteps=steps, algorithm=(*config.algorithm, "finetune")
    )

    of_student = {"part_names": names | {"algorithm": "distill"}, "finetune_steps": steps}
    start_run(config, seed, algorithm=algorithms.distill(teacher), **of_student, **options)
    if args.out is None:
        say(NOTHING_KEPT)
    if finetuning:
        say("", "Fine-tuning with PPO.")
        folder = Folder(args.out / _FINETUNED)
        kept = _options_of(stored, options) if stored and not tuned else {}
        source = None if tuned and folder.checkpoints.steps() else args.out
        options |= kept | {"init_from": source, "out": folder.path}
        start_run(finetuning, seed, part_names=names or None, **options)


def _teacher(args: Namespace) -> tuple[Any, Record | None]:
    """A policy with its run's record, or a function."""
    if imports.names_function(args.teacher):
        return imports.load_player("The teacher", args.teacher), None
    record = Folder(args.teacher).record()
    own = [name for name in record.parts if name in NETWORK_PARTS]
    if own := own or [name for name, maker in record.brought.items() if maker is None]:
        raise InputError(
            f"The teacher has a {own[0]} of its own. Load it in Python with jppo.load_policy, "
            "which takes that or the algorithm that brought it, and give it to "
            "jppo.algorithms.distill."
        )
    return load_policy(args.teacher, checkpoint=args.checkpoint, run=args.run), record


def _options_of(student: Record, options: dict[str, Any]) -> dict[str, Any]:
    """Those that a resume has left out, and that were meant for the fine-tuning too."""
    kept = {k: x for k, x in student.options.items() if k in options and options[k] is None}
    if student.options.get("eval_every") is None:
        kept.pop("eval_episodes", None)  # the default, which was stored
    return kept


def _check_began_from_student(out: Path, tuned: Record, is_longer: bool) -> None:
    folder = Folder(out / _FINETUNED)
    if not folder.checkpoints.steps():
        return
    if is_longer:
        raise InputError(
            f"{folder.path} began from the student as it is now. Move that folder before you train "
            "the student further."
        )
    now = checksum_of_weights(out) if Folder(out).checkpoints.steps() else None
    if tuned.first_weights not in (None, now):
        raise InputError(
            f"{folder.path} began from another student than the one in {out}. Move that folder."
        )


def _inherited(teacher: Record, run: int | None) -> dict[str, Any]:
    config = teacher.checked_config()
    fields = vars(config.for_network() if isinstance(config, OfflineConfig) else config)
    if teacher.team is not None:  # `central_critic` hides that entry again
        fields = fields | {"critic_keys": [k for k in fields["critic_keys"] if k != WORLD_STATE]}
    label = teacher.runs[run] if teacher.runs and run is not None else {}
    return {
        name: label.get(name, value)
        for name, value in fields.items()
        if name not in _NOT_INHERITED and not name.startswith("memory")
    }
