"""Plan the check of an architecture that a backend builds."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....compare.rows import Row, fold
from ....harness.against_transformers import measure_megatron, save_step_of_transformers
from ....harness.attribution import leaving_out_each
from ....harness.batches import Batches
from ....harness.layout import Layout
from ...errors import CheckError, UnreadableConfig, first_line
from ...experiment import Progress
from ...inputs.fields import Fields, for_each_layer
from ...options import fallbacks, given_for, settings
from ...results import Description, UnjudgedSetting, Wording
from ...runs import alone
from ..megatron import in_a_few_words, unjudged
from ..megatron.causes import naming_the_cause
from . import backends
from .architecture import Backend
from .options import ModelOptions
from .step import OwnStep

_SWIFT_DEFAULTS = {"calculate_per_token_loss": True, "recompute_modules": ["core_attn"]}
_NO_DROPOUT = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
_PRECISION = ("bf16", "fp16", "params_dtype")


@contextlib.contextmanager
def plan(
    model: str,
    file: Fields,
    layout: Layout,
    options: ModelOptions,
    folder: Path,
    progress: Progress,
) -> Iterator[OwnStep]:
    name = str(options.backend)
    backend: Backend = importlib.import_module(f".{name.replace('-', '_')}", backends.__name__)
    if name == "mcore-bridge" and options.device == "cpu" and unjudged.has_a_fault_in_loading(file):
        options = dataclasses.replace(options, against="transformers")
    given = {**given_for("config", options), **options.config}
    if taken := sorted(given.keys() & {*layout.config, *_NO_DROPOUT, *_PRECISION}):
        raise CheckError(
            f"{', '.join(taken)} cannot be set in the Megatron config: a check has its own "
            "arguments for the layout and for bf16, and runs without dropout"
        )

    asked = {**given, "overlap_grad_reduce": options.overlap_grad_reduce}
    with naming_the_cause(file, layout, asked, name):
        tiny = backend.architecture(model, file, layout, options, folder)
        converted = _converted(backend, name, tiny.hf_config)
    if unknown := sorted(given.keys() - backend.settable(tiny.hf_config, given)):
        raise CheckError(f"the Megatron config has no field {', '.join(map(repr, unknown))}")
    usual = {**_SWIFT_DEFAULTS, **fallbacks(options, converted)}
    if converted.get("experimental_attention_variant") == "dsv4_hybrid":
        usual["recompute_granularity"] = None  # Megatron cannot recompute this attention
        options = _unpacked(options)
    config = usual | given
    config |= _for_few_layers(config, converted["num_layers"])
    overrides = {**config, **_NO_DROPOUT, "bf16": options.bf16}
    batches = Batches(converted["padded_vocab_size"], options.packed, layout)
    job = backend.job(tiny.hf_config, options, batches, **overrides)
    with naming_the_cause(tiny.config, layout, asked, name):
        rows: tuple[Row, ...] = ()
        if options.against:
            progress("transformers")
            rows = _against_transformers(backend, tiny.hf_config, batches, options, folder)
        about = Description(
            model=model,
            model_type=file["model_type"],
            layout=layout,
            settings={**settings(options), "config": config},
            wording=Wording(in_a_few_words(options.lora, options.packed, options.bf16)),
            against_transformers=rows,
            shrunk=tiny.shrunk,
            left_out=(*_left_out(options), *tiny.left_out, *options.left_out),
            unjudged=(*options.unjudged, *_unjudged(file, layout, options, converted)),
        )
        yield OwnStep(job, about, options, backend.PACKAGES)


def _unpacked(options: ModelOptions) -> ModelOptions:
    why = ["packed batches, for which this attention has only a GPU kernel"] * options.packed
    return dataclasses.replace(options, packed=False, left_out=(*options.left_out, *why))


def _for_few_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    new: dict[str, Any] = {}
    if config.get("recompute_granularity") == "full":
        method = config.get("recompute_method") or "uniform"
        new |= {"recompute_method": method, "recompute_num_layers": 1}
    if isinstance(kinds := config.get("cp_comm_type"), list) and kinds:
        new["cp_comm_type"] = for_each_layer(kinds, layers)
    return new


def _against_transformers(
    backend: Backend, hf_config: Any, batches: Batches, options: ModelOptions, folder: Path
) -> tuple[Row, ...]:
    job = backend.job(hf_config, None, batches, attention_dropout=0.0)
    save = functools.partial(save_step_of_transformers, hf_config, batches, folder)
    loss = alone("the run in transformers", save, options)
    work = functools.partial(measure_megatron, job, loss, folder, backend.load_weights)
    measure = functools.partial(alone, "the run from transformers' weights", work, options)
    (patched, statuses), (unpatched, _) = measure(options.patches), measure(None)
    is_affected = any(patched[name].ok and not found.ok for name, found in unpatched.items())
    others = leaving_out_each(statuses, options.patches) if is_affected else {}
    without = {patch: measure(patches)[0] for patch, patches in others.items()}
    return tuple(fold(unpatched, patched, without).values())


def _converted(backend: Backend, name: str, hf_config: Any) -> dict[str, Any]:
    try:
        return backend.megatron_fields(hf_config)
    except Exception as error:  # a missing field can raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UnreadableConfig(f"{name} cannot read the config: {cause:.200}") from error


def _left_out(options: ModelOptions) -> list[str]:
    conditions = {
        "dropout": True,
        "bf16 and fp16": not options.bf16,
        "the uneven split of layers among pipeline stages": options.edge_stages != (),
        "against transformers: LoRA, auxiliary losses, MTP and bf16": options.against,
    }
    return [what for what, holds in conditions.items() if holds]


def _unjudged(
    file: Fields, layout: Layout, options: ModelOptions, converted: dict[str, Any]
) -> Iterator[UnjudgedSetting]:
    if options.bf16 and any(converted.get(k) for k in ("num_moe_experts", "dsa_indexer_topk")):
        yield unjudged.TOP_K_IN_BF16
    if options.backend == "mcore-bridge":
        yield from unjudged.of_the_machine(bool(options.lora), options.device)
        if not options.against and unjudged.has_a_fault_in_loading(file):
            yield UnjudgedSetting("loading a checkpoint", "check it again without --device")
    # ms-swift freezes a tower unless it is told otherwise, and Megatron-Bridge trains it.
    elif layout.sp and file["model_type"].startswith(("qwen3_vl", "qwen3_omni")):
        yield UnjudgedSetting("the vision tower, if your job trains or adapts it")
