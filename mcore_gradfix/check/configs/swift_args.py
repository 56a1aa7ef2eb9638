"""Read the `args.json` that ms-swift saves with a run."""

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...patching.introspection import installed_version
from ...patching.releases import is_older
from ..declaration import UNSET, Option
from ..errors import CheckError
from ..unjudged import Unjudged, of_swifts_flags
from .source import read_json

AXES = {
    "tp": "tensor_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "dp": "data_parallel_size",
}
EDGE_STAGES = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
OTHER_SPLITS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
_TYPES = {bool: (bool,), int: (int,), float: (float, int), str: (str, list)}
# They have no flag, but choose a path that gradients take. The Megatron config has the same names.
_CONFIG = (
    "apply_rope_fusion",
    "calculate_per_token_loss",
    "dsa_indexer_use_sparse_loss",
    "gradient_accumulation_fusion",
    "linear_decoupled_in_proj",
    "moe_grouped_gemm",
    "moe_router_dtype",
    "moe_router_load_balancing_type",
    "moe_shared_expert_overlap",
    "moe_token_dispatcher_type",
    "mtp_decoder_input_detach",
    "mtp_loss_scaling_factor",
    "mtp_shared_weights",
    "perform_initialization",
    "recompute_method",
    "recompute_modules",
)
# With any other value, the job is not the kind that a check runs.
_REQUIRED = {
    "use_megatron_fsdp": False,
    "task_type": "causal_lm",
    "bridge_backend": "mcore-bridge",
    "cp_partition_mode": "zigzag",
}
_NOT_RUN = (
    "fp4_format",
    "fp8_format",
    "freeze_parameters",
    "freeze_parameters_ratio",
    "freeze_parameters_regex",
    "moe_enable_deepep",
    "optimizer_cpu_offload",
    "overlap_param_gather",
    "tp_comm_overlap",
    "use_precision_aware_optimizer",
)
# They change what is computed, and only the trainer runs them.
_OF_THE_TRAINER = (
    "enable_dft_loss",
    "megatron_extra_kwargs",
    "mlp_padding_free",
    "rlhf_type",
    "rope_scaling",
    "trainable_parameters",
    "trainable_parameters_regex",
)


@dataclass(frozen=True)
class SwiftArgs:
    model: str | None
    layout: dict[str, Any]
    options: dict[str, Any]


