"""A run that resumes, starts from or imitates another keeps what that one had, or is refused."""

import json
import shutil
import sys
import uuid

import gymnasium
import jax
import pytest

import jppo
from jppo import cli
from tests.agent_toys import Nim
from tests.host_toys import HostWalk, vector
from tests.runs.test_folder import edit
from tests.runs.test_resume import contents
from tests.toys import Dial, Walk, any_gain, log_of, saved_steps, tiny

CONFIG = tiny(hidden_sizes=(4,), num_minibatches=1, num_epochs=1, num_devices=1, total_timesteps=32)
LONGER = CONFIG.replace(total_timesteps=64)
SIZES = "--total-timesteps 64 --num-envs 4 --num-steps 8 --num-minibatches 1 --num-epochs 1"
HEAVY = jppo.Algorithm(curriculum=lambda agent, key, params: params | {"gain": 2.0})


class Pays(Walk):
    def __init__(self, pay):
        self.pay, self.label = pay, uuid.uuid4().hex

    def step(self, key, state, action):
        return state, state, self.pay, True, False, {}


class Counted:
    """A loss that keeps count, in ways that can't be read off its code."""

    def __init__(self, sign):
        self.sign, self.seen = sign, {"calls": 0, "log": []}

    def __call__(self, agent, minibatch, predictions):
        seen = self.seen
        seen["calls"] += 1
        seen["log"] += [uuid.uuid4().hex]
        return self.sign * predictions.log_probs * minibatch.advantages


def run(config, out, **options):
    return jppo.run(config, out=out, progress=False, **options)


def command(words):
    assert cli.main(words.split()) == 0


@pytest.fixture
def refusal(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    monkeypatch.chdir(tmp_path)

    def refusal(words):
        with pytest.raises(SystemExit, match="2"):
            cli.main(words.split())
        return capsys.readouterr().err

    return refusal


@pytest.mark.slow
def test_each_changed_part_is_named_until_it_is_allowed(tmp_path):
    def resume(config=CONFIG, **changes):
        parts = {"env": Pays(100.0), "eval_env": Pays(1.0), "algorithm": algorithm}
        return run(config, tmp_path, resume=True, eval_every=32, **parts | changes)

    algorithm = jppo.Algorithm(policy_loss=Counted(-1))
    resume()
    resume()  # the loss has counted, and the environments have other labels
    before, other = contents(tmp_path), jppo.Algorithm(policy_loss=Counted(1))
    message = (
        r"had another algorithm and env and eval_env: algorithm.policy_loss.sign was -1, and is 1; "
        r"env.+; eval_env was given, and now is not.+--allow-changes algorithm,env,eval_env"
    )
    with pytest.raises(ValueError, match=message):
        resume(LONGER, algorithm=other, env=Pays(5.0), eval_env=None)
    with pytest.raises(ValueError, match=r"had another eval_env:"):
        resume(LONGER, algorithm=other, eval_env=Pays(2.0), allow_changes="algorithm")
    with pytest.raises(ValueError, match="Did you mean 'algorithm'"):
        resume(allow_changes=["algoritm"])
    assert contents(tmp_path) == before

    metrics = resume(LONGER, algorithm=other, allow_changes=["algorithm"]).metrics
    assert metrics["eval_return"].tolist() == [1, 1]
    changes = json.loads((tmp_path / "run.json").read_text())["changes"]
    assert changes == [{"step": 32, "part": "algorithm"}]
    resume(LONGER, algorithm=jppo.Algorithm(policy_loss=Counted(1)))


@pytest.mark.slow
def test_a_run_without_a_checkpoint_or_without_descriptions_takes_any_code(tmp_path):
    def schedule(power):
        return LONGER.replace(schedules={"clip_eps": lambda progress: 1 - progress**power})

    run(schedule(1), tmp_path, env=Walk())
    with pytest.raises(ValueError, match=r"schedules\['clip_eps'\].power was 1, and is 2"):
        run(schedule(2), tmp_path, env=Walk(), resume=True)
    edit(tmp_path / "run.json", lambda x: x.pop("descriptions"))
    run(schedule(2), tmp_path, env=Walk(), resume=True)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "metrics.jsonl").unlink()
    metrics = run(schedule(3), tmp_path, env=Walk(), resume=True).metrics
    assert metrics["clip_eps"][1] == pytest.approx(0.2 * (1 - 0.5**3))


