"""Plan the check of a `megatron` command."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ....harness.layout import Layout
from ...experiment import Progress
from ...inputs.swift_command import SwiftCommand
from ...options import CommandOptions
from ...results import UnjudgedSetting
from ..megatron.causes import naming_the_cause
from ..megatron.unjudged import has_a_fault_in_loading
from ..own_step.options import ModelOptions
from ..own_step.plan import plan as under_our_step
from .job import shrink_job
from .training import SwiftTraining


@contextlib.contextmanager
def plan(
    command: SwiftCommand, options: CommandOptions, folder: Path, progress: Progress
) -> Iterator[SwiftTraining]:
    progress("shrinking the job")
    job = shrink_job(command, options, folder)
    name, config, about = job.model.name, job.model.config, job.about
    if has_a_fault_in_loading(config) and (options.bf16 or options.device != "cpu"):
        unrun = UnjudgedSetting("loading a checkpoint", "check it without --device and --bf16")
        about = dataclasses.replace(about, unjudged=(*about.unjudged, unrun))
    elif has_a_fault_in_loading(config):  # the trainer's run loads no weights
        loading = ModelOptions(**vars(options), against="transformers", backend="mcore-bridge")
        (scratch := folder / "loading").mkdir()
        with under_our_step(name, config, Layout(), loading, scratch, progress) as loaded:
            about = dataclasses.replace(
                about, against_transformers=loaded.about.against_transformers
            )
    with naming_the_cause(config, about.layout, job.flags):
        yield SwiftTraining(dataclasses.replace(job, about=about))
