"""Change `TrainingArguments` as a script builds them, whichever subclass it uses."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import transformers

from ...inputs.deepspeed_config import Source
from ...results import Change
from ...updates.trajectory import SAVED_AFTER, SCHEDULE, Leg, visible
from ..deepspeed.config import TinyConfig
from .job import Survey, Task

_OF_NO_BEARING = {
    "report_to": "none",
    "push_to_hub": False,
    "save_strategy": "no",
    "eval_strategy": "no",
    "do_eval": False,
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "resume_from_checkpoint": None,
    "disable_tqdm": True,
    "logging_nan_inf_filter": False,
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_pin_memory": False,
    "ddp_backend": None,
    "dataloader_drop_last": False,
    "auto_find_batch_size": False,
    "use_cpu": False,
    "group_by_length": False,
    "train_dataloader_shuffle": False,
    "shuffle_dataset": False,
    "dataset_num_proc": None,
    "log_completions": False,
    "tf32": None,
    "bf16_full_eval": False,
    "fp16_full_eval": False,
    "max_steps": 1,
    "generation_batch_size": None,
    "steps_per_generation": None,
    "activation_offloading": False,
    "check_model": False,
}
_WITHOUT_AN_UPDATE: dict[str, Any] = {
    **dict.fromkeys(("optim_args", "optim_target_modules")),
    "optim": "sgd",
    "learning_rate": 0.0,
    "lr_scheduler_type": "constant",
    "lr_scheduler_kwargs": {},
}
_ADAMW_OF_A_DEVICE = r"paged_adamw\w*|adamw_(?!torch$|torch_fused$)\w+"
_REPORTED = {
    "bf16": False,
    "fp16": False,
    "neftune_noise_alpha": None,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
    "use_liger_kernel": False,
    "fp8": False,
    "use_vllm": False,
    "use_transformers_paged": False,
    "use_transformers_continuous_batching": False,
}
_KERNELS = ("use_liger_kernel",)
_FSDP = {"version": 2, "sync_module_states": False, "cpu_ram_efficient_loading": False}
"""The last two need a device."""
_SPREADING = {"fsdp": None, "fsdp_config": None, "deepspeed": None, "parallelism_config": None}
_OF_THE_BATCH = {
    "per_device_train_batch_size": "micro_batch",
    "gradient_accumulation_steps": "accumulation",
}
_OF_ACCELERATE = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")
_NO_CLIPPING = 1e9


def set_variables(survey: Survey, task: Task) -> None:
    """`accelerate launch` has set them."""
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        _note_fsdp(survey, os.environ.get("FSDP_VERSION"))
        os.environ.update({f"FSDP_{name.upper()}": str(v).lower() for name, v in _FSDP.items()})
        if (reshards := os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "")) not in ("true", "false"):
            os.environ["FSDP_RESHARD_AFTER_FORWARD"] = str("FULL" in reshards).lower()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        survey.sharding = "DeepSpeed"
    sizes = {axis: f"PARALLELISM_CONFIG_{axis.upper()}_SIZE" for axis in _AXES}
    real = {axis: int(os.environ.get(name) or 1) for axis, name in sizes.items()}
    if max(real.values()) > 1:
        os.environ.update({sizes[a]: str(n) for a, n in _shrunk_axes(survey, task, real).items()})
    for name in [*os.environ]:
        is_of_a_device = name.startswith(("ACCELERATE_DYNAMO", "ACCELERATE_FP8"))
        spreads = name.startswith(_OF_ACCELERATE) and not re.search(
            "ACCUMULATION|TORCH_DEVICE", name
        )
        if is_of_a_device or (spreads and task.is_on_one_process):
            del os.environ[name]
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if task.bf16 else "no"


_AXES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")


def _shrunk_axes(survey: Survey, task: Task, real: dict[str, int]) -> dict[str, int]:
    survey.tp = max(survey.tp, real["tp"])
    if real["cp"] > 1 or real["sp"] > 1:
        survey.unjudged["context or sequence parallelism"] = None
    replicas = "dp_shard" if real["dp_shard"] * real["cp"] > 1 else "dp_replicate"
    return dict.fromkeys(_AXES, 1) | {"tp": task.layout.tp, replicas: task.layout.dp}


def _note_fsdp(survey: Survey, version: object) -> None:
    survey.sharding = "FSDP2"
    if str(version) != "2":
        survey.unjudged["FSDP1, in whose place FSDP2 ran"] = None


def change_settings(survey: Survey, task: Task, output: Path) -> None:
    """A subclass reads its fields before and after it calls the one that it extends."""
    done: list[Any] = []
    built: list[Any] = []
    own = _of_a_leg(task.leg, output) if task.leg else (*_WITHOUT_AN_UPDATE, "max_grad_norm")
    kept = {*_REPORTED, *_OF_NO_BEARING, *own}

    def hook(cls: Any) -> None:
        if (original := vars(cls).get("__post_init__")) is None:
            return

        def post_init(args: Any, *more: Any) -> Any:
            if any(args is each for each in done):
                return original(args, *more)
            if not done:  # later ones are copies of what we have changed, or stand for defaults
                _read_batch(args, survey)
            done.append(args)
            _change(args, survey, task, output)
            original(args, *more)
            built.append(args)
            return None

        cls.__post_init__ = post_init

    def set_later(args: Any, name: str, value: Any) -> None:
        """Many scripts change a field of the settings that they have parsed."""
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        is_ours = caller.startswith(("transformers.", "mcore_gradfix."))
        if is_ours or not any(args is each for each in built):
            object.__setattr__(args, name, value)
        elif name in _OF_THE_BATCH:
            setattr(survey, _OF_THE_BATCH[name], value)
        elif name not in kept:
            object.__setattr__(args, name, value)

    transformers.TrainingArguments.__setattr__ = set_later
    classes = [transformers.TrainingArguments]
    for cls in classes:
        classes += cls.__subclasses__()
    for cls in {*classes}:
        hook(cls)
    transformers.TrainingArguments.__init_subclass__ = classmethod(lambda cls: hook(cls))


def _read_batch(args: Any, survey: Survey) -> None:
    survey.micro_batch = args.per_device_train_batch_size
    survey.keeps_state = args.save_strategy != "no" and not args.save_only_model
    if getattr(args, "num_generations", None):
        survey.micro_batch = 2  # a rank then has all the answers to a prompt
    survey.accumulation = args.gradient_accumulation_steps or 2  # ms-swift leaves it open
    # `accelerate launch` may have set it, and it then holds over the script's.
    if (steps := os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")).isdecimal():
        survey.accumulation = max(survey.accumulation, int(steps))


def _change(args: Any, survey: Survey, task: Task, output: Path) -> None:
    def assign(values: dict[str, Any], is_reported: bool = False) -> None:
        for name, value in values.items():
            if hasattr(args, name):
                if is_reported and (real := getattr(args, name)) not in (value, None):
                    survey.changed[name] = Change(name, real, value)
                setattr(args, name, value)

    if getattr(args, "num_generations", None):
        assign({"num_generations": 2, "num_iterations": 1}, is_reported=True)
    size, count = task.split(survey, 1 if survey.ranks == 1 else 2)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = size, count
    if rule := re.search(r"\w*(lomo|layerwise)\w*", str(args.optim).lower()):
        survey.unjudged[f"the optimizer {rule[0]}, which has a step of its own"] = None
    on_a_device = {name: getattr(args, name, None) for name in _KERNELS if task.device != "cpu"}
    assign(_REPORTED | {"bf16": task.bf16} | on_a_device, is_reported=True)
    assign(_OF_NO_BEARING | {"output_dir": str(output), "logging_dir": None})
    if task.leg:
        assign(_of_a_leg(task.leg, output))
        args.learning_rate = args.learning_rate and visible(args.learning_rate)
        if task.device == "cpu" and re.fullmatch(
            _ADAMW_OF_A_DEVICE, getattr(args.optim, "value", args.optim)
        ):
            args.optim, args.optim_args = "adamw_torch", None
    else:  # the norm is judged by itself
        assign(_WITHOUT_AN_UPDATE | {"max_grad_norm": _NO_CLIPPING if args.max_grad_norm else 0.0})

    if getattr(args, "fsdp", None):
        config = {k.removeprefix("fsdp_"): v for k, v in _as_mapping(args.fsdp_config).items()}
        is_default_2 = int(transformers.__version__.partition(".")[0]) >= 5
        _note_fsdp(survey, config.get("version", 1 + is_default_2))
        args.fsdp_config = config | _FSDP | {"fsdp_version": 2}
    if layout := getattr(args, "parallelism_config", None):
        real = {axis: getattr(layout, f"{axis}_size", 1) for axis in _AXES}
        sizes = _shrunk_axes(survey, task, real)
        args.parallelism_config = type(layout)(
            **{f"{a}_size": n for a, n in sizes.items() if n > 1}
        )
    if args.deepspeed:
        args.deepspeed = tiny_deepspeed(_as_mapping(args.deepspeed), survey, task)
    if task.is_on_one_process or (task.layout.world_size == 1 and not args.deepspeed):
        assign(_SPREADING)


def _of_a_leg(leg: Leg, output: Path) -> dict[str, Any]:
    return {
        "output_dir": str(leg.checkpoints if leg.saves else output),
        "save_strategy": "steps" if leg.saves else "no",
        "save_steps": SAVED_AFTER,
        "max_steps": SCHEDULE,
        "warmup_steps": 0,
        "warmup_ratio": 0.0,
    }


def _as_mapping(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given or {}
    return json.loads(Path(given).read_bytes() if os.path.exists(given) else str(given))


def tiny_deepspeed(fields: Any, survey: Survey, task: Task) -> dict[str, Any]:
    in_fp32 = {"bf16.enabled": False, "fp16.enabled": False, "torch_autocast.enabled": False}
    config = TinyConfig(Source("the DeepSpeed config", fields), in_fp32)
    survey.sharding = f"ZeRO-{config.get('zero_optimization.stage') or 0}"
    survey.tp = max(survey.tp, config.get("tensor_parallel.autotp_size") or 1)
    survey.unjudged |= dict.fromkeys((*config.not_run, *config.sharded_in_groups))
    survey.left_out["DeepSpeed's half precision, which `check --deepspeed` runs"] = None
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    kept = {name: value for name, value in config.passed_on.items() if "data_type" not in name}
    if task.leg:
        kept |= {name: fields[name] for name in ("optimizer", "scheduler") if fields.get(name)}
        if section := kept.get("optimizer"):  # torch's kernel stands in for the fused ones
            params = {**section.get("params", {}), "lr": "auto", "torch_adam": True}
            kept["optimizer"] = {**section, "params": params}
        if not task.leg.reference:
            kept.pop("tensor_parallel", None)
    return {
        **kept,
        **dict.fromkeys((*sizes, "gradient_clipping"), "auto"),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
