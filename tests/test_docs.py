"""The manual and the benchmark scripts keep up with the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jppo
from jppo.ppo.hyperparams import HYPERPARAMS
from jppo.ppo.options import FIELDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def python(*arguments, cache):
    env = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)


def test_the_reference_has_every_public_name_and_field():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [name for name in jppo.__all__ if not re.search(f"`{name}[`(]", reference)] == []
    for name, field in FIELDS.items():
        mark = " †" if name in HYPERPARAMS else ""
        assert f"| `{name}`{mark} | `{field.default!r}` | {field.metadata['help']} |" in reference


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path):
    done = python("-c", EXAMPLES[page], cache=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("throughput small --no-peers --scale 0.01 --repeats 1", r"small .* [\d,]+ steps/s"),
        ("scaling seeds --scale 0.01 --repeats 1", r"'seeds': 40.* peak +[\d.]+ MB"),
        ("breakdown small --repeats 1", r"small .*bare gradients +[\d.]+ ms"),
        ("learning chain-none", r"chain-none .*< 0.9: met"),
    ],
)
def test_the_benchmarks_run(arguments, expected, tmp_path):
    done = python("-m", *f"benchmarks.{arguments}".split(), cache=tmp_path)
    assert re.search(expected, done.stdout), done.stderr
