"""Each command's operands, summary and options. Nothing here may import JAX."""

import argparse
import pkgutil
from pathlib import Path

from jppo.base.names import SUITES_RANDOMIZER, TRACKERS
from jppo.cli.options import Group, Option, count, of_fields, path, repeated, switch, text
from jppo.config.fields import FIELDS
from jppo.config.limits import MOST_RUNS
from jppo.config.offline import OFFLINE_FIELDS

Options = list[Option | Group]
# Each shipped network is the built-in one, under these fields of the config.
NETWORKS = {
    **{name: {"encoder": name} for name in ("mlp", "cnn")},
    **{name: {"memory": name} for name in ("stack", "gru", "lstm", "mingru", "transformer")},
}
# Each shipped variant is a file of its name. Importing their package would import JAX.
_VARIANTS = pkgutil.iter_modules([str(Path(__file__).parents[1] / "algorithms")])
ALGORITHMS = sorted({"ppo", *(module.name for module in _VARIANTS)} - {"distill"})
ENDINGS = {"stablehlo": ".stablehlo", "onnx": ".onnx", "c": ".c", "numpy": ".py", "torch": ".pt2"}
_OPPONENT = (
    "A run, one of its checkpoints/STEP, or a function as module:name. Default: random play."
)

# The help of a command that has fields of a config begins with these.
COMMON = (
    *("--out", "--resume", "--seed", "--seeds", "--vary", "--trials", "--seconds", "--config"),
    *("--eval-every", "--algorithm", "--network", "--total-timesteps", "--env-kwargs"),
    *("--num-envs", "--learning-rate", "--gamma"),
)

# fmt: off
_RANDOMIZE = text("--randomize MODULE:NAME",
    "Draw the environment's parameters for each episode, by this function. Without a name, by the "
    "Playground task's own.", nargs="?", const=SUITES_RANDOMIZER)
_ENV_PARAMS = text("--env-params MAPPING",
    """Parameters of the environment that differ, such as '{"gravity": 5}'.""")
_ENV_KWARGS = text("--env-kwargs MAPPING", "Arguments of the environment that --env names.")
_WORKERS = [
    count("--env-workers N",
        "The processes that step a Python environment, where 0 is this one. Default: jppo chooses.",
        least=0),
    text("--env-timeout SECONDS",
        "Restart a worker whose step takes longer. Default: 2 minutes, or more for slow steps."),
]
_VIDEOS = count("--video-every STEPS", "Film one episode this often. Default: never.")
_EXECUTOR = text("--executor NAME",
    """Where jobs run: local, here, slurm or ray, or with options as '{"slurm": {"mem_gb": 8}}'.""")
_RUN = count("--run I", "In a sweep, which of its runs.", least=0)
_SEED = count("--seed N", "Default: 0.", least=0, default=0)
_CHECKPOINT = text("--checkpoint WHICH", "last (the default), best, or a step.", default="last")

_OF_ANY_RUN: Options = [
    path("--config FILE", "Fields in TOML, YAML or JSON. Options override it."),
    count("--seed N", "The (first) seed. Default: 0.", least=0, most=2**32 - 1),
    path("--out DIR", "The folder for the log and the checkpoints."),
    switch("--resume", "Continue the run in --out, or start it."),
    text("--allow-changes PARTS",
        "Those, such as env,algorithm, that are meant to differ from the run that this one "
        "resumes, starts from or imitates."),
    switch("--overwrite", "Replace the run in --out."),
    count("--checkpoint-every STEPS", "Default: one each minute, and one at the end."),
    count("--keep-checkpoints N", "How many to keep, besides the best. Default: 3."),
    count("--eval-every STEPS", "Evaluate the policy this often. Default: never."),
    switch("--eval-greedy",
        "Take the likeliest actions, or sample. Default: sample if that is clearly better.",
        action=argparse.BooleanOptionalAction),
    count("--eval-episodes N", "For each evaluation. Default: 32."),
    switch("--tensorboard", "Also log for TensorBoard.", default=None),
    text("--tracker NAME", "Also send the config, the log and the videos to wandb or mlflow."),
    text("--network NAME", f"One of {', '.join(NETWORKS)}, or module:name for your own."),
]
_IN_AN_ENV: Options = [
    *_OF_ANY_RUN,
    text("--env ENV", "ENV, as an option.", default=argparse.SUPPRESS),
    _RANDOMIZE,
    switch("--eval-randomize", "Evaluate under --randomize, and not with the nominal parameters.",
        default=None),
    path("--eval-opponent DIR", f"For a game of turns, which is always evaluated. {_OPPONENT}"),
    repeated("--fixed NAME=WHO",
        "A side or an agent that does not learn, and the run or module:name that plays for it."),
    text("--eval-metric NAME",
        "What chooses the best checkpoint. In a game eval_return (the default) or eval_score, "
        "which is the win rate less the loss rate. Among rivals, a side's return."),
    of_fields(FIELDS, "env", "algorithm"),
]