def saved_run_file(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    return path / "args.json" if os.path.isdir(path) else path


def is_saved_run(content: Mapping[str, Any]) -> bool:
    """Whether it is an `args.json`, not a model's config or one that a person wrote for a job."""
    return "swift_version" in content or (AXES["tp"] in content and "model_dir" in content)


def needs_the_trainer(content: Mapping[str, Any]) -> bool:
    """Whether our own step would leave out something that decides the job's gradients."""
    has_other = any(content.get(key) not in (None, wanted) for key, wanted in _REQUIRED.items())
    return has_other or bool(_only_in_the_trainer(content))


def _only_in_the_trainer(content: Mapping[str, Any]) -> list[str]:
    found = [key for key in _OF_THE_TRAINER if content.get(key)]
    if (content.get("tuner_type") or content.get("train_type") or "full") != "full":
        found += ["lora_bias"] * (content.get("lora_bias") not in (None, "none"))
        if not is_older(installed_version("peft") or "0", "0.19"):  # see `lora_options`
            found += [key for key in ("lora_dropout", "use_rslora") if content.get(key)]
    is_frozen = (content.get(key) is not False for key in ("freeze_vit", "freeze_aligner"))
    return found + ["trained tower"] * bool(content.get("is_multimodal") and not all(is_frozen))


def read_swift_args(name: str, declared: Iterable[Option]) -> SwiftArgs:
    path = saved_run_file(name)
    args = _Args(read_json(path), str(path))
    if AXES["tp"] not in args.values:
        raise CheckError(f"{str(path)!r} has no {AXES['tp']}, so it is not from a Megatron run")
    for key, wanted in _REQUIRED.items():
        if args.values.get(key) not in (None, wanted):
            raise CheckError(
                f"a job with {key}={args.values[key]!r:.60} cannot be checked with our own step. "
                f"With ms-swift installed, try: mcore-gradfix check -- {shlex.quote(str(path))}"
            )

    layout = {axis: size for axis, key in AXES.items() if (size := args.get(key, int)) is not None}
    layout["sp"] = bool(args.get("sequence_parallel", bool)) and layout.get("tp", 1) > 1
    values = {each.name: _read(args, each) for each in declared if each.is_setting}
    options = {name: value for name, value in values.items() if value is not UNSET}
    edges = tuple(layers for key in EDGE_STAGES if (layers := args.get(key, int)) is not None)
    options["edge_stages"] = None if any(map(args.values.get, OTHER_SPLITS)) else edges
    options["config"], options["left_out"] = _config(args), _left_out(args)
    options["unjudged"] = [*of_swifts_flags(args.values)]
    if keys := _only_in_the_trainer(args.values):
        command = f"mcore-gradfix check -- {shlex.quote(str(path))}"
        how = f"where ms-swift is installed, run its own trainer: {command}"
        options["unjudged"].append(Unjudged(f"the job's {', '.join(keys)}", how))
    return SwiftArgs(model_of_saved_run(args.values, str(path)), layout, options)


@dataclass(frozen=True)
class _Args:
    values: Mapping[str, Any]
    source: str

    def get(self, key: str, *types: type) -> Any:
        value = self.values.get(key)
        is_fine = type(value) in types and (
            not isinstance(value, list) or all(isinstance(item, str) for item in value)
        )
        if value is not None and not is_fine:
            expected = " or ".join(t.__name__ for t in types)
            raise CheckError(f"{key} in {self.source!r} must be {expected}, not {value!r:.60}")
        return value


def model_of_saved_run(values: Mapping[str, Any], path: str) -> str | None:
    """The model may have been on another machine, but a checkpoint has a copy of its config."""
    args, folder = _Args(values, path), Path(path).parent
    named = args.get("model", str)
    for place in (args.get("model_dir", str), named, str(folder)):
        if place and os.path.isfile(os.path.join(place, "config.json")):
            return str(place)
    return str(named) if named else None


def _read(args: _Args, option: Option) -> Any:
    if callable(option.from_args):
        return option.from_args(args, option)
    types = _TYPES[option.flag.get("type", str) if option.flag else bool]
    value = args.get(option.key, *types) if option.from_args else None
    return UNSET if value in (None, []) else value


def _has_lora(args: _Args) -> bool:
    tuner = args.get("tuner_type", str) or args.get("train_type", str) or "full"
    if tuner not in ("full", "lora", "lora_llm"):
        raise CheckError(f"a job with tuner_type={tuner!r:.60} cannot be checked")
    return tuner != "full"


def lora_targets(args: _Args, _: Option) -> Any:
    if not _has_lora(args):
        return UNSET
    return args.get("target_regex", str) or args.get("target_modules", list, str) or True


def only_with_lora(args: _Args, option: Option) -> Any:
    return (_has_lora(args) and args.get(option.key, list)) or UNSET


def word_or_none(args: _Args, option: Option) -> Any:
    word = args.get(option.key, str) if option.key in args.values else UNSET
    return None if word == "none" else word


def loss_weight(args: _Args, option: Option) -> Any:
    """A loss that the job has is made large enough to see. One that it lacks stays off."""
    real = args.values.get(option.key, UNSET)
    if isinstance(real, list):
        return [option.fallback if each else each for each in real]
    if not real:  # ms-swift writes null too
        return None if option.key == "moe_z_loss_coeff" else 0.0
    return UNSET


def _config(args: _Args) -> dict[str, Any]:
    config = {key: args.values[key] for key in _CONFIG if args.values.get(key) not in (None, [])}
    if config.get("moe_token_dispatcher_type") == "flex":
        del config["moe_token_dispatcher_type"]
    if args.values.get("recompute_num_layers"):
        config["recompute_num_layers"] = 1  # a tiny stage may have no more
    if args.values.get("rlhf_type"):  # the setting is for its own loss, which is not the one run
        config.pop("calculate_per_token_loss", None)
    return config


def _left_out(args: _Args) -> list[str]:
    found = [key for key in _NOT_RUN if args.values.get(key)]
    found += ["optimizer"] * (args.values.get("optimizer") == "sgd")
    if args.values.get("moe_token_dispatcher_type") == "flex":
        found.append("moe_token_dispatcher_type")
    return [f"the job's {', '.join(found)}"] if found else []
