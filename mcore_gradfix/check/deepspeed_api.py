"""The way into a check of a DeepSpeed config. Input is refused before anything slow is imported."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ..patching.introspection import installed_version
from . import host
from .api import _validate_options
from .deepspeed.options import DeepSpeedOptions
from .deepspeed.plan import plan
from .deepspeed.sources import from_file, from_swift
from .errors import CheckError
from .ms_swift.command_line import Command
from .report import Report


def check_deepspeed(
    config: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Compare the steps that the installed DeepSpeed applies under `config` with plain torch's.

    Args:
        config: The path of a DeepSpeed config, or of accelerate's.
        model: A Hugging Face Hub id, a folder or a `config.json`, to train a shrunk copy of.
        overrides: Values by dotted name, as `--set` gives them.
        options: The other fields of `DeepSpeedOptions`.

    Raises:
        CheckError: The config could not be judged.
    """
    name = None if model is None else os.fspath(model)
    parsed = DeepSpeedOptions(config=overrides or {}, **options)
    return run_deepspeed_check(os.fspath(config), name, parsed)


def run_deepspeed_check(
    given: str | Command,
    model: str | None,
    options: DeepSpeedOptions,
    progress: Callable[[str], None] | None = None,
) -> Report:
    _validate_options(options)
    if installed_version("deepspeed") is None:
        raise CheckError("this check runs the installed DeepSpeed, and there is none")
    source = from_file(given) if isinstance(given, str) else from_swift(given)
    job = plan(source, model, options)
    return host.call("deepspeed_check", job.stack, (job, options), options, progress)
