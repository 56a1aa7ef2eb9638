"""Data for a script, and `check` on a command."""

import json
from pathlib import Path

import pytest

from benchmarks.examples.models import ANSWERS
from tests.forked import mcore_gradfix_command

SCRIPT = Path(__file__).with_name("user_script.py")


def rows_in(path, make):
    path.parent.mkdir(exist_ok=True)
    rows = (make(f"Question {n}?", answer) for n, answer in enumerate(ANSWERS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(question, answer):
    turns = ("user", question), ("assistant", answer)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def checked(*command, exit_code=0, flags=(), updates=False):
    flags = (*flags, *["--gradients-only"] * (not updates))
    printed = mcore_gradfix_command("check", "--json", *flags, "--", *command, exit_code=exit_code)
    return json.loads(printed)


def fixes_in(report):
    return {fix["patch"] for row in report["gradients"] for fix in row["fixes"]}


def is_right(report, run):
    return all(row[run]["diagnosis"] is None for row in (*report["gradients"], report["grad_norm"]))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)
