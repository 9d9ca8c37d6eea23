"""What makes a part another one, and what does not."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys

import equinox as eqx
import gymnasium
import jax
import numpy as np
import optax
import pytest

import jppo
from jppo.config.plain import from_json, to_json
from jppo.runs.descriptions import Watch, difference
from tests.host_toys import vector

SOURCE = '''
import argparse, dataclasses, functools, os, pathlib, time, typing
import flax.linen as nn
import gymnasium, jax, jax.numpy as jnp, numpy as np, optax
import jppo

ARGS = argparse.Namespace(size=3, resume=False)
SETTINGS = {"width": 8, "total_timesteps": 100}
HERE, STARTED, TOKEN = pathlib.Path(__file__).parent, time.time(), "hunter2"
NAME = f"run-{int(time.time())}"
TABLE = np.linspace(0, 1, 1000)
KINDS, LOG, CALLS = {"wall", "lava", "goal"}, [], 0

@jax.jit
def bonus(x, weight=0.5):
    return weight * x

def loss(agent, batch, now):
    """The loss."""
    global CALLS
    CALLS += 1
    LOG.append(CALLS)
    return -now.log_probs * bonus(batch.advantages) if agent and batch or now else TABLE

class Net(nn.Module):
    settings: dict
    activation: typing.Callable = nn.relu

    @nn.compact
    def __call__(self, x):
        return self.activation(nn.Dense(self.settings["width"])(x))

@dataclasses.dataclass
class Rules:
    pay: float = 1.0

@dataclasses.dataclass
class Options:
    noise: float = 0.01
    run_name: str = "first"

    @property
    def doubled(self):
        return 2 * self.noise

class Base(gymnasium.Env):
    def reward(self):
        return 7

class Maze(Base):
    slip = 0.1

    def __init__(self, args, rules):
        self.size, self.rules, self.where = args.size, rules, (HERE, STARTED, NAME, TOKEN)

    def step(self, action):
        return [x for x in KINDS if x in {"wall", "lava"}], f"{self.reward():>{self.size}}"

    def render(self):
        return "#"

CONFIG = jppo.Config(total_timesteps=10**6)

class Hands:
    def __init__(self, settings):
        self.settings = settings

    def __call__(self, *args):
        return self.settings["read"] * other(self) * CONFIG.batch_size

def other(hands):
    return hands.settings["by_others"]

class Script:
    def __init__(self):
        self.scale, self.steps = 2, 100

    def randomize(self, key, params, progress):
        return self.scaled(params)

    def scaled(self, x):
        return self.scale * x

PARTS = {
    "algorithm": jppo.combine(jppo.algorithms.rnd(steps=4), jppo.Algorithm(policy_loss=loss)),
    "network": Net(SETTINGS),
    "env": lambda: Maze(ARGS, Rules()),
    "optimizer": functools.partial(optax.adam, b1=0.9),
    "encoder": functools.partial(lambda options, x: options.doubled * x, Options()),
    "extra_loss": Hands({"read": 1, "by_others": 5}),
    "randomize": Script().randomize,
    "schedules": {"gamma": lambda x: 1 - x, "clip_eps": lambda x: x / 2},
}
'''
HARMLESS = [
    ('"""The loss."""', '"""Another\n    docstring."""\n\n    # and a comment'),
    ("agent and batch or now else", "(agent\n and\n batch\n or\n now) else"),
    ("def bonus(x, weight=0.5):", "def bonus(\n    x: jax.Array,\n    weight: float = 0.5,\n):"),
    ("total_timesteps=10**6", "total_timesteps=10**7"),
    ('"first"', '"second"'),
    ("resume=False", "resume=True"),
    ('"total_timesteps": 100', '"total_timesteps": 200'),
    ("self.steps = 2, 100", "self.steps = 2, 200"),
    ('"goal"}, [], 0', '"goal"}, [1, 2], 2'),
    ('return "#"', 'return "*"'),
    ("int(time.time())", "int(time.time()) - 1"),
    ("np.linspace(0, 1, 1000)", "np.linspace(0, 1, 1000) * (1 + 1e-7)"),
]
CHANGES = [
    ("-now.log_probs", "now.log_probs", "algorithm", "the code of"),
    ("weight * x", "weight + x", "algorithm", "bonus differs"),
    ("weight=0.5", "weight=0.25", "algorithm", "bonus(weight) was 0.5, and is 0.25"),
    ("steps=4", "steps=1", "algorithm", "steps was 4, and is 1"),
    ("np.linspace(0, 1, 1000)", "np.linspace(0, 1, 1000)[::-1]", "algorithm", "TABLE differs"),
    ("= nn.relu", "= nn.tanh", "network", "activation was relu, and is tanh"),
    ('"width": 8', '"width": 9', "network", "settings.width was 8, and is 9"),
    ("self.activation(nn", "-self.activation(nn", "network", "__call__ differs"),
    ("size=3", "size=4", "env", "ARGS.size was 3, and is 4"),
    ("slip = 0.1", "slip = 0.2", "env", "Maze.slip was 0.1, and is 0.2"),
    ("return 7", "return 8", "env", "Maze.reward differs"),
    ("pay: float = 1.0", "pay: float = 2.0", "env", "Rules.pay was 1, and is 2"),
    ('"goal"}', '"exit"}', "env", "KINDS"),
    ("b1=0.9", "b1=0.8", "optimizer", "(b1) was 0.9, and is 0.8"),
    ("optax.adam,", "optax.adamw,", "optimizer", "was adam, and is adamw"),
    ("= 2, 100", "= 3, 100", "randomize", "scale was 2, and is 3"),
    ('"by_others": 5', '"by_others": 6', "extra_loss", "was 5, and is 6"),
    ("= 0.01", "= 0.02", "encoder", "noise was 0.01, and is 0.02"),
    ("x / 2", "x / 3", "schedules", "['clip_eps'] differs"),
]
_FOLDERS = itertools.count()


def described(parts):
    return from_json(to_json(Watch(parts).descriptions({}, {}, {})))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each time in another folder, and under another name."""

    def load(source):
        path = tmp_path / str(number := next(_FOLDERS)) / f"mine{number}.py"
        path.parent.mkdir()
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def differences(before, now):
    return {name: text for name in before if (text := difference(before[name], now[name]))}


