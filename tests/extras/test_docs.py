"""The manual's pages and the benchmark scripts that need the extras."""

import os
import re
import subprocess
import sys

import pytest

from tests.manual import NEED_EXTRAS, ROOT, code_of


def python(*arguments, cache, cwd=ROOT):
    env = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)


@pytest.mark.parametrize(("page", "files"), NEED_EXTRAS.items())
def test_the_page_goes_the_whole_way(page, files, tmp_path):
    done = python("-c", code_of(page), cache=tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all((tmp_path / file).stat().st_size > 1000 for file in files)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("best_scores gymnasium/Hopper-v5 --seeds 0 --scale 0.005", r"To pass: 2,609 .+missed"),
        ("agents kuhn_poker --seeds 0 --scale 0.001", r"(?s)seed: 0\.[2-5].+MISSED"),
    ],
)
def test_the_benchmarks_run(arguments, expected, tmp_path):
    done = python("-m", *f"benchmarks.{arguments}".split(), cache=tmp_path)
    assert re.search(expected, done.stdout), done.stderr
    assert done.returncode == 1, done.stderr  # toy sizes miss the goals
