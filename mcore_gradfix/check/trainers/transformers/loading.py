"""Give a script a shrunk model with drawn weights, wherever it asks for one."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import transformers
from wrapt import register_post_import_hook

from ....compare.errors import CannotJudge
from ....harness.layout import Layout
from ....harness.transformers.weights import draw_weights, mark_as_drawn, save_weights
from ....patching import overridden
from ...shrink.any_config import shrink_config
from .job import Survey, Task

_MAX_PARAMETERS = 60_000_000
_OF_THE_FILES = (
    *("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder"),
    "proxies",
)
_OF_LOADING = (
    *("device_map", "dtype", "torch_dtype", "variant", "use_safetensors", "low_cpu_mem_usage"),
    *("adapter_kwargs", "max_memory", "offload_folder", "ignore_mismatched_sizes", "use_kernels"),
    *(
        "_commit_hash",
        "_from_auto",
        "name_or_path",
        "trust_remote_code",
        "weights_only",
        "safe_serialization",
    ),
)
_QUANTIZING = ("quantization_config", "load_in_4bit", "load_in_8bit")
_SHARDING = ("tp_plan", "tp_size", "distributed_config", "device_mesh")
_ON_THE_CPU = (None, "eager", "sdpa")


def shrink_models(survey: Survey, task: Task) -> None:
    def shrink(config: Any) -> Any:
        changes = shrink_config(config, Layout(tp=2, ep=2), task.vocabulary)
        if changes and not survey.shrunk:
            survey.shrunk, survey.model_type = changes, config.model_type
        return config

    config_class, model_class = transformers.PretrainedConfig, transformers.PreTrainedModel
    from_dict, init = config_class.from_dict.__func__, model_class.__init__
    depth = itertools.count()
    nested: list[None] = []

    def config_from_dict(cls: type, *args: Any, **kwargs: Any) -> Any:
        nested.append(None)
        try:
            found = from_dict(cls, *args, **kwargs)
        finally:
            nested.pop()
        if not nested:  # a part is shrunk with the whole
            shrink(found[0] if isinstance(found, tuple) else found)
        return found

    @functools.wraps(init)
    def init_model(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not _can_run(config._attn_implementation, task):
            survey.left_out[f"{config._attn_implementation}, in whose place torch's ran"] = None
            config._attn_implementation = None
        init(model, shrink(config), *args, **kwargs)

    config_class.from_dict = classmethod(config_from_dict)
    model_class.__init__ = init_model
    load = model_class.from_pretrained.__func__
    model_class.from_pretrained = classmethod(
        lambda cls, *args, **kwargs: _load(load, survey, task, next(depth), cls, *args, **kwargs)
    )
    register_post_import_hook(functools.partial(_load_no_adapter, survey), "peft")


def _can_run(attention: Any, task: Task) -> bool:
    return attention in _ON_THE_CPU or (task.device != "cpu" and task.bf16)


def _load(
    load: Any,
    survey: Survey,
    task: Task,
    number: int,
    cls: Any,
    pretrained_model_name_or_path: Any,
    *args: Any,
    config: Any = None,
    **given: Any,
) -> Any:
    """Through the real loader, from a folder of drawn weights. A teacher gets other ones."""
    name = str(pretrained_model_name_or_path)
    survey.model = survey.model or name
    files = {key: given.pop(key) for key in _OF_THE_FILES if key in given}
    sharding = _sharding({key: given.pop(key) for key in _SHARDING if key in given}, survey, task)
    if any([given.pop(key, None) for key in _QUANTIZING]):  # noqa: C419  (all are taken out)
        survey.left_out["quantization"] = None
    attention = given.pop("attn_implementation", None)
    given = {key: value for key, value in given.items() if key not in _OF_LOADING}
    if not isinstance(config, transformers.PretrainedConfig):
        config, given = cls.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **files, **given
        )
    config = copy.deepcopy(config)
    if _can_run(attention, task):
        given["attn_implementation"] = attention
    else:
        survey.left_out[f"{attention}, in whose place torch's ran"] = None
    own = {k: v for k, v in given.items() if k not in _NOT_THE_MODELS}
    with _without_zero3():
        with torch.device("meta"):
            _refuse_if_large(cls(copy.deepcopy(config), *args, **own))
        whole = draw_weights(cls(copy.deepcopy(config), *args, **own).float(), salt=str(number))
    with tempfile.TemporaryDirectory() as folder:
        save_weights(whole, folder)
        loaded = load(cls, folder, *args, config=config, dtype=torch.float32, **given, **sharding)
    model = mark_as_drawn(loaded[0] if isinstance(loaded, tuple) else loaded)
    model.name_or_path = model.config._name_or_path = name  # TRL loads its tokenizer by it
    if model.can_generate():
        with contextlib.suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **files)
    return loaded


_NOT_THE_MODELS = ("attn_implementation", "output_loading_info", "key_mapping", "state_dict")


@contextlib.contextmanager
def _without_zero3() -> Iterator[None]:
    with overridden(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref", None):
        yield


def _refuse_if_large(model: Any) -> None:
    if (count := sum(each.numel() for each in model.parameters())) > _MAX_PARAMETERS:
        raise CannotJudge(
            f"{type(model).__name__} still has {count:,} parameters after shrinking, and the limit "
            f"is {_MAX_PARAMETERS:,}. Give the script a smaller config of the same model"
        )


def _sharding(given: dict[str, Any], survey: Survey, task: Task) -> dict[str, Any]:
    config, mesh = given.get("distributed_config"), given.get("device_mesh")
    real = {**given, **(config if isinstance(config, dict) else vars(config) if config else {})}
    is_ep = real.get("enable_expert_parallel")
    if real.get("tp_plan") is not None or real.get("tp_size") or is_ep:
        # A size that is open, or is taken from WORLD_SIZE, stands for all that are left.
        others = (real.get("fsdp_size") or 1) * (real.get("dp_replicate_size") or 1)
        is_given = (real.get("tp_size") or 1) > 1
        survey.tp = max(survey.tp, real["tp_size"] if is_given else (survey.ranks or 2) // others)
    survey.ep = max(survey.ep, real.get("ep_size") or 1, 2 if is_ep else 1)
    if (real.get("fsdp_size") or 1) > 1:
        survey.sharding = "FSDP2"
    if (real.get("pp_size") or 1) > 1:
        survey.unjudged["pipeline parallelism"] = None
    if task.is_on_one_process or task.layout.world_size == 1:
        return {}
    tp, dp = task.layout.tp, task.layout.dp
    if dataclasses.is_dataclass(config) and "tp_size" in real:
        replicas = "fsdp_size" if (real.get("fsdp_size") or 1) > 1 else "dp_replicate_size"
        sizes = {"tp_size": tp, "fsdp_size": 1, "dp_replicate_size": 1, "pp_size": 1, replicas: dp}
        sizes["ep_size"] = task.layout.ep
        if max(real.get("tp_size") or 1, real.get("fsdp_size") or 1) in (2, 4) and tp == 1:
            sizes = {} if (real.get("fsdp_size") or 1) == 1 else sizes  # from WORLD_SIZE
        known = {name: size for name, size in sizes.items() if name in vars(config)}
        return {"distributed_config": dataclasses.replace(config, **known)}  # type: ignore[type-var]
    return given | ({"tp_size": tp} if given.get("tp_size") and mesh is None else {})


def _load_no_adapter(survey: Survey, peft: ModuleType) -> None:
    """Its config has built it, and its weights are of the real model's size."""
    from torch.nn.modules.module import _IncompatibleKeys

    def load(model: Any, model_id: str, adapter_name: str, *args: Any, **more: Any) -> Any:
        if survey.trainer:  # it resumes from what it has saved
            return load_adapter(model, model_id, adapter_name, *args, **more)
        if adapter_name not in model.peft_config:
            model.add_adapter(adapter_name, peft.PeftConfig.from_pretrained(model_id))
        return _IncompatibleKeys([], [])

    load_adapter, peft.PeftModel.load_adapter = peft.PeftModel.load_adapter, load
