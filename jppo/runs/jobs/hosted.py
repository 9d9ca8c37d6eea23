"""The job for host environments: Python gathers the `Rollout`, and the same `learn` takes it."""

import contextlib

import jax
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.checks.hyperparams import check_hyperparams
from jppo.checks.rollouts import check_rollout
from jppo.compile import footprint
from jppo.config.base import unused_error
from jppo.config.config import Config
from jppo.config.hyperparams import Hyperparams
from jppo.envs.parameters import check_env_params
from jppo.extending.algorithm import info_keys, info_needs
from jppo.extending.parts import with_fields_of
from jppo.hosted.base import HostEnvs
from jppo.hosted.make import VECTORIZATION, Recipe, check_count, maker_of, open_envs, reward_terms
from jppo.hosted.replay import Steps
from jppo.hosted.source import HostSource
from jppo.hosted.workers.choosing import Work
from jppo.hosted.workers.placing import Placement
from jppo.math.randomness import check_key, key_of_seed
from jppo.policy.parts import Parts
from jppo.ppo import train as ppo
from jppo.ppo.metrics import join_metrics
from jppo.ppo.state import State
from jppo.ppo.trainer import Trainer
from jppo.runs.jobs.base import Job, Past, Updates
from jppo.runs.options import RunOptions
from jppo.runs.progress import say
from jppo.train.trainers import algorithm_of, make_trainer


