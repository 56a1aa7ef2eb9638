"""Run the user's script on this rank, as its launcher would."""

import argparse
import functools
import os
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist
from accelerate import state
from transformers import Trainer
from wrapt import register_post_import_hook

from ....compare.errors import CannotJudge
from ....compare.step import Step
from ....cpu.device import tell_the_script_too
from ...errors import CheckError
from ...inputs.launchers import Launch
from .comparable import remove_chance
from .isolation import isolate
from .job import Survey, Task
from .loading import shrink_models
from .settings import change_settings, set_variables, tiny_deepspeed
from .training import NO_TRAINER, Finished, take_over
from .vocabulary import fold_ids


def run_script(launch: Launch, task: Task, run: Path, cache: Path) -> tuple[list[Step], Survey]:
    """`run` is a folder that this run's ranks share."""
    survey = Survey(launch.ranks)
    _join_as_launched(launch, task)
    set_variables(survey, task)
    change_settings(survey, task, run / "output")
    register_post_import_hook(
        functools.partial(_shrink_plugin, survey), "accelerate.utils.deepspeed"
    )
    shrink_models(survey, task)
    if task.vocabulary:
        fold_ids(task.vocabulary)
    remove_chance()
    take_over(survey, task)
    tell_the_script_too()
    lift = isolate(run, cache)
    rank = str(dist.get_rank())
    target, *arguments = (
        w.replace("--local_rank={rank}", f"--local_rank={rank}") for w in launch.arguments
    )
    sys.argv = [target, *arguments]
    try:
        if launch.program == "script":
            sys.path.insert(0, os.path.dirname(os.path.abspath(target)))
            runpy.run_path(target, run_name="__main__")
        else:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(target, run_name="__main__", alter_sys=True)
    except Finished as finished:
        return finished.args[0], survey
    except SystemExit as ending:
        if ending.code:
            why = f"exit code {ending.code}" if isinstance(ending.code, int) else ending.code
            raise CheckError(f"the script ended with {why}, before it trained") from None
    except Exception as error:
        if isinstance(error, ImportError) and str(error.name).startswith("megatron"):
            raise CannotJudge(NO_TRAINER.format("imports Megatron")) from error
        if not survey.trainer and (name := _trainer_with_its_own_loop(error)):
            raise CannotJudge(NO_TRAINER.format(f"trains in {name}'s own loop")) from error
        raise
    finally:
        lift()
    raise CannotJudge(NO_TRAINER.format("ends without a training step"))


def _trainer_with_its_own_loop(error: Exception) -> str | None:
    """It may fail on a made-up answer before it comes to its first step."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    owners = (each.f_locals.get("self") for each in frames if each.f_code.co_name == "train")
    return next((type(each).__name__ for each in owners if isinstance(each, Trainer)), None)


def _join_as_launched(launch: Launch, task: Task) -> None:
    """Our process group is there already. One process is no distributed job to accelerate."""

    def refuse(parser: Any, message: str) -> None:
        raise CheckError(f"the script refuses its flags: {message}")

    argparse.ArgumentParser.error = refuse  # type: ignore[method-assign, assignment]
    os.environ.update(launch.variables, LOCAL_WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="check")
    for namespace in (dist, dist.distributed_c10d):
        vars(namespace)["init_process_group"] = lambda *args, **kwargs: None
    uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if task.is_on_one_process or (dist.get_world_size() == 1 and not uses_deepspeed):
        state.PartialState._prepare_backend = lambda *_, **__: (None, state.DistributedType.NO)


def _shrink_plugin(survey: Survey, module: ModuleType) -> None:
    """For a DeepSpeed config that comes from accelerate's."""
    init = module.HfDeepSpeedConfig.__init__

    def init_config(config: Any, given: Any) -> None:
        init(config, given)
        if "zero_force_ds_cpu_optimizer" not in config.config:
            init(config, tiny_deepspeed(config.config, survey))

    module.HfDeepSpeedConfig.__init__ = init_config
