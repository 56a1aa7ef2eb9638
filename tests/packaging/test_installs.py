"""Each way of installing gives the patches as `mcore_gradfix.patches`, and nothing top-level."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import mcore_gradfix
from tests.support import ROOT, run

from .environment import new_environment

LIST_PATCHES = "import mcore_gradfix as g; print(g.__file__, *g.apply(strict=True))"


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


def install(source, folder):
    python, packages = new_environment(folder)
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, *source, cwd=folder)
    return python, packages


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git URL", "folder", "editable"])
def test_every_patch_is_found_outside_and_inside_the_checkout(kind, sources, checkout, tmp_path):
    python, packages = install(sources[kind], tmp_path / "env")
    for cwd in (tmp_path, checkout):
        file, *names = run(python, "-c", LIST_PATCHES, cwd=cwd).stdout.split()
        assert names == list(mcore_gradfix.status())
        in_checkout = kind == "editable" or cwd == checkout
        assert Path(file).is_relative_to(checkout if in_checkout else packages)

    is_missing = "import importlib.util as u; assert not any(map(u.find_spec, ['patches']))"
    run(python, "-c", is_missing, cwd=tmp_path)
    assert (packages / "mcore_gradfix.pth").exists() == (kind != "editable")
    ours = {"borrowed.pth", "__pycache__"}
    assert all("mcore_gradfix" in name for name in set(os.listdir(packages)) - ours)
    assert "ple_tp_average" in run(python.with_name("mcore-gradfix"), "status", cwd=tmp_path).stdout


def test_the_variable_works_though_our_dependencies_come_later_on_the_path(sources, tmp_path):
    python, packages = install(sources["wheel"], tmp_path / "env")
    (packages / "borrowed.pth").rename(packages / "zz_borrowed.pth")
    code = "import mcore_gradfix as g; print(g.status()['ple_tp_average'].state)"
    done = run(python, "-c", code, cwd=tmp_path, env={**os.environ, "MCORE_GRADFIX": "1"})
    assert (done.stdout, done.stderr) == ("waiting\n", "")


def test_run_refuses_an_install_that_cannot_reach_the_command(sources, tmp_path):
    python, _ = install(sources["editable"], tmp_path / "env")
    done = run(python.with_name("mcore-gradfix"), "run", "--", "true", cwd=tmp_path, exit_code=2)
    assert "would run unpatched" in done.stderr


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git URL"])
def test_an_install_patches_a_real_two_rank_run(kind, sources, tmp_path):
    python, packages = install(sources[kind], tmp_path / "env")
    shutil.copytree(ROOT / "rigs", tmp_path / "rigs")
    script = shutil.copy(Path(__file__).with_name("two_ranks.py"), tmp_path)
    done = run(python, script, cwd=tmp_path)
    assert json.loads(done.stdout) == {
        "file": str(packages / "mcore_gradfix" / "__init__.py"),
        "patched": 0,
        "reverted": 6,
    }
    assert done.stderr.count("ple_tp_average: 6 parameters") == 1
