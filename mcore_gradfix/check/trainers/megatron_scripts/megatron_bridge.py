"""Our hooks in Megatron-Bridge's `pretrain`, which its `finetune` and its recipes go through."""

import dataclasses
import functools
import importlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.bridge.data import loaders
from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
from megatron.bridge.training import config, initialize, mixed_precision, setup, train

from ....compare.errors import CannotJudge
from . import samples
from .job import Assignment, Findings
from .shrinking import layout_of, shrunk_settings
from .steps import take_over

TITLE, PACKAGES = "Megatron-Bridge", ("megatron-bridge", "megatron-core", "transformer-engine")
_SECTIONS = (
    *("model", "train", "validation", "ddp", "optimizer", "dist", "scheduler", "dataset"),
    *("tokenizer", "checkpoint", "logger", "profiling", "rerun_state_machine", "rng"),
)
"""If several have a field, the first one's value counts, and all are changed."""
_AS_IN_MEGATRON_LM = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
_NO_WEIGHTS = "-no-weights"
_ON_IF_ANY = ("use_megatron_fsdp", "use_distributed_optimizer")
_SERVICES = ("ft", "straggler", "nvrx_straggler", "tensor_inspect", "inprocess_restart")
_FINE_TUNING = ("FinetuningDatasetConfig", "GPTSFTDatasetConfig", "DirectHFSFTDatasetConfig")
_OTHER_SIDES = ("vision_config", "audio_config", "vision_transformer_config")


def accepted(words: Sequence[str], task: Assignment) -> list[str]:
    return [*words]


def install(task: Assignment, survey: Findings) -> None:
    update, build = config.runtime_config_update, loaders.build_train_valid_test_datasets

    def update_the_shrunk(cfg: Any) -> None:
        if not survey.real_length:  # a script may call it before `pretrain` does
            _shrink(cfg, task, survey)
        update(cfg)

    def build_datasets(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        masks = not getattr(cfg.dataset, "skip_getting_attention_mask_from_dataset", True)
        if {kind.__name__ for kind in type(cfg.dataset).__mro__} & {*_FINE_TUNING}:
            rows = samples.made_up(masks, has_prompts=True)  # its own would be downloaded
            found = samples.packed(rows) if survey.is_packed else rows, None, None
        else:
            found = samples.datasets(
                functools.partial(build, cfg, *args, **kwargs), task, survey, masks
            )
        if isinstance(found[0], list):
            cfg.dataset.dataloader_type = "single"
        return found

    for module in (config, importlib.import_module("megatron.bridge.training.pretrain")):
        vars(module)["runtime_config_update"] = update_the_shrunk
    vars(loaders)["build_train_valid_test_datasets"] = build_datasets
    vars(setup)["set_jit_fusion_options"] = initialize.set_jit_fusion_options = _nothing
    _load_no_weights(resumes=bool(task.leg and task.leg.resumes))
    take_over(train, task, survey, "optimizer.muon_tp_mode=")


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _load_no_weights(resumes: bool) -> None:
    """PEFT insists on a checkpoint to start from."""
    exists = setup.checkpoint_exists
    vars(setup)["_load_checkpoint_from_path"] = _nothing
    vars(setup)["checkpoint_exists"] = lambda path: str(path).endswith(_NO_WEIGHTS) or exists(path)
    if not resumes:
        vars(setup).update(load_checkpoint=_nothing, _should_load_checkpoint=_nothing)

    def load(self: Any, hf_pretrained: Any, megatron_model: Any, *_: Any, **__: Any) -> Any:
        return megatron_model

    MegatronModelBridge.load_weights_hf_to_megatron = load


def _shrink(cfg: Any, task: Assignment, survey: Findings) -> None:
    if side := next((name for name in _OTHER_SIDES if getattr(cfg.model, name, None)), None):
        raise CannotJudge(
            f"check shrinks only a language model in a script, and this one has a {side}. "
            "Use `mcore-gradfix check MODEL --backend megatron-bridge`"
        )
    _apply_the_presets(cfg, task)
    vars(cfg).update(dict.fromkeys(_SERVICES))
    survey.has_adapters, survey.is_packed = cfg.peft is not None, _packs(cfg.dataset)
    real = _settings(cfg)
    if getattr(cfg.dataset, "enable_in_batch_packing", False):  # we pack each row ourselves
        cfg.dataset.enable_in_batch_packing, real["micro_batch_size"] = False, 1
    new = shrunk_settings(real, task, survey)
    for section, field, name in _fields(cfg):
        if name in new and (section, name) != (cfg.tokenizer, "pad_vocab_size"):
            setattr(section, field, new[name])
    if cfg.peft is not None:
        cfg.checkpoint.pretrained_checkpoint = tempfile.mkdtemp(_NO_WEIGHTS)
    cfg._checkpoint_load_required = False


def _apply_the_presets(cfg: Any, task: Assignment) -> None:
    """They set other fields, some of them by the real layout."""
    if cfg.mixed_precision is not None:
        preset = mixed_precision.get_mixed_precision_config(cfg.mixed_precision)
        preset.finalize()
        preset.setup(cfg.model, cfg.optimizer, cfg.ddp)
    if cfg.comm_overlap is not None:
        cfg.comm_overlap.data_parallel_size = layout_of(_settings(cfg), task.ranks, Findings()).dp
        cfg.comm_overlap.finalize()
        cfg.comm_overlap.setup(cfg.model, cfg.optimizer, cfg.ddp)
    cfg.mixed_precision = cfg.comm_overlap = None


def _packs(dataset: Any) -> bool:
    names = ("enable_offline_packing", "enable_in_batch_packing", "packed_sequence_specs")
    return any(getattr(dataset, name, None) for name in names)


def _fields(cfg: Any) -> Iterator[tuple[Any, str, str]]:
    """Each with its section, and with the name that Megatron-LM has for it."""
    sections = [getattr(cfg, name, None) for name in _SECTIONS]
    for section in filter(
        dataclasses.is_dataclass, [vars(cfg.model).get("transformer"), *sections]
    ):
        for field in (each.name for each in dataclasses.fields(section)):
            if hasattr(section, field):
                yield section, field, _AS_IN_MEGATRON_LM.get(field, field)


def _settings(cfg: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for section, field, name in _fields(cfg):
        if found.get(name) is None or (name in _ON_IF_ANY and not found[name]):
            found[name] = getattr(section, field)
    return found
