"""Installed outside the checkout, with a compiler and without, jppo trains."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("source", "compiler"),
    [
        ("wheel", "c++"),
        ("git", "false"),
        pytest.param("wheel", "absent", marks=pytest.mark.exhaustive),
        pytest.param("git", "c++", marks=pytest.mark.exhaustive),
    ],
)
def test_it_trains_after_an_installation(source, compiler, tmp_path, instruction_sets):
    """`false` stands for a compiler that fails."""
    project, target = tmp_path / "project", tmp_path / "installed"
    shutil.copytree(ROOT / "jppo", project / "jppo", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(ROOT / name, project)
    pip, env = (sys.executable, "-m", "pip"), os.environ | {"CXX": compiler}
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project, env=env)
        (package,) = tmp_path.glob("*.whl")
        assert package.name.endswith("none-any.whl") == (compiler != "c++")
    else:
        git = ("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
            call(*git, *command)
        package = f"git+{project.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", target, package, env=env)
    shutil.rmtree(project)

    # -S leaves out the path to the checkout, which an editable installation adds.
    paths = os.pathsep.join([str(target), *site.getsitepackages()])
    env |= {"PYTHONPATH": paths, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    output = call(sys.executable, "-S", "-m", "jppo", "train", "CartPole-v1", env=env, cwd=tmp_path)
    path = f"C++ kernel ({instruction_sets[0]})" if compiler == "c++" else "kernel was not built"
    assert path in output
    assert float(output.split("last 5%: ")[1].split()[0]) > 100
