"""Config files, and the command run in this process."""

import json

import pytest

from mcore_gradfix import cli
from mcore_gradfix.check.inputs.command_line import words_of
from mcore_gradfix.check.inputs.swift_command import read_swift_command
from mcore_gradfix.rigs.architectures import full_size_config


def config_file(folder, model_type="qwen3", **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(full_size_config(model_type) | changes, indent=2))
    return path


def run_check(capfd, *arguments):
    """The exit code, standard output and standard error."""
    try:
        code = cli.main(["check", *map(str, arguments)])
    except SystemExit as stop:
        code = stop.code
    return code, *capfd.readouterr()


def read_command(command):
    return read_swift_command(words_of(command))


def row(report, ending):
    (found,) = (row for row in report.gradients if row.name.endswith(ending))
    return found


def fixes(row):
    return {fix.patch: fix.diagnosis for fix in row.fixes}


def parametrize(names, **cases):
    return pytest.mark.parametrize(names, cases.values(), ids=list(cases))