def of_another_python(descriptions):
    """Its instructions are others, and its libraries have other names and further values."""
    return {
        name: x
        | {
            "libraries": x["libraries"] | {"python": "3.99", "jppo": "newer"},
            "code": {path: ["other", code[1]] for path, code in x["code"].items()},
            "names": dict.fromkeys(x["names"], "renamed"),
            "values": x["values"] | {".new_field": "None"},
        }
        for name, x in descriptions.items()
    }


@pytest.mark.parametrize(("old", "new"), HARMLESS)
def test_a_harmless_edit_in_a_moved_file_is_no_difference(load, old, new):
    assert old in SOURCE
    before, now = (described(load(x).PARTS) for x in (SOURCE, SOURCE.replace(old, new)))
    assert differences(before, now) == differences(before, of_another_python(now)) == {}
    assert "hunter2" not in json.dumps(before)


@pytest.mark.parametrize(("old", "new", "part", "words"), CHANGES)
def test_a_change_is_found_in_its_part_alone(load, old, new, part, words):
    before, now = (described(load(x).PARTS) for x in (SOURCE, SOURCE.replace(old, new)))
    for found in (differences(before, now), differences(before, of_another_python(now))):
        assert list(found) == [part]
        assert words in found[part]


def test_the_code_that_runs_counts_and_not_a_file_that_was_edited_since(load):
    edited = SOURCE.replace("-now.log_probs", "now.log_probs")
    with open((stale := load(SOURCE)).__file__, "w") as file:
        file.write(edited)
    assert differences(described(stale.PARTS), described(load(SOURCE).PARTS)) == {}
    assert list(differences(described(stale.PARTS), described(load(edited).PARTS))) == ["algorithm"]


def test_code_without_a_file_is_compared_too():
    one, same, other = (
        described({"randomize": eval(text, {"__name__": "notebook"})})
        for text in ("lambda x: x + 1", "lambda x: (x+1)", "lambda x: x - 1")
    )
    assert (differences(one, same), list(differences(one, other))) == ({}, ["randomize"])


def test_the_arguments_inside_a_librarys_objects_count_but_not_first_weights():
    def mlp(seed, activation):
        return eqx.nn.MLP(2, 2, 3, 1, activation, key=jax.random.key(seed))

    def chain(*more):
        return optax.chain(*more, optax.scale_by_adam())

    def limited(steps):
        return gymnasium.make("CartPole-v1", max_episode_steps=steps)

    for name, one, same, other in [
        ("network", mlp(0, jax.nn.relu), mlp(1, jax.nn.relu), mlp(0, jax.nn.elu)),
        ("optimizer", chain(optax.clip(1)), chain(optax.clip(1)), chain(optax.clip(2))),
        ("optimizer", chain(), chain(), chain(optax.zero_nans())),
        ("env", limited(9), limited(9), limited(10)),
        ("env", vector("SameStep", 9), vector("SameStep", 9), vector("SameStep", 9, fail_at=3)),
    ]:
        one, same, other = (described({name: x}) for x in (one, same, other))
        assert (differences(one, same), list(differences(one, other))) == ({}, [name])


def test_no_object_keeps_a_run_from_starting():
    class Odd:
        __slots__ = ("loop", "unset")

        def __getattr__(self, name):
            raise RuntimeError(name)

    chain = []
    for _ in range(5000):
        chain = [chain]
    odd = Odd()
    odd.loop = odd
    part = {"odd": odd, "deep": chain, "file": sys.stdout, "objects": np.array([{}, None]), 1: 2}
    assert described({"env": part})["env"]["values"]["[1]"] == "2"


@pytest.mark.slow
def test_another_process_with_another_hash_seed_describes_alike(load):
    module = load(SOURCE)
    program = (
        f"import json, {module.__name__} as mine; from jppo.runs.descriptions import Watch; "
        "print(json.dumps(Watch(mine.PARTS).descriptions({}, {}, {})))"
    )
    path = os.pathsep.join([os.path.dirname(module.__file__), os.path.dirname(jppo.__path__[0])])
    environment = os.environ | {"PYTHONHASHSEED": "17", "PYTHONPATH": path}
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))
    ours = described(module.PARTS)
    assert [x["libraries"] for x in theirs.values()] == [x["libraries"] for x in ours.values()]
    assert differences(theirs, ours) == {}
