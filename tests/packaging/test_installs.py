"""Each way of installing gives the patches as `mcore_gradfix.patches`, and nothing top-level."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import mcore_gradfix
from stacks import python_of
from tests.patches.runs import full
from tests.support import run

from .environment import BORROWED, new_environment

LIST_PATCHES = "import mcore_gradfix as g; print(g.__file__, *g.apply(strict=True))"
STATE = "import mcore_gradfix as g; print(g.status()['ple_tp_average'].state)"
COPIES = ["wheel", *map(full, ("sdist", "git URL", "folder"))]


@pytest.fixture(scope="module")
def sources(checkout):
    """`build` makes the wheel from the sdist."""
    dist = checkout.with_name("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, checkout)
    return {
        "wheel": [next(dist.glob("*.whl"))],
        "sdist": [next(dist.glob("*.tar.gz"))],
        "git URL": [f"git+{checkout.as_uri()}"],
        "folder": [checkout],
        "editable": ["--editable", checkout],
    }


@pytest.fixture(scope="module")
def install(sources, tmp_path_factory):
    @functools.cache
    def install(kind, interpreter=sys.executable):
        folder = tmp_path_factory.mktemp("env")
        python, packages = new_environment(folder, interpreter)
        options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
        run(python, "-m", "pip", "install", *options, *sources[kind], cwd=folder)
        return python, packages

    return install


def files_in(folder, pattern="**/*"):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.glob(pattern)
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.parametrize("kind", [*COPIES, "editable"])
def test_every_patch_is_found_outside_and_inside_the_checkout(kind, install, checkout, tmp_path):
    python, packages = install(kind)
    for cwd in (tmp_path, checkout):
        file, *names = run(python, "-c", LIST_PATCHES, cwd=cwd).stdout.split()
        assert names == list(mcore_gradfix.status())
        in_checkout = kind == "editable" or cwd == checkout
        assert Path(file).is_relative_to(checkout if in_checkout else packages)

    is_missing = "import importlib.util as u; assert not any(map(u.find_spec, ['patches']))"
    run(python, "-c", is_missing, cwd=tmp_path)
    assert (packages / "mcore_gradfix.pth").exists() == (kind != "editable")
    ours = {BORROWED, "__pycache__"}
    assert all("mcore_gradfix" in name for name in set(os.listdir(packages)) - ours)
    assert "ple_tp_average" in run(python.with_name("mcore-gradfix"), "status", cwd=tmp_path).stdout


@pytest.mark.parametrize("kind", COPIES)
def test_every_source_file_is_installed(kind, install, checkout):
    """So what the wheel is shown to do, each of these does."""
    _, packages = install(kind)
    source = files_in(checkout / "mcore_gradfix") | files_in(checkout, "patches/*/**/*")
    installed = files_in(packages / "mcore_gradfix")
    assert installed.keys() == source.keys()
    assert [path for path in source if installed[path] != source[path]] == []


def test_the_wheel_installs_on_python_3_12(install, tmp_path):
    python, packages = install("wheel", python_of("mcore-0.21.0"))
    assert packages.parent.name == "python3.12"
    printed = run(python.with_name("mcore-gradfix"), "status", "--json", cwd=tmp_path).stdout
    assert json.loads(printed).keys() == mcore_gradfix.status().keys()


def test_the_variable_works_though_our_dependencies_come_later_on_the_path(install, tmp_path):
    python, _ = install("wheel")
    done = run(python, "-c", STATE, cwd=tmp_path, env={**os.environ, "MCORE_GRADFIX": "1"})
    assert (done.stdout, done.stderr) == ("waiting\n", "")


def test_without_the_pth_file_run_works_and_status_says_that_the_variable_does_not(
    install, tmp_path
):
    python, _ = install("editable")
    command, is_on = python.with_name("mcore-gradfix"), {**os.environ, "MCORE_GRADFIX": "1"}
    assert run(command, "run", "--", python, "-c", STATE, cwd=tmp_path).stdout == "waiting\n"
    assert "MCORE_GRADFIX" in run(command, "status", cwd=tmp_path, env=is_on).stderr


def test_run_refuses_a_python_that_lacks_the_package(install, tmp_path):
    command = install("wheel")[0].with_name("mcore-gradfix"), "run", "--"
    other, _ = new_environment(tmp_path / "other")
    for start in ([other, "-c", "0"], ["sh", "-c", f"{other} -c 'import torch'"]):
        assert "would run unpatched" in run(*command, *start, cwd=tmp_path, exit_code=2).stderr


@pytest.mark.parametrize("kind", ["wheel", full("git URL")])
def test_selftest_needs_no_checkout(kind, install, tmp_path):
    python, _ = install(kind)
    done = run(python.with_name("mcore-gradfix"), "selftest", "strided_reduce", cwd=tmp_path)
    assert "Of 1: 1 fixed.\n" in done.stdout


@pytest.mark.full  # the README's test runs a check from an install too
def test_the_wheel_patches_a_real_two_rank_run(install, tmp_path):
    python, packages = install("wheel")
    script = shutil.copy(Path(__file__).with_name("two_ranks.py"), tmp_path)
    done = run(python, script, cwd=tmp_path)
    assert json.loads(done.stdout) == {
        "file": str(packages / "mcore_gradfix" / "__init__.py"),
        "patched": 0,
        "reverted": 6,
    }
    assert done.stderr.count("ple_tp_average: 6 parameters") == 1
