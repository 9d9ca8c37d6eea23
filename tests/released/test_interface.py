"""Every call and every flag that a release offered is still accepted, with the same defaults."""

import json
from pathlib import Path

import pytest

from tests.released.cases import interface

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/ea2e56c/interface.json").read_text())
NOW = interface()


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_only_gains_optional_parameters(name):
    before, now = RELEASED["signatures"][name], NOW["signatures"][name]
    assert [parameter for parameter in before if parameter not in now] == []
    positional = [parameter for parameter in before if "POSITIONAL" in parameter[1]]
    assert now[: len(positional)] == positional
    added = [parameter for parameter in now if parameter not in before]
    assert [name for name, kind, default in added if default is None and "VAR" not in kind] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags_and_their_defaults(command):
    assert RELEASED["flags"][command].items() <= NOW["flags"][command].items()
