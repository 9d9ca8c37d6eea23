"""`jppo experiment`, `jppo compare`, `jppo tune` and `jppo track`."""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from jppo.base.errors import InputError
from jppo.cli import training
from jppo.cli.algorithm import with_hyperparams
from jppo.cli.experiment_files import read_experiment
from jppo.cli.parts import read_parts, record_given_as_config
from jppo.cli.settings import read_space
from jppo.config.fields import FIELDS
from jppo.config.parsers import mapping, parse_argument
from jppo.experiments import entry
from jppo.experiments.comparing import comparison
from jppo.experiments.reading import DIVERGED, DONE, read_runs
from jppo.experiments.table import load_runs
from jppo.experiments.tuning import entry as tuning
from jppo.experiments.tuning.search import BEST
from jppo.runs.progress import say
from jppo.runs.storage import files
from jppo.runs.storage.folder import Folder, FolderInUse
from jppo.runs.tracking.tracker import Tracker, check_tracker


def experiment(args: Namespace) -> None:
    arguments = read_experiment(args.file, args.imports)
    typed = {name: getattr(args, name) for name in ("out", "seeds", "allow_changes", "tracker")}
    arguments |= {name: x for name, x in (typed | _executor(args)).items() if x is not None}
    arguments.setdefault("out", Path("runs", args.file.stem))
    if "seeds" not in arguments:
        raise InputError(f"{args.file} has no seeds. Add a line such as `seeds: 5`, or --seeds 5.")
    table = entry.run_experiment(**arguments, dry_run=args.dry_run, overwrite=args.overwrite)
    if table is not None:
        say(f"To compare the methods, run: jppo compare {arguments['out']}")
        if not table["status"].isin([DONE, DIVERGED]).all():
            raise SystemExit(1)


def compare(args: Namespace) -> None:
    by = args.by and [name.strip().replace("-", "_") for name in args.by.split(",")]
    scale = args.normalize and parse_argument("--normalize", mapping, args.normalize)
    table, out = load_runs(args.folders), args.out or args.folders[0]
    baselines = parse_argument("--baselines", mapping, args.baselines)
    found = comparison.compare(
        table,
        by=by,
        baseline=args.baseline,
        baselines=baselines,
        metric=args.metric,
        normalize=scale,
    )
    say(str(found), "")
    tables = {"csv": found.to_csv(), "md": found.to_markdown(), "tex": found.to_latex()}
    for ending, text in tables.items():
        files.write_bytes(out / f"comparison.{ending}", text.encode())
    for ending in ("pdf", "png"):
        found.plot(out / f"comparison.{ending}", x=args.x)
    say(f"Saved {out / 'comparison'}.csv, .md, .tex, .pdf and .png")


def tune(args: Namespace) -> None:
    fields, seed = training.read_config_fields(args, FIELDS, None)
    own = read_parts(args, fields, None)
    config = training.config_of(args, fields, None, own, has_own_preset=False)
    config, own = with_hyperparams(args, config, own, record_given_as_config(args))
    own = {name: x for name, x in own.items() if name != "part_names"}
    out = args.out or Path("runs", time.strftime("tune-%Y%m%d-%H%M%S"))
    search = {name: getattr(args, name) for name in ("trials", "seconds", "seeds", "metric")}
    options: Any = (
        training.run_options(args) | search | _executor(args) | {"out": out, "seed": seed or 0}
    )
    tuning.tune(config, read_space(args.vary) or None, **own, **options)
    say(f"To train with it, run: jppo train --config {out / BEST}")


def track(args: Namespace) -> None:
    check_tracker(args.tracker)
    paths = dict.fromkeys(run.folder for run in read_runs(args.folders) if run.folder)
    for folder in map(Folder, paths):
        try:
            with folder.locked(), Tracker(folder, args.tracker, None) as tracker:
                if not tracker.finish():
                    raise SystemExit(1)
        except FolderInUse:
            say(f"Left {folder.path}, which is still training.")
        else:
            say(f"Sent {folder.path}")


def _executor(args: Namespace) -> dict[str, Any]:
    text = args.executor
    is_name = text is None or text.isidentifier()
    return {"executor": text if is_name else parse_argument("--executor", mapping, text)}