def _of_training(default_preset: str) -> Options:
    return [
        text("name ENV", f"{FIELDS['env'].metadata['help']} Or module:name, for your own.",
            nargs="?"),
        *_IN_AN_ENV,
        text("--algorithm NAME",
            f"{FIELDS['algorithm'].metadata['help']} Here, list any of {', '.join(ALGORITHMS)}, "
            "or module:name for your own, with commas. Default: ppo."),
        repeated("--hyperparam NAME=VALUE", "A value for one of the algorithm's hyperparameters."),
        path("--init-from DIR", "Start from this run's network and weights."),
        text("--entry NAME", "With --from-sb3, which. Default: that of ENV."),
        Group(None, [
            path("--from-brax FILE",
                "Convert the arguments of Brax's PPO. Without a file, Playground's for ENV.",
                nargs="?", const=True),
            path("--from-sb3 FILE",
                "Convert an entry of Stable-Baselines3's zoo, such as one of its ppo.yml."),
            text("--preset NAME",
                f"Tuned values for the fields, or none. Default: {default_preset}."),
        ]),
    ]


_NODES = Group("several nodes", [
    switch("--distributed", "Find the other nodes from Slurm or a TPU pod."),
    text("--coordinator HOST:PORT", "Without a cluster: an address of the first node."),
    count("--num-hosts N", "Without a cluster: how many nodes there are."),
    count("--host-index I", "Without a cluster: which this is, from 0.", least=0),
])
_OWN_CODE: Options = [
    text("--network MODULE:NAME", "The run's own network, if it had one."),
    text("--algorithm MODULE:NAME",
        "The run's own algorithm, if that brought a part of the network."),
]
_OF_A_POLICY: Options = [
    _CHECKPOINT,
    _RUN,
    text("--policy NAME", "If each side has a policy of its own, only this one."),
    *_OWN_CODE,
]
_EPISODES = count("--episodes N", "Default: 100.", default=100)
_OF_PLAYING: Options = [
    path("folder DIR", "A run's folder, or a function as module:name."),
    *_OF_A_POLICY,
    _SEED,
    text("--env ENV", "A name, or module:name. Default: the one that it was trained on."),
    _ENV_KWARGS,
    count("--max-steps N", "Cut each episode off here."),
]

