"""All that comes before a run writes anything: its job, its record and its checks."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.compile.devices import check_nodes_alike
from jppo.config.parsers import parse_argument, whole
from jppo.config.plain import PathLike, from_json, to_json
from jppo.envs import catalog
from jppo.policy.parts import Parts
from jppo.runs import cluster, continuity, loading, rebuilding, records
from jppo.runs.descriptions import Watch, objects_of, registered
from jppo.runs.evaluating import Evaluator, open_evaluator
from jppo.runs.filming import Camera
from jppo.runs.goals import Goal, choose_goal
from jppo.runs.history import MetricHistory
from jppo.runs.jobs.base import Job
from jppo.runs.options import RunOptions
from jppo.runs.storage import files
from jppo.runs.storage.folder import Folder
from jppo.runs.storage.record import Record
from jppo.runs.storage.tensorboard import tensorboard_module
from jppo.runs.tracking.tracker import check_tracker

# It takes the config, the seed, the parts, the `env_params` that the run inherits, and the options.
MakeJob = Callable[[Any, int, Parts, Mapping[str, Any], RunOptions], Job]


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a loop begins. `state` is a function, since making one compiles.

    `seconds` are those of the training so far, or NaN if the log does not say.
    """

    state: Callable[[], PyTree]
    updates: int = 0
    history: MetricHistory = dataclasses.field(default_factory=MetricHistory)
    seconds: float = 0.0


class PreparedRun(NamedTuple):
    """`start` is None for a resume. `stored` is the record that it goes on from."""

    job: Job
    goal: Goal
    evaluator: Evaluator | None
    camera: Camera | None
    options: RunOptions
    record: Record
    stored: Record | None
    start: Start | None
    watch: Watch


def stored_record(out: PathLike | None) -> Record | None:
    """The record in the first node's `out`, on every node."""

    def read() -> str | None:
        record = None if out is None else Folder(out).find_record()
        return None if record is None else to_json(vars(record))

    text = cluster.on_first(read)
    return Record(**from_json(text)) if text else None


def prepare(
    stack: contextlib.ExitStack,
    make_job: MakeJob,
    config: Any,
    seed: int | None,
    parts: Parts,
    options: RunOptions,
) -> PreparedRun:
    """Make the job, which checks all that can be checked."""
    check_nodes_alike()
    allowed = continuity.allowed_changes(options.allow_changes)
    stored = stored_record(options.out) if options.resume else None
    source, step = None, 0
    if stored is not None:
        step = cluster.on_first(
            lambda: max(Folder(options.out or "").checkpoints.steps(), default=0)
        )
        options = _continuing(options, stored, step, allowed)
        config, seed = records.inherit(config, stored), stored.seed if seed is None else seed
    else:
        options = options.continuing({})
        if options.init_from is not None and (source := stored_record(options.init_from)):
            config = records.with_choices_of(config, source)
    seed = parse_argument("seed", whole(0, 2**32 - 1), 0 if seed is None else seed)
    if options.tensorboard:
        tensorboard_module()
    check_tracker(options.tracker)

    is_kept = options.out is not None and cluster.is_first()
    watch = Watch(objects_of(config, parts, options.eval_env) if is_kept else {})
    origins = continuity.origins(source, config, parts)
    inherited = continuity.inherited_params(origins, stored, config, allowed)
    all_parts = rebuilding.for_training(stored or source, config, parts)
    try:
        job = make_job(config, seed, all_parts, inherited, options)
        stack.callback(job.close)
    except InputError as error:
        if inherited and stored is None and "env_params" in str(error):
            error.add_note(
                f"This run inherits env_params from the one that it starts from or imitates, and "
                f"can do without them. {continuity.how_to_allow(['env_params'])}"
            )
        raise
    game_length = job.config.actual_timesteps if job.model.env.in_turns else None
    options = options.completed(game_length, job.population.every if job.population else None)
    record = records.record_of(job, None if job.labels else seed, parts, options, stored or source)
    if stored is not None:
        record = records.continued(stored, record, options.out)
    goal = choose_goal(job.model.env, options.eval_metric, bool(options.eval_every), job.population)
    if evaluator := open_evaluator(job, goal, parts, options):
        stack.callback(evaluator.close)
    if camera := options.video_every and Camera(job, parts, options):
        stack.callback(camera.close)
    start = first_start(job, options) if stored is None else None
    for origin in origins if stored is None else ():
        continuity.refuse_omissions(origin, record, parts, allowed)

    def complete() -> None:
        nonlocal record
        if is_kept:
            record = _described(record, watch, job, parts, options, evaluator)
        if is_kept and options.init_from is not None and not step:
            weights = loading.checksum_of_weights(options.init_from)
            record = dataclasses.replace(record, first_weights=weights)
        if stored is not None:
            record = continuity.with_same_parts(stored, record, step, allowed, options.out)

    cluster.on_first(complete)
    return PreparedRun(job, goal, evaluator, camera or None, options, record, stored, start, watch)


def first_start(job: Job, options: RunOptions) -> Start:
    if (source := options.init_from) is None:
        return Start(job.start)
    arrays = cluster.on_first(lambda: loading.read_weights(source, job.model.config))
    weights = loading.first_weights(arrays, job.trainer, source)
    return Start(lambda: job.start(weights))


def _continuing(options: RunOptions, stored: Record, step: int, allowed: list[str]) -> RunOptions:
    """`options`, with those of the `stored` run where none was given."""
    # Whatever else a file may list, such as another `out`, is not for a folder to decide.
    names = {*options.kept(), "eval_opponent"}
    kept = {name: x for name, x in stored.options.items() if name in names}
    source = options.init_from
    if source is not None and kept["init_from"] not in (None, source):  # it may have been moved
        weights = cluster.on_first(lambda: loading.checksum_of_weights(source))
        kept |= {"init_from": source} if not step or weights == stored.first_weights else {}
    if "eval_opponent" in allowed and not isinstance(kept.get("eval_opponent"), str):
        kept.pop("eval_opponent", None)
    if options.eval_env is None and "eval_env" not in allowed:
        catalog.refuse_import(stored.eval_env)
        options = dataclasses.replace(options, eval_env=stored.eval_env)
    return options.continuing(kept)


def _described(
    record: Record,
    watch: Watch,
    job: Job,
    parts: Parts,
    options: RunOptions,
    evaluator: Evaluator | None,
) -> Record:
    more: dict[str, Any] = {"eval_opponent": evaluator and evaluator.opponent}
    envs = {"env": job.model.env}
    if parts.env is None:
        more["env"] = registered(job.config.env)
    if isinstance(name := options.eval_env, str):
        more["eval_env"] = {name: registered(name)}
    elif evaluator is not None:
        envs["eval_env"] = evaluator.runner.env
    return dataclasses.replace(
        record, descriptions=watch.descriptions(more, envs, files.versions())
    )
