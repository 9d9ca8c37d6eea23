"""The entry points of real runs: `run`, `run_sweep` and `run_offline`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from jppo.base.signatures import checks_keywords, refuses
from jppo.base.types import PyTree
from jppo.config.config import Config
from jppo.config.offline import OfflineConfig
from jppo.config.plain import PathLike
from jppo.runs.launch import RunResult
from jppo.runs.starting import start_offline, start_run, start_sweep
from jppo.runs.storage.log import Row
from jppo.sweeps.plans import Setting
from jppo.sweeps.population import Population


@checks_keywords
def run(
    config: Config | Mapping[str, Any],
    seed: int | None = None,
    out: PathLike | None = None,
    *,
    env_params: PyTree = None,
    env: Any = None,
    randomize: Any = None,
    algorithm: Any = None,
    network: Any = None,
    encoder: Any = None,
    memory_cell: Any = None,
    policy_head: Any = None,
    value_head: Any = None,
    optimizer: Any = None,
    extra_loss: Any = None,
    fixed: Mapping[str, Any] | None = None,
    resume: bool = False,
    allow_changes: str | Collection[str] | None = None,
    overwrite: bool = False,
    init_from: PathLike | None = None,
    callback: Callable[[Row], object] | None = None,
    progress: bool = True,
    tensorboard: bool | None = None,
    tracker: str | None = None,
    video_every: int | None = None,
    env_workers: int | None = None,
    env_timeout: float | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_env: Any = None,
    eval_greedy: bool | None = None,
    eval_randomize: bool | None = None,
    eval_opponent: Any = None,
    eval_metric: str | None = None,
) -> RunResult:
    """Train as `make_train` does with `jax.random.key(seed)`, but watched, logged and saved.

    Intervals are counted in environment steps, and are rounded up to whole updates. A resume keeps
    the options from `tensorboard` on, unless it is given others.

    Args:
        config: A `Config`, or a mapping of its fields.
        seed: By default 0, or that of the run that is resumed.
        out: The run's folder. Without one, nothing is written. It must be a local path, so mount a
            bucket rather than give its URL.
        env_params: The environment's parameters, or a dict of those that differ from its defaults.
        env: An environment in place of `config.env`: a JAX one, a Gymnasium vector environment, or
            a function that makes one Gymnasium or PettingZoo environment.
        randomize: Samples the environment's parameters for each episode, as in `make_ppo`.
        algorithm: An `Algorithm`, whose stages replace PPO's own.
        network: A whole network of your own, as in `make_ppo`.
        encoder: A module that maps observations to features, as in `make_ppo`.
        memory_cell: The recurrent cell of `memory="custom"`, as in `make_ppo`.
        policy_head: A module that maps the actor's features to a distribution, as in `make_ppo`.
        value_head: A module that maps the critic's features to a value, as in `make_ppo`.
        optimizer: A function from a learning rate to an optax transformation, as in `make_ppo`.
        extra_loss: A loss that is added to PPO's own, as in `make_ppo`.
        fixed: What plays for the agents that don't learn, as in `make_ppo`.
        resume: Go on from the last checkpoint in `out`, or start if it has none.
        allow_changes: The parts, such as "env,algorithm", that are meant to differ from those of
            the run that this one resumes, starts from or imitates.
        overwrite: Replace the run in `out`. Other files in that folder stay.
        init_from: The folder of a run, offline or not, whose weights this one starts from.
        callback: Gets each update's row, a dict of `step`, `seconds` and the metrics. If it returns
            True, the run stops at that update. After a crash, a resume gives it the rows since the
            last checkpoint again. It never changes what is learned, but can slow a very small run.
        progress: Whether to print the sizes and show the progress. The return that is shown is the
            mean of the episodes within the last 5% of the run.
        tensorboard: Also log for TensorBoard. It needs the extra `tensorboard`.
        tracker: "wandb" or "mlflow" also sends the config, the log and the videos there, from a
            process of its own. It needs the extra of that name. On a resume, "none" turns it off.
        video_every: Steps between videos of one episode, in the folder's `videos`. There is also
            one at the start and at the end. It needs the extra `render`.
        env_workers: How many processes step a Python environment, where 0 is this one. By default
            jppo chooses, by the cores and by a few timed steps. It changes nothing that is learned.
        env_timeout: The seconds after which a step counts as hung, and its worker is restarted. A
            worker gets that long for each of its environments. By default it is 2 minutes in all,
            or 50 times the slowest step or reset so far if that is more, and doubles at each hang.
        checkpoint_every: Steps between checkpoints. By default there is one each minute, and in a
            game of turns 20 in all. There is also one at the end, and at each best evaluation.
        keep_checkpoints: How many of the latest to keep, besides the best. By default 3, and in a
            game of turns 20.
        eval_every: Steps between evaluations. There is also one after the last update. By default
            there are none, and in a game of turns 20 in all.
        eval_episodes: The episodes of one evaluation. By default 32, and in a game of turns 256.
        eval_env: An environment or its name to evaluate in. By default, the run's own. A resume
            keeps a name, and needs an object again.
        eval_greedy: True evaluates the likeliest actions, and False samples. By default the better
            of the two counts, as in `evaluate`.
        eval_randomize: Evaluate under `randomize` at a progress of 1, and not with the nominal
            parameters.
        eval_opponent: In a game of turns, who takes the other seats: a policy, a function, a run's
            folder or one checkpoint's. By default their moves are uniformly random.
        eval_metric: What chooses the best checkpoint. In a game of turns "eval_return" (the
            default) or "eval_score". Among rivals that act at once a side's return, such as
            "eval_return/SIDE".

    Returns:
        The final `state` and `policy`, the resolved `config`, and the `metrics` of the whole run,
        also of the updates before a resume.
    """
    return start_run(**locals())


@refuses(
    eval_env="Each run of a sweep is evaluated in its own environment.",
    video_every="A sweep films nothing, but jppo.save_video takes each run's policy.",
)
def run_sweep(
    config: Config | Mapping[str, Any],
    settings: Sequence[Setting] = ({},),
    *,
    seeds: int | Iterable[int],
    runs_per_batch: int | None = None,
    population: Population | None = None,
    out: PathLike | None = None,
    env: Any = None,
    randomize: Any = None,
    algorithm: Any = None,
    network: Any = None,
    encoder: Any = None,
    memory_cell: Any = None,
    policy_head: Any = None,
    value_head: Any = None,
    optimizer: Any = None,
    extra_loss: Any = None,
    fixed: Mapping[str, Any] | None = None,
    resume: bool = False,
    allow_changes: str | Collection[str] | None = None,
    overwrite: bool = False,
    init_from: PathLike | None = None,
    callback: Callable[[Row], object] | None = None,
    progress: bool = True,
    tensorboard: bool | None = None,
    tracker: str | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_greedy: bool | None = None,
    eval_randomize: bool | None = None,
    eval_opponent: Any = None,
    eval_metric: str | None = None,
) -> RunResult:
    """`run` for every setting and seed at once, in a JAX environment.

    The arguments from `out` on are those of `run`. A row's metrics are lists, with a value for each
    run, and the folder also gets the table of `summarize`, as `summary.csv`.

    Args:
        config: A `Config`, or a mapping of its fields. It has the values that no setting names.
        settings: A list of dicts with the same names, such as `grid` and `random_search` give. A
            name is a hyperparameter, or `env.NAME` for a scalar parameter of the environment.
        seeds: Those that every setting gets: a list, or a number of them from 0.
        runs_per_batch: How many runs each device does at once, as in `make_sweep`.
        population: Turns the sweep into population-based training.

    Returns:
        What `run` does, with a leading axis of runs, and with each run's setting and seed as
        `labels`.
    """
    return start_sweep(**locals())


@refuses(init_from="An offline run can't start from the weights of another run.")
def run_offline(
    config: OfflineConfig | Mapping[str, Any],
    data: Any,
    seed: int | None = None,
    out: PathLike | None = None,
    *,
    env: Any = None,
    algorithm: Any = None,
    network: Any = None,
    encoder: Any = None,
    memory_cell: Any = None,
    policy_head: Any = None,
    value_head: Any = None,
    optimizer: Any = None,
    resume: bool = False,
    allow_changes: str | Collection[str] | None = None,
    overwrite: bool = False,
    callback: Callable[[Row], object] | None = None,
    progress: bool = True,
    tensorboard: bool | None = None,
    tracker: str | None = None,
    video_every: int | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_env: Any = None,
    eval_greedy: bool | None = None,
) -> RunResult:
    """`run` for learning from a dataset.

    The arguments that are not listed here are those of `run`. Their steps are gradient steps.

    Args:
        config: An `OfflineConfig`, or a mapping of its fields.
        data: A `Dataset`, or anything that `load_dataset` takes.
        env: An environment in place of `config.env`. Neither is needed: it gives the spaces, and
            evaluations are made in it.
        algorithm: An `OfflineAlgorithm` of your own, in place of `config.algorithm`.

    Returns:
        What `run` does.
    """
    return start_offline(**locals())
