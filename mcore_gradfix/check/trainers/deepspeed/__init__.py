"""Does DeepSpeed apply the step that plain torch would, with this config?"""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ....cpu.deepspeed import hide_what_needs_a_gpu, preload_deepspeed
from ....harness.deepspeed.job import TINY_QWEN3, EngineJob
from ....harness.layout import Layout
from ....patching.introspection import installed_version
from ...errors import CheckError
from ...inputs.deepspeed_config import Source, from_file, from_swift
from ...inputs.model import base_model_of, read_config
from ...inputs.swift_command import swift_command_in
from ...options import SET, BaseOptions, Option, declared
from ...trainer_spec import Order, TrainerSpec, refuse_others
from .config import TinyConfig
from .options import DRIVERS, DeepSpeedOptions

_FILE = Option(name="deepspeed", help="Its config, or accelerate's", flag={"metavar": "FILE"})


def _read(words: Sequence[str] | None, given: Mapping[str, Any]) -> Order | None:
    if "deepspeed" in given and words is not None:
        raise CheckError("--deepspeed cannot go with a command: put it among the command's flags")
    command, flags = (None, {**given}) if "deepspeed" in given else swift_command_in(words, given)
    is_swifts = (
        command and command.program == "swift" and any(command.values_of("deepspeed").values())
    )
    if "deepspeed" not in flags and not is_swifts:
        ours = {each.name for each in declared(DeepSpeedOptions)}
        refuse_others(ours & flags.keys(), declared(BaseOptions), "needs --deepspeed")
        return None
    why = "is for Megatron. --set changes the DeepSpeed config, as in --set bf16.enabled=false"
    refuse_others(flags, SPEC.flags, why, "model", "ep")
    if installed_version("deepspeed") is None:
        raise CheckError("this check runs the installed DeepSpeed, and there is none")
    source = from_swift(command) if command else from_file(flags.pop("deepspeed"))
    model, overrides = flags.pop("model", None), flags.pop("set", None) or {}
    options = DeepSpeedOptions(**flags)
    config, job = tiny_job(source, overrides, bool(model), options)
    file = read_config(base_model_of(model)) if model else None
    drivers = {"trainer": ["transformers.trainer"], "accelerate": ["accelerate"]}
    models = ["transformers.modeling_utils"] * bool(model or job.architecture)
    stack = ("deepspeed", *drivers.get(job.driver, []), *models)
    arguments = (f"{model} with {source.name}" if model else source.name, config, job, file)
    variables = command.variables if command else {}
    return Order(f"{__name__}.plan", arguments, options, stack, _preload, variables)


def tiny_job(
    source: Source, overrides: Mapping[str, Any], has_model: bool, options: DeepSpeedOptions
) -> tuple[TinyConfig, EngineJob]:
    config = TinyConfig(source, overrides)
    driver = options.driver or source.driver or _likely_driver(config)
    if driver not in DRIVERS:
        raise CheckError(f"the driver must be one of {', '.join(DRIVERS)}, not {driver!r:.60}")
    if type(options.ep) is not int or options.ep < 1:
        raise CheckError(f"EP must be a whole number above 0, not {options.ep!r}")
    tp = int(config.get("tensor_parallel.autotp_size") or 1)
    dp = 4 if config.sharded_in_groups else 2
    layout = Layout(tp, dp=dp, ep=min(options.ep, 2), pp=2 if driver == "pipeline" else 1)
    given = {
        "MODEL or AutoTP": has_model or tp > 1,
        "the pipeline engine": layout.pp > 1,
        "--ep or --unused-parameters": layout.ep > 1 or options.unused_parameters,
    }
    if len(clash := [name for name, is_given in given.items() if is_given]) > 1:
        raise CheckError(f"{' and '.join(clash)} each need a model of their own: check them apart")
    return config, EngineJob(
        config=config.passed_on,
        driver=driver,
        micro_batches=config.micro_batches,
        layout=layout,
        traits=frozenset({"logits", *["unused"] * options.unused_parameters}),
        architecture=TINY_QWEN3 if tp > 1 else None,
        fused=config.is_fused,
    )


def _likely_driver(config: TinyConfig) -> str:
    """DeepSpeed itself cannot read `"auto"`."""
    has_trainer = all(map(installed_version, ("transformers", "accelerate")))
    return "loop" if not config.has_autos else "trainer" if has_trainer else "prescaled"


def _preload(*modules: str) -> None:
    """DeepSpeed has an accelerator of its own, and does without the CPU stack."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.dont_write_bytecode = True  # a training image is left as it was found
    hide_what_needs_a_gpu()
    preload_deepspeed()
    for module in modules:
        importlib.import_module(module)


SPEC: TrainerSpec = TrainerSpec(
    title="a DeepSpeed config, with which MODEL is optional, and --set and --ep apply too",
    usage=[
        "-- swift {sft,pt,rlhf} --deepspeed ...",
        "[MODEL] --deepspeed FILE [--driver NAME] [--set FIELD=VALUE] ...",
    ],
    flags=[_FILE, *declared(DeepSpeedOptions), SET],
    read=_read,
)
