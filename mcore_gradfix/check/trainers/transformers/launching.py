"""Have a launcher's own parser read its flags, and stop it before it starts anything."""

import argparse
import dataclasses
import importlib.metadata
import os
import sys
from typing import Any, NoReturn

from ...errors import CheckError
from ...inputs.launchers import Launch


class _Launched(BaseException):
    pass


def resolved(launch: Launch) -> Launch:
    """As a script or a module. It changes the process, so call it in one of its own."""

    def refuse(_: Any, message: str) -> NoReturn:
        raise CheckError(f"{launch.program}: {message}")

    argparse.ArgumentParser.error = refuse  # type: ignore[method-assign, assignment]
    os.environ.update(launch.variables)
    read = {"torchrun": _torchrun, "deepspeed": _deepspeed}.get(launch.program, _accelerate)
    try:
        return read(launch)
    except (OSError, ValueError) as error:
        raise CheckError(f"{launch.program}: {error}") from error


def _started(launch: Launch, args: Any, words: list[str], ranks: int | None) -> Launch:
    if args.no_python:
        raise CheckError("check runs a Python script, so it cannot go with --no_python")
    return launch.then("module" if args.module else "script", words, ranks)


def _torchrun(launch: Launch) -> Launch:
    from torch.distributed.run import parse_args

    args = parse_args([*launch.arguments])
    per_node = int(args.nproc_per_node) if args.nproc_per_node.isdecimal() else launch.ranks
    ranks = per_node and per_node * int(args.nnodes.rpartition(":")[2])
    return _started(launch, args, [args.training_script, *args.training_script_args], ranks)


def _deepspeed(launch: Launch) -> Launch:
    from deepspeed.launcher.runner import parse_args

    args = parse_args([*launch.arguments])
    per_node = args.num_gpus if args.num_gpus > 0 else launch.ranks
    ranks = (
        None if os.path.isfile(args.hostfile) else per_node and per_node * max(args.num_nodes, 1)
    )
    own = [] if args.no_local_rank else ["--local_rank={rank}"]
    return _started(launch, args, [args.user_script, *own, *args.user_args], ranks)


def _accelerate(launch: Launch) -> Launch:
    """TRL's command ends in accelerate's, which hands its settings on in variables."""
    from accelerate.commands import launch as command
    from accelerate.utils import launch as preparing

    def stop(args: Any) -> NoReturn:
        raise _Launched(args)

    def validated(args: Any) -> Any:
        is_given = args.num_processes is not None
        args, defaults, *others = validate(args)
        args.leaves_ranks_open = not is_given and defaults is None
        return args, defaults, *others

    validate = command._validate_launch_command
    launchers = [name for name in vars(command) if name.endswith("_launcher")]
    vars(command).update(dict.fromkeys(launchers, stop), _validate_launch_command=validated)
    vars(preparing).update(is_port_in_use=lambda _: False, get_free_port=lambda: 1)
    try:
        if launch.program == "trl":
            sys.argv = ["trl", *launch.arguments]
            _main_of("trl")()
        else:
            command.launch_command(command.launch_command_parser().parse_args(launch.arguments))
    except _Launched as launched:
        (args,) = launched.args
    else:
        raise CheckError(f"{launch.program} launched no training script")
    if args.use_megatron_lm or args.tpu:
        raise CheckError("check takes accelerate with DDP, FSDP or DeepSpeed")
    ranks = launch.ranks if args.leaves_ranks_open else args.num_processes
    if args.use_deepspeed:
        _, variables = preparing.prepare_deepspeed_cmd_env(args)
    else:
        variables = preparing.prepare_multi_gpu_env(args) if args.use_fsdp else {}
    new = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    launch = dataclasses.replace(launch, variables={**launch.variables, **new})
    return _started(launch, args, [args.training_script, *args.training_script_args], ranks)


def _main_of(program: str) -> Any:
    for entry in importlib.metadata.entry_points(group="console_scripts", name=program):
        return entry.load()
    raise CheckError(f"{program} is not installed")
