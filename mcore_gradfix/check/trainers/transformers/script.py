"""Run a script on this rank, with our hooks in transformers."""

import functools
import os
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist
from accelerate import state
from transformers import Trainer
from wrapt import register_post_import_hook

from ....compare.errors import CannotJudge
from ...inputs.launchers import Launch
from ...scripts.running import NO_TRAINER, join_as_launched, run_until_finished
from .comparable import remove_chance
from .job import Survey, Task
from .loading import shrink_models
from .settings import change_settings, set_variables, tiny_deepspeed
from .training import take_over
from .vocabulary import fold_ids


def run_script(launch: Launch, task: Task, run: Path, cache: Path) -> tuple[Any, Survey]:
    """It gives the steps, or a leg's trajectory. `run` is a folder that this run's ranks share."""
    survey = Survey(launch.ranks)
    join_as_launched(launch.variables)
    _keep_one_process_undistributed(task)
    set_variables(survey, task)
    change_settings(survey, task, run / "output")
    register_post_import_hook(
        functools.partial(_shrink_plugin, survey, task), "accelerate.utils.deepspeed"
    )
    shrink_models(survey, task)
    if task.vocabulary:
        fold_ids(task.vocabulary)
    remove_chance()
    take_over(survey, task)
    try:
        return run_until_finished(launch, run, cache), survey
    except Exception as error:
        if isinstance(error, ImportError) and str(error.name).startswith("megatron"):
            raise CannotJudge(NO_TRAINER.format("imports Megatron")) from error
        if not survey.trainer and (name := _trainer_with_its_own_loop(error)):
            raise CannotJudge(NO_TRAINER.format(f"trains in {name}'s own loop")) from error
        raise


def _trainer_with_its_own_loop(error: Exception) -> str | None:
    """It may fail on a made-up answer before it comes to its first step."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    owners = (each.f_locals.get("self") for each in frames if each.f_code.co_name == "train")
    return next((type(each).__name__ for each in owners if isinstance(each, Trainer)), None)


def _keep_one_process_undistributed(task: Task) -> None:
    uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if task.is_on_one_process or (dist.get_world_size() == 1 and not uses_deepspeed):
        state.PartialState._prepare_backend = lambda *_, **__: (None, state.DistributedType.NO)


def _shrink_plugin(survey: Survey, task: Task, module: ModuleType) -> None:
    """For a DeepSpeed config that comes from accelerate's."""
    init = module.HfDeepSpeedConfig.__init__

    def init_config(config: Any, given: Any) -> None:
        init(config, given)
        if "zero_force_ds_cpu_optimizer" not in config.config:
            init(config, tiny_deepspeed(config.config, survey, task))

    module.HfDeepSpeedConfig.__init__ = init_config
