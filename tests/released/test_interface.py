"""Every call and every flag that a release offered is still accepted, with the same defaults.

A default may change, and a name may go, only with an entry in the changelog.
"""

import json
from pathlib import Path

import pytest

from tests.released.cases import interface

RELEASED = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parents[1].glob("fixtures/*/interface.json"))
}
NOW = interface()
# The defaults that have changed, by function and parameter, as they are now.
CHANGED = {
    ("Config", "init_std"): "None",
    ("Config", "normalize_obs"): "None",
    ("Config", "learning_rate"): "0.003",
    ("Config", "gamma"): "0.995",
    ("Config", "gae_lambda"): "0.9",
    ("Config", "entropy_coef"): "0.01",
    ("Config", "max_grad_norm"): "5.0",
    ("evaluate", "greedy"): "None",
    ("save_video", "greedy"): "None",
    ("summarize", "metric"): "None",
}
# The functions, parameters and flags that are gone.
REMOVED = ("save_gif", "--gif", "env_conventions", "--env-conventions")
# The docs never showed this method, nor these constructors, which jppo alone calls.
UNDOCUMENTED = ("State.continues_in", "Agent", "Minibatch")
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text().splitlines()


def is_removed(name):
    """A field is also an attribute of its config, and a flag in both spellings."""
    return name.rpartition(".")[2].replace("_", "-") in [x.replace("_", "-") for x in REMOVED]


def each(kind):
    pairs = [(release, name) for release, offered in RELEASED.items() for name in offered[kind]]
    return [x for x in pairs if not (is_removed(x[1]) or x[1] in UNDOCUMENTED or "._" in x[1])]


@pytest.mark.parametrize(("release", "name"), each("signatures"))
def test_a_signature_only_gains_optional_parameters(release, name):
    before, now = RELEASED[release]["signatures"][name], NOW["signatures"][name]
    before = [[x, kind, CHANGED.get((name, x), old)] for x, kind, old in before if x[0] != "_"]
    before = [parameter for parameter in before if not is_removed(parameter[0])]
    # The options of a run are written out, as tests/runs/test_keywords.py checks.
    before = [parameter for parameter in before if parameter[:2] != ["options", "VAR_KEYWORD"]]
    now = [parameter for parameter in now if parameter[0][0] != "_"]
    assert [parameter for parameter in before if parameter not in now] == []
    positional = [parameter for parameter in before if "POSITIONAL" in parameter[1]]
    assert now[: len(positional)] == positional
    added = [parameter for parameter in now if parameter not in before]
    assert [name for name, kind, default in added if default is None and "VAR" not in kind] == []


@pytest.mark.parametrize(("name", "parameter"), CHANGED)
def test_the_changelog_names_each_changed_default(name, parameter):
    assert any(f"`{name}" in entry and f"`{parameter}" in entry for entry in CHANGELOG)


@pytest.mark.parametrize("name", REMOVED)
def test_what_was_removed_is_gone_and_in_the_changelog(name):
    assert f'"{name}"' not in json.dumps(NOW)
    assert any(f"`{name}`" in entry and "removed" in entry for entry in CHANGELOG)


@pytest.mark.parametrize(("release", "command"), each("flags"))
def test_a_command_keeps_its_flags_and_their_defaults(release, command):
    before = {
        flag: x for flag, x in RELEASED[release]["flags"][command].items() if not is_removed(flag)
    }
    assert before.items() <= NOW["flags"][command].items()
