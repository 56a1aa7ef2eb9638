"""Check a `megatron` command with ms-swift's trainer. The CPU stack has to be installed."""

import tempfile
from pathlib import Path

from ..compare.rows import Row
from ..harness.layout import Layout
from . import bridge_check
from .causes import naming_the_cause
from .experiment import Experiment, Progress
from .ms_swift.command_line import Command
from .ms_swift.plan import Plan, plan
from .ms_swift.training import SwiftJob
from .options import CommandOptions, Options
from .report import Report
from .unjudged import has_a_fault_in_loading


def check(command: Command, options: CommandOptions, progress: Progress) -> Report:
    with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
        progress("shrinking the job")
        job = plan(command, options, Path(folder))
        with naming_the_cause(job.model.config, job.layout, job.flags):
            return Experiment(SwiftJob(job), job.layout, options, progress).report(
                job.model.name,
                model_type=job.model.config["model_type"],
                settings={**_settings(job), "patches": options.patches},
                real_layout=job.real_layout,
                shrunk=job.shrunk,
                changed=job.changed,
                left_out=job.left_out,
                unjudged=job.unjudged,
                against_transformers=_loading(job, options, progress),
            )


def _loading(job: Plan, options: CommandOptions, progress: Progress) -> tuple[Row, ...]:
    """The trainer's run loads no weights."""
    if not has_a_fault_in_loading(job.model.config):
        return ()
    one_rank = Options(**vars(options), against="transformers", backend="mcore-bridge")
    report = bridge_check.check(job.model.name, job.model.config, Layout(), one_rank, progress)
    return report.against_transformers


def _settings(job: Plan) -> dict[str, object]:
    flags = job.flags
    has_lora = flags["tuner_type"] != "full"
    task = flags["rlhf_type"] or flags["task_type"] or "causal_lm"
    return {
        "trainer": f"megatron {job.pipeline}, {task}",
        "lora": has_lora and (flags["target_regex"] or flags["target_modules"]),
        "modules_to_save": flags["modules_to_save"],
        "packed": (flags["padding_free"] or flags["packing"])
        and flags["attention_backend"] != "unfused",
        "bf16": False,
        "distributed_optimizer": flags["use_distributed_optimizer"],
        "overlap_grad_reduce": flags["overlap_grad_reduce"],
        "config": {},
    }
