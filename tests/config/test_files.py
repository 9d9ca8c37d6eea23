import jax
import pytest
from omegaconf import OmegaConf

import jppo

EXPECTED = jppo.Config(
    env="CartPole-v1",
    total_timesteps=1_000_000,
    learning_rate=3e-4,
    hidden_sizes=(32, 16),
    max_grad_norm=None,
    anneal_lr=False,
    env_kwargs={"tau": 0.01},
)
TEXTS = {
    "a.toml": """env = "CartPole-v1"
total_timesteps = 1e6
learning-rate = 3e-4
hidden_sizes = [32, 16]
max_grad_norm = "none"
anneal_lr = false
[env_kwargs]
tau = 1e-2
""",
    "a.YAML": """ENV_NAME: CartPole-v1
TOTAL_TIMESTEPS: 1_000_000
LR:\N{NO-BREAK SPACE}3e-4
Hidden_Sizes: [32, 16]
MAX_GRAD_NORM: ~
ANNEAL_LR: no  # constant
env_kwargs:
  tau: 1e-2
""",
    "a.json": """{"env": "CartPole-v1", "total_timesteps": "1_000_000", "learning_rate": 3e-4,
"hidden_sizes": [32, 16], "max_grad_norm": null, "anneal_lr": false, "env_kwargs": {"tau": 0.01}}
""",
    "pasted.json": """{'env': 'CartPole-v1', 'total_timesteps': 1_000_000, 'lr': 3e-4,
\t'hidden_sizes': [32, 16], 'max_grad_norm': None, 'anneal_lr': False, 'env_kwargs': {'tau': 1e-2},}
""",
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_what_people_type(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    assert jppo.load_config(tmp_path / name) == EXPECTED
    assert jppo.load_config(tmp_path / name, lr=1).learning_rate == 1


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("a.yaml", "032", 32),
        ("a.yaml", "010", 10),
        ("a.yaml", "1:30", "1:30"),
        ("a.yaml", "off", False),
        ("a.yaml", "'off'", "off"),
        ("a.yaml", "!!str 5", "5"),
        ("a.yaml", "[&t true, *t, 64,128]", (True, True, 64, 128)),
        ("a.yaml", "{<<: {a: 1, b: 2}, b: 3}", {"a": 1, "b": 3}),
        ("a.json", "-Infinity", -float("inf")),
        ("a.json", '"NaN \\ud83d\\ude00 \\/"', "NaN \N{GRINNING FACE} /"),
        ("a.json", '\t{"a":\t1E3,"b":null}', {"a": 1000, "b": None}),
    ],
)
def test_a_value_is_read_as_it_was_meant(tmp_path, name, text, value):
    (tmp_path / name).write_text(f'{{\n\t"env_kwargs": {{"x": {text}}}\n}}\n')
    found = jppo.load_config(tmp_path / name).env_kwargs["x"]
    assert found == value
    assert type(found) is type(value) or isinstance(value, dict)


def test_an_omegaconf_mapping():
    text = TEXTS["a.YAML"].replace("tau: 1e-2", "tau: ${LR}\n  limits: [1, 2]")
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    config = jppo.Config.of(OmegaConf.create(text))
    assert config == EXPECTED.replace(env_kwargs={"tau": 3e-4, "limits": (1, 2)})
    assert type(config.env_kwargs["limits"]) is tuple


def test_a_purejaxrl_dict_goes_straight_in_and_is_not_changed():
    theirs = {
        **{
            "LR": 2.5e-4,
            "NUM_ENVS": 4,
            "NUM_STEPS": 128,
            "TOTAL_TIMESTEPS": 5e5,
            "UPDATE_EPOCHS": 3,
        },
        **{
            "NUM_MINIBATCHES": 4,
            "GAMMA": 0.9,
            "GAE_LAMBDA": 0.8,
            "CLIP_EPS": 0.1,
            "ENT_COEF": 0.01,
        },
        **{"VF_COEF": 0.4, "MAX_GRAD_NORM": 0.6, "ACTIVATION": "relu", "ENV_NAME": "CartPole-v1"},
        **{"ANNEAL_LR": True, "DEBUG": True, "NORMALIZE_ENV": False, "NUM_UPDATES": 976.0},
    }
    before, config = dict(theirs), jppo.Config.of(theirs)
    assert (config.learning_rate, config.num_epochs, config.entropy_coef) == (2.5e-4, 3, 0.01)
    assert (config.value_coef, config.normalize_reward, config.clip_eps) == (0.4, False, 0.1)
    assert jax.eval_shape(jppo.make_train(theirs), jax.random.key(0)).metrics["entropy"].shape == (
        976,
    )
    assert theirs == before


ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(12)
)
OMAPS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} !!omap [{','.join(f'k{j}: *a{i}' for j in range(9))}]\n" for i in range(9)
)
MISTAKES = {
    "large.toml": ("#" * 1_000_001, "has 1,000,001 bytes, but a config may have 1,000,000"),
    "deep.json": ("[" * 100_000, "nested more than 20 levels"),
    "deep.toml": ("a = " + "[" * 5_000, "nested more than 20 levels"),
    "deep.yaml": ("a: " + "[" * 30 + "]" * 30, "nested more than 20 levels"),
    "deeper.yaml": ("a: " + "[" * 500_000, "nested more than 20 levels"),
    "loop.yaml": ("a: &a [*a]", "nested more than 20 levels"),
    "aliases.yaml": (ALIASES, "expand to more than 500,000 values"),
    "merges.yaml": (MERGES, "expand to more than 500,000 values"),
    "omap.yaml": (OMAPS, "expand to more than 500,000 values"),
    "thousands.yaml": ("hidden_sizes: [1,024]", "commas between thousands"),
    "thousands.json": ('{"hidden_sizes": [2,048, 1,000]}', "commas between thousands"),
    "thousands.toml": ('hidden_sizes = "1,024"', "commas between thousands"),
    "broken.json": ('{"gamma": 0.9', "line 1"),
    "twice.yaml": ("gamma: 0.9\ngamma: 0.8", "sets 'gamma' twice"),
    "twice.json": ('{"LR": 1, "learning_rate": 2}', "sets learning_rate twice"),
    "code.yaml": ("env: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    "broken.toml": ("gamma = \n", "line 1"),
    "empty.yaml": ("# nothing", "sets nothing"),
    "list.json": ("[1]", "must map fields to values"),
    "typo.yaml": ("gama: 1", "Did you mean 'gamma'"),
    "wish.yaml": ("minibatch_size: 64", "Did you mean 'num_minibatches'"),
    "a.ini": ("", "must end in .toml"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(tmp_path, name):
    text, message = MISTAKES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        jppo.load_config(tmp_path / name)


def test_a_file_cannot_make_gymnasium_import_a_module(tmp_path):
    name = "gymnasium/not_imported:Task-v0"
    (path := tmp_path / "theirs.toml").write_text(f"ENV_NAME = '{name}'")
    with pytest.raises(ValueError, match="never imports code"):
        jppo.load_config(path)
    assert jppo.load_config(path, env=name).env == name