@pytest.mark.slow
def test_python_environments_resume_used_or_new_but_not_registered_otherwise(tmp_path, monkeypatch):
    envs = vector("SameStep")
    for steps, env in ((32, envs), (64, envs), (96, vector("SameStep"))):
        run(CONFIG.replace(total_timesteps=steps), tmp_path / "a", env=env, resume=True)
    assert saved_steps(tmp_path / "a") == [32, 64, 96]

    def register(**kwargs):
        spec = gymnasium.envs.registration.EnvSpec("Mine-v0", HostWalk, kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    config, name = CONFIG.replace(env="gymnasium/Mine-v0"), "gymnasium/Mine-v0"
    register(wild=False, fail_at=1000)
    run(config, tmp_path / "b", eval_env=name, eval_every=32)
    run(config, tmp_path / "b", resume=True)  # the name of eval_env is kept
    register(wild=False, fail_at=2000)
    with pytest.raises(ValueError, match=r"another env and eval_env: .+was 1000, and is 2000"):
        run(config, tmp_path / "b", resume=True)


def test_a_record_can_set_no_other_option_and_name_no_module(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    out, config = tmp_path / "run", CONFIG.replace(env="CartPole-v1")
    run(config, out, eval_every=32)
    name = "gymnasium/stranger:CartPole-v1"
    edit(out / "run.json", lambda x: x["options"].update(eval_env=name, overwrite=True))
    assert int(run(config, out, resume=True).state.learner.steps) == 32
    edit(out / "run.json", lambda x: x.update(eval_env=name))
    with pytest.raises(ValueError, match="never imports code"):
        run(config, out, resume=True)
    assert "stranger" not in sys.modules


@pytest.mark.slow
def test_a_new_run_keeps_the_environment_of_its_source_or_teacher(tmp_path):
    def returns(config, out=None, **options):
        return run(config, out, env=Dial(), **options).metrics["episode_return"][-1]

    short, source = CONFIG.replace(env_kwargs={"max_episode_steps": 2}), tmp_path / "source"
    returns(short, source, env_params={"wind.speed": 10}, algorithm=HEAVY, randomize=any_gain)
    for origin in ({"init_from": source}, {"algorithm": jppo.algorithms.distill(source)}):
        message = r"'max_episode_steps': 2} and its own randomize and its own curriculum"
        with pytest.raises(ValueError, match=message):
            returns(CONFIG, **origin)
        assert returns(short, randomize=False, env_params={"gain": 3}, **origin) == 2 * 13
    free = "env_kwargs,env_params,randomize,curriculum"
    assert returns(CONFIG, init_from=source, allow_changes=free) == 3
    with pytest.raises(ValueError, match="which a sweep takes as env_kwargs"):
        jppo.run_sweep(short, seeds=1, env=Dial(), init_from=source, randomize=False)

    # The same call resumes it, also after the source has moved, but not from other weights.
    options = {"out": tmp_path / "next", "resume": True, "randomize": False}
    assert returns(short, init_from=source, **options) == 2 * 11
    moved = source.rename(tmp_path / "moved")
    assert returns(short.replace(total_timesteps=64), init_from=moved, **options) == 2 * 11
    with pytest.raises(ValueError, match="init_from was"):
        returns(short, init_from=tmp_path / "next", **options)


@pytest.mark.slow
def test_the_command_line_keeps_env_kwargs_and_asks_about_a_curriculum(refusal, tmp_path):
    own = f"--env tests.toys:Dial {SIZES} --hidden-sizes 4"
    kwargs = '--env-kwargs {"max_episode_steps":2,"gain":5}'
    command(f"train {own} {kwargs} --algorithm {__name__}:HEAVY --out a")
    assert "had a curriculum" in refusal(f"distill a {own} --out b")
    assert "its own curriculum" in refusal(f"train {own} --init-from a --out c")
    command(f"distill a {own} --randomize none --out b")
    start = f'train {own} --init-from a --allow-changes curriculum --env-kwargs {{"gain":7}}'
    for _ in range(2):
        command(f"{start} --out c --resume")
    assert [log_of(tmp_path / name)[-1]["episode_return"] for name in "abc"] == [4, 10, 14]


@pytest.mark.slow
def test_a_resumed_distillation_finishes_its_fine_tuning_wherever_it_is(refusal, tmp_path):
    command(f"train CartPole-v1 --preset none {SIZES} --hidden-sizes 4 --out teacher")
    command("distill teacher --finetune-steps 96 --checkpoint-every 32 --out a")
    whole = log_of(tmp_path / "a/finetuned")
    for name, lost in (("cut", "finetuned/checkpoints/96"), ("unbegun", "finetuned")):
        shutil.rmtree(shutil.copytree(tmp_path / "a", tmp_path / name) / lost)
        command(f"distill teacher --out {name} --resume")
        assert log_of(tmp_path / name / "finetuned") == whole
        assert saved_steps(tmp_path / name / "finetuned") == [32, 64, 96]

    assert "Move that" in refusal("distill teacher --out a --resume --total-timesteps 96")
    command("distill teacher --out a --overwrite --seed 1")
    assert "began from another student" in refusal("distill teacher --out a --resume")


@pytest.mark.slow
def test_a_population_is_not_ranked_by_a_log_that_lacks_rows(tmp_path):
    population = jppo.Population(every=64, ranges={"learning_rate": (1e-5, 1)})
    options = {"seeds": 2, "env": Walk(), "out": tmp_path, "resume": True, "progress": False}
    config, log = CONFIG.replace(total_timesteps=96), tmp_path / "metrics.jsonl"
    jppo.run_sweep(config, population=population, callback=lambda x: x["step"] == 64, **options)
    log.write_text(log.read_text().splitlines(True)[1])
    with pytest.raises(ValueError, match="lacks the row of step 32"):
        jppo.run_sweep(config, population=population, **options)
    with pytest.warns(UserWarning, match="will have a gap"):
        result = jppo.run_sweep(config, population=population, allow_changes="log", **options)
    assert jax.device_get(result.state.learner.steps.low).tolist() == [96, 96]


@pytest.mark.slow
def test_an_opponent_is_known_by_its_weights(tmp_path):
    options = {"env": Nim(), "eval_episodes": 2, "resume": True}
    opponent = run(CONFIG, tmp_path / "opponent", **options).policy
    run(CONFIG, tmp_path / "a", eval_opponent=tmp_path / "opponent", **options)
    run(CONFIG, tmp_path / "a", eval_opponent=opponent, **options)
    other = opponent.replace(params=jax.tree.map(lambda x: -x, opponent.params))
    with pytest.raises(ValueError, match="another eval_opponent: eval_opponent was the weights"):
        run(CONFIG, tmp_path / "a", eval_opponent=other, **options)
