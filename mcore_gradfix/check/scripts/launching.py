"""Have a launcher's own parser read its flags, and stop it before it starts anything."""

import argparse
import dataclasses
import importlib.metadata
import os
import subprocess
import sys
from typing import Any, NoReturn

import torch

from ..errors import CheckError
from ..inputs.launchers import Launch
from ..options import BaseOptions
from ..runs import alone
from .isolation import refuse_the_outside

_EVERY_DEVICE = 9973
"""A count of devices that we recognise when a launcher hands it on."""


class _Launched(BaseException):
    pass


def resolved(launch: Launch, options: BaseOptions) -> Launch:
    """As a script or a module."""
    if launch.program in ("script", "module"):
        return launch
    return alone(f"{launch.program}'s reading of its flags", lambda: _resolve(launch), options)


def _resolve(launch: Launch) -> Launch:
    """It changes the process for good."""

    def refuse(_: Any, message: str) -> NoReturn:
        raise CheckError(f"{launch.program}: {message}")

    argparse.ArgumentParser.error = refuse  # type: ignore[method-assign, assignment]
    os.environ.update(launch.variables)
    refuse_the_outside()

    def run_alone(words: list[str], **options: Any) -> Any:
        """TRL needs no launcher for one rank."""
        if words[0] != sys.executable or not str(words[1]).endswith(".py"):
            return run(words, **options)
        raise _Launched(launch.then("script", words[1:], 1))

    run, vars(subprocess)["run"] = subprocess.run, run_alone
    _stop_torchrun(launch)
    if launch.program in ("accelerate", "trl"):
        _stop_accelerate(launch)
    try:
        if launch.program == "deepspeed":
            return _of_deepspeed(launch)
        sys.argv = [launch.program, *launch.arguments]
        vars(torch.accelerator)["device_count"] = lambda: launch.ranks or _EVERY_DEVICE
        _main_of(launch.program)()
    except _Launched as launched:
        found: Launch = launched.args[0]
        return found
    except (OSError, ValueError) as error:
        raise CheckError(f"{launch.program}: {error}") from error
    raise CheckError(f"{launch.program} launched no training script")


def _started(launch: Launch, args: Any, words: list[str], ranks: int | None) -> Launch:
    if args.no_python:
        raise CheckError("check runs a Python script, so it cannot go with --no_python")
    return launch.then("module" if args.module else "script", words, ranks)


def _stop_torchrun(launch: Launch) -> None:
    from torch.distributed import run

    def stop(args: Any) -> NoReturn:
        given = str(args.nproc_per_node)
        is_open = not given.isdecimal() or int(given) in (0, _EVERY_DEVICE)  # 0 were counted here
        per_node, nodes = launch.ranks if is_open else int(given), args.nnodes.rpartition(":")[2]
        ranks = per_node * int(nodes) if per_node and nodes else None
        words = [args.training_script, *args.training_script_args]
        raise _Launched(_started(launch, args, words, ranks))

    vars(run)["run"] = stop


def _of_deepspeed(launch: Launch) -> Launch:
    from deepspeed.launcher.runner import parse_args

    args = parse_args([*launch.arguments])
    per_node = args.num_gpus if args.num_gpus > 0 else launch.ranks
    ranks = (
        None if os.path.isfile(args.hostfile) else per_node and per_node * max(args.num_nodes, 1)
    )
    own = [] if args.no_local_rank else ["--local_rank={rank}"]
    return _started(launch, args, [args.user_script, *own, *args.user_args], ranks)


def _stop_accelerate(launch: Launch) -> None:
    """It hands its settings on in variables."""
    from accelerate.commands import launch as command
    from accelerate.utils import launch as preparing

    def validated(args: Any) -> Any:
        is_given = args.num_processes is not None
        args, defaults, *others = validate(args)
        args.ranks = args.num_processes if is_given or defaults else launch.ranks
        return args, defaults, *others

    def stop(args: Any, *_: Any) -> NoReturn:
        if not hasattr(args, "ranks") or args.use_megatron_lm or args.tpu:
            raise CheckError("check takes accelerate with DDP, FSDP or DeepSpeed")
        if args.use_deepspeed:
            _, variables = preparing.prepare_deepspeed_cmd_env(args)
        else:
            variables = preparing.prepare_multi_gpu_env(args) if args.use_fsdp else {}
        new = {name: value for name, value in variables.items() if os.environ.get(name) != value}
        with_those = dataclasses.replace(launch, variables={**launch.variables, **new})
        words = [args.training_script, *args.training_script_args]
        raise _Launched(_started(with_those, args, words, args.ranks))

    validate = command._validate_launch_command
    launchers = [name for name in vars(command) if name.endswith("_launcher")]
    vars(command).update(dict.fromkeys(launchers, stop), _validate_launch_command=validated)
    vars(preparing).update(is_port_in_use=lambda _: False, get_free_port=lambda: 1)


def _main_of(program: str) -> Any:
    if program == "torchrun":  # to read every package's entry points takes longer than a step
        return torch.distributed.run.main
    for entry in importlib.metadata.entry_points(group="console_scripts", name=program):
        return entry.load()
    raise CheckError(f"{program} is not installed")