COMMANDS: dict[str, tuple[str, str, Options]] = {
    "train": ("ENV", "train an agent, and show its return as it learns", [
        *_of_training("that of ENV, if it has one and no --config is given"),
        _NODES,
        _ENV_PARAMS,
        *_WORKERS,
        _VIDEOS,
    ]),
    "sweep": ("ENV", "train many seeds and settings, and rank them", [
        count("--seeds N", "For each setting. Default: 8.", most=MOST_RUNS),
        repeated("--vary NAME=VALUES",
            "A hyperparameter or env.PARAMETER, and its values: 0.9,0.99, or with --samples also "
            "LOW:HIGH or LOW:HIGH:log."),
        count("--samples N", "Draw N random settings in place of a grid.", most=MOST_RUNS),
        count("--runs-per-batch N", "Default: as many as fit in memory."),
        Group("population-based training", [
            repeated("--population-range NAME=LOW:HIGH",
                "Let the worst runs copy the best, and change this hyperparameter within this "
                "range."),
            count("--population-every STEPS",
                "The steps of a generation. Default: a twentieth of the run."),
            text("--population-metric NAME", "What ranks the runs. Default: the return."),
        ]),
        *_of_training("none"),
        _NODES,
    ]),
    "experiment": ("FILE", "train the methods, environments and seeds of a file", [
        path("file FILE", "In TOML, YAML or JSON. Options override it."),
        switch("--dry-run", "Only check the settings, and show the plan."),
        path("--out DIR", "The experiment's folder. Default: runs/NAME, after the file."),
        count("--seeds N", "For each setting.", most=MOST_RUNS),
        _EXECUTOR,
        repeated("--import MODULE", "Import this, and let the file name its code.", dest="imports"),
        text("--tracker NAME", "Also send the runs to wandb or mlflow."),
        text("--allow-changes PARTS", "Keep the runs, although these, such as env, have changed."),
        switch("--overwrite", "Train every setting anew."),
    ]),
    "compare": ("DIR [DIR ...]", "compare methods across environments, as tables and a figure", [
        path("folders DIR", "Runs, sweeps or experiments, or folders of them.", nargs="+"),
        text("--by COLUMNS",
            "What names a method, such as algorithm,gamma. Default: all that differs."),
        text("--baseline METHOD", "What the probability of improvement is over."),
        text("--baselines MAPPING",
            """Further methods by their returns, as '{"rule": {"CartPole-v1": 312}}'."""),
        text("--metric NAME", "Default: the return."),
        text("--normalize MAPPING",
            """Each environment's 0 and 1, as '{"CartPole-v1": [22, 500]}'."""),
        text("--x {step,seconds}", "The axis of the curves. Default: step.",
            choices=("step", "seconds"), default="step"),
        path("--out DIR", "Where the files comparison.* go. Default: the first DIR."),
    ]),
    "tune": ("ENV", "search for the best config, and write it to a file", [
        count("--trials N", "How many to try.", most=MOST_RUNS),
        text("--seconds S", "How long to take."),
        repeated("--vary NAME=VALUES",
            "A field or hyperparameter, and its values: 2,4,8, LOW:HIGH or LOW:HIGH:log. Default: "
            "those that matter for this task."),
        count("--seeds N", "The new seeds that confirm each leader. Default: 4.", default=4),
        text("--metric NAME", "What to make as high as possible. Default: the return."),
        _EXECUTOR,
        *_of_training("none"),
        _ENV_PARAMS,
        *_WORKERS,
    ]),
    "distill": ("TEACHER", "train a student to act like the policy of a run", [
        path("teacher TEACHER", "A run's folder, whose config is the base. Or module:name."),
        _CHECKPOINT,
        _RUN,
        count("--finetune-steps STEPS",
            "Then go on with PPO for this long, in the folder finetuned within --out."),
        *_IN_AN_ENV,
        _ENV_PARAMS,
        *_WORKERS,
        _VIDEOS,
    ]),
    "offline": ("DATA", "learn from logged data", [
        text("data DATA", "An .npz or HDF5 file, or a Minari dataset. Several are joined.",
            nargs="+"),
        *_OF_ANY_RUN,
        _VIDEOS,
        of_fields(OFFLINE_FIELDS),
    ]),
    "eval": ("DIR", "score a run's policy over whole episodes", [
        *_OF_PLAYING,
        _EPISODES,
        Group(None, [
            switch("--sample", "Sample. Default: only if that is clearly better."),
            switch("--greedy", "Take the likeliest action, and never sample."),
        ]),
        switch("--json", "Print only JSON."),
        path("--video FILE", "Also film one episode, as .mp4 or .gif."),
        path("--opponent DIR", f"For the other seats or agents. {_OPPONENT}"),
        _ENV_PARAMS,
        _RANDOMIZE,
    ]),
    "play": ("DIR", "play a board game against a policy, or watch an episode", [
        *_OF_PLAYING,
        count("--seat N", "Yours in a game. Default: 0, which moves first.", least=0, default=0),
        switch("--watch", "Watch a game of the policy against itself."),
        switch("--sample", "The policy samples. Default: it takes the likeliest action."),
        text("--pause SECONDS", "Between the steps that you watch. Default: 0.", default=0),
    ]),
    "record": ("DIR --out FILE", "log episodes of a run's policy as a dataset", [
        *_OF_PLAYING,
        _EPISODES,
        switch("--greedy", "Take the likeliest action, and don't sample."),
        path("--out FILE", "A new .npz file.", required=True),
    ]),
    "export": ("DIR", "write a run's policy as StableHLO, ONNX, C, NumPy or torch", [
        path("folder DIR", "A run's folder."),
        *_OF_A_POLICY,
        text(f"--format {{{','.join(ENDINGS)}}}", "Default: by the ending of --out, or stablehlo.",
            choices=tuple(ENDINGS)),
        path("--out FILE", "Default: DIR/policy, with the format's ending."),
    ]),
    "import": ("FILE --env ENV --out DIR", "make a run of a model of Stable-Baselines3's PPO", [
        path("file FILE", "The .zip that model.save wrote."),
        text("--env ENV", "A name, or module:name. It needs the wrappers of the training.",
            required=True),
        _ENV_KWARGS,
        path("--normalization FILE", "VecNormalize's mean and var, in an .npz file."),
        text("--activation NAME", "That of the MLP, if the file does not say."),
        path("--out DIR", "A new folder.", required=True),
    ]),
    "rate": (
        "DIR [DIR ...]",
        "play the checkpoints of a game's runs against each other, for Elo ratings", [
        path("folders DIR", "A run's folder.", nargs="+"),
        count("--games N", "For each pair. Default: 200.", default=200),
        _SEED,
        _RUN,
        text("--env ENV", "A name, or module:name. Default: that of the runs."),
        *_OWN_CODE,
        path("--out FILE", "Default: ratings.png in the first DIR."),
    ]),
    "plot": ("DIR [DIR ...]", "draw learning curves", [
        path("folders DIR", "Those that differ only in seed make one curve.", nargs="+"),
        text("--metric NAME",
            "A name, or a pattern like 'episode_sum/*'. Repeat it for more. Default: the return.",
            action="append"),
        switch("--diagnostics", "Draw every metric."),
        text("--baselines MAPPING", """Returns to draw as lines, such as '{"rule": 312}'."""),
        text("--title TEXT"),
        path("--out FILE", "Default: plot.png or diagnostics.png in the first DIR."),
    ]),
    "diagnose": ("DIR", "say what has kept a run from learning", [
        path("folder DIR", "That of a run or of a sweep."),
    ]),
    "track": ("TRACKER DIR [DIR ...]", "send runs, or what is left of them, to a tracker", [
        text("tracker TRACKER", "wandb or mlflow.", choices=tuple(TRACKERS)),
        path("folders DIR", "Runs, sweeps or experiments, or folders of them.", nargs="+"),
    ]),
    "envs": ("[SUITE]", "list the suites, or the environments of one", [
        text("suite SUITE", nargs="?"),
    ]),
}
# fmt: on
