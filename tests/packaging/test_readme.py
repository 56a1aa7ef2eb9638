"""A new user types the README's commands, in order, in a new environment."""

import os
import shlex

import pytest

from tests.docs.blocks import code_blocks, shows
from tests.support import ROOT, run

from .environment import new_environment


def make_targets(script):
    commands = (shlex.split(line, comments=True) for line in script.splitlines())
    return {word for words in commands if words[:1] == ["make"] for word in words[1:]}


@pytest.mark.full
def test_the_commands_work_as_they_stand(checkout, tmp_path):
    python, packages = new_environment(tmp_path / "env")
    pip = python.with_name("pip")
    pip.write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} -m pip "$@"\n')
    pip.chmod(0o755)
    # pip reads this variable the wrong way round: 0 turns isolation, and so downloads, off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    environment = {**os.environ, **offline, "PATH": f"{python.parent}:{os.defpath}"}
    in_ci = make_targets((ROOT / ".ci" / "run").read_text())

    printed, kinds = "", set()
    for kind, code in code_blocks(ROOT / "README.md"):
        kinds.add(kind)
        if kind == "text":
            assert shows(printed, code), printed
        elif kind == "python" and "mcore_gradfix" not in code:
            (checkout / "norms.py").write_text(code)
        elif kind == "python":
            run(python, "-c", code, cwd=tmp_path, env=environment)
        elif code.startswith("make "):
            assert set() < make_targets(code) <= in_ci
        else:
            printed = run("sh", "-ec", code, cwd=checkout, env=environment).stdout
    assert kinds == {"sh", "python", "text"}
    assert (packages / "mcore_gradfix.pth").exists()

    run(pip, "install", "--dry-run", ".[cpu]", cwd=checkout, env=environment)