class HostJob(Job):
    """A checkpoint can't hold the environments, so a resumed run begins with new episodes.

    Attributes:
        placement: None for a vector env or another ready-made one.
    """

    placement: Placement | None = None

    def __init__(
        self,
        config: Config,
        seed: int,
        parts: Parts,
        env_params: PyTree = None,
        options: RunOptions | None = None,
    ) -> None:
        self._seed, self._is_talking = seed, bool(options and options.progress)
        with contextlib.ExitStack() as stack:
            envs = self._open(stack, config, parts, options or RunOptions())
            check_env_params(envs.spec, env_params)
            trainer = make_trainer(config._with_choices(num_devices=1), parts, env=envs.spec)
            envs.show_as(trainer.model.config)
            self._init, self._update = trainer.jit(_init), trainer.jit(self._learn_from)
            self._arguments = trainer.length, key_of_seed(seed), check_hyperparams(trainer, None)
            like = self._init.jitted.eval_shape(*self._arguments)
            _check_fits(like, trainer.config.num_steps)
            super().__init__(trainer=trainer, config=trainer.config, like=like)
            workers = self.placement.workers if self.placement else None
            self._source = HostSource(trainer, like, envs, workers)
            # A faulty stage raises now, unless it needs the info, whose dtypes only a step shows.
            if trainer.stages.in_full and not info_needs(trainer.algorithm):
                self._update.jitted.eval_shape(trainer.length, like, self._source.example())
            if self.placement and self.placement.is_starting:
                self._begin_compiling()
                self._init.compile(*self._arguments)
                self._source.compile()
            self._source.use(self.placement.settle() if self.placement else envs)
            self._stack = stack.pop_all()

    def start(self, *weights: PyTree) -> State:
        self._begin_compiling()
        return self._reset(self._init(*self._arguments, *weights), 0)

    def advance(self, state: State, count: int, past: Past, one_by_one: bool) -> Updates:
        placement = self.placement
        if placement and one_by_one and placement.has_lost_touch():
            state = self._moved_here(placement, state, past.updates)
        taken = self._source.take_steps(state)
        if placement and placement.has_split_data():  # so that rollout is not the task's
            taken = self._source.take_steps(self._moved_here(placement, state, past.updates))
        state, found = self._update(self.trainer.length, *taken)
        self._source.look_ahead(state)
        metrics = {name: np.asarray(x)[None] for name, x in found.items()}
        restarts: PyTree = np.array([self._source.restarts], np.int32)
        # An episode that a restart has cut is no fault of the policy, and so lowers no score.
        metrics["dropped_episodes"] = metrics["dropped_episodes"] - restarts
        yield state, join_metrics(metrics, {"env_restarts": restarts})  # type: ignore[arg-type,misc]

    def adopt(self, exported: State, updates: int) -> State:
        self._begin_compiling()
        return self._reset(jax.device_put(exported), updates)

    def close(self) -> None:
        self._stack.close()

    def _reset(self, state: State, updates: int) -> State:
        # Envs take consecutive seeds, so runs with consecutive seeds must start far apart.
        seed = int(np.random.SeedSequence([self._seed, updates]).generate_state(1)[0] >> 2)
        return self._source.init(state, seed)

    def _learn_from(self, trainer: Trainer, state: State, steps: Steps) -> tuple[State, PyTree]:
        state, rollout = self._source.as_rollout(trainer, state, steps)
        return trainer.source.learn(trainer, state, check_rollout(trainer, rollout, 1, False))

    def _moved_here(self, placement: Placement, state: State, updates: int) -> State:
        if self._is_talking:
            say(f"The environments go on in this process, since {placement.reason}.")
        self._source.use(placement.move_here())
        return self._reset(state, updates)

    def _begin_compiling(self) -> None:
        """The update takes longest, so it goes on beside the other programs and the first steps."""
        if not info_needs(self.trainer.algorithm):
            self._update.begin_compiling(self.trainer.length, self.like, self._source.example())

    def _open(
        self, stack: contextlib.ExitStack, config: Config, parts: Parts, options: RunOptions
    ) -> HostEnvs:
        """The environments, or others like them while workers start."""
        algorithm = algorithm_of(config, parts.algorithm)
        config, count = with_fields_of(algorithm, config), config.num_envs
        if (config.num_devices or 1) > 1 or jax.process_count() > 1:
            raise InputError(
                "An environment that Python steps trains on one device of one machine. Leave "
                "num_devices out."
            )
        check_count(count)
        named, read_masks = (
            (config.env, config.env_kwargs, parts.env),
            config.read_masks is not False,
        )
        keys, workers = (
            info_keys(config, algorithm, terms := reward_terms(*named)),
            options.env_workers,
        )
        if make := maker_of(*named):
            if workers is None and VECTORIZATION in config.env_kwargs:
                workers = count if config.env_kwargs[VECTORIZATION] == "async" else 0
            name = config.env if parts.env is None else None
            in_step = algorithm.act or config.opponent_pool or parts.fixed
            work = Work(config.actual_timesteps, count, 1 if in_step else config.num_steps)
            recipe = Recipe(name, make, keys, read_masks, self._seed, config.max_items)
            self.placement = Placement(recipe, work, workers, options.env_timeout)
            envs = stack.enter_context(contextlib.closing(self.placement)).like
        else:
            refuse_workers(options)
            envs = open_envs(*named, count, keys, read_masks=read_masks, max_items=config.max_items)
            stack.callback(envs.close)
            if envs.num_envs != count:
                raise InputError(
                    f"env holds {envs.num_envs} environment(s), but num_envs={count}. Set "
                    f"num_envs={envs.num_envs}, or pass a function that makes one environment."
                )
        envs.spec = envs.spec.replace(reward_terms=terms)
        return envs


def refuse_workers(options: RunOptions) -> None:
    for name in ("env_workers", "env_timeout"):
        if getattr(options, name):
            need = (
                "a Gymnasium or PettingZoo environment that is given as a name, class or function"
            )
            raise unused_error(name, need)


def _init(trainer: Trainer, key: jax.Array, hyperparams: Hyperparams, *weights: PyTree) -> State:
    return ppo.init(trainer, check_key(key), hyperparams, None, *weights)


def _check_fits(like: State, num_steps: int) -> None:
    """Python holds the steps, and the rollout that is made of them."""
    obs, held = (footprint.total_bytes(jax.tree.leaves(x)) for x in (like.collector.obs, like))
    rollout, advice = num_steps * obs, "Lower num_envs or num_steps."
    footprint.check_fits(rollout + held, 1, advice, in_main_memory=2 * rollout)
