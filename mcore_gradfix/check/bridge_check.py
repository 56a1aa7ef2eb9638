"""Check an architecture that a backend builds. The CPU stack has to be installed."""

import dataclasses
import functools
import importlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from .. import PatchStatus
from ..compare.rows import Measures, Row, fold
from ..harness.against_transformers import measure_megatron, save_step_of_transformers
from ..harness.attribution import leaving_out_each
from ..harness.batches import Batches
from ..harness.layout import Layout
from ..harness.runs import Patches, run_patched
from ..patching.introspection import installed_version
from . import backends, unjudged
from .backends import Backend
from .causes import naming_the_cause
from .configs.fields import Fields, for_each_layer
from .declaration import fallbacks, given_for, settings
from .errors import CheckError, UnreadableConfig, first_line
from .experiment import Experiment, Progress
from .options import Options
from .own_step import OwnStep
from .report import Report
from .runs import explaining

_SWIFT_DEFAULTS = {"calculate_per_token_loss": True, "recompute_modules": ["core_attn"]}
_NO_DROPOUT = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
_PRECISION = ("bf16", "fp16", "params_dtype")


def check(model: str, file: Fields, layout: Layout, options: Options, progress: Progress) -> Report:
    name = str(options.backend)
    backend = cast(
        Backend, importlib.import_module(f".{name.replace('-', '_')}", backends.__name__)
    )
    if name == "mcore-bridge" and options.device == "cpu" and unjudged.has_a_fault_in_loading(file):
        options = dataclasses.replace(options, against="transformers")
    given = {**given_for("config", options), **options.config}
    if taken := sorted(given.keys() & {*layout.config, *_NO_DROPOUT, *_PRECISION}):
        raise CheckError(
            f"{', '.join(taken)} cannot be set in the Megatron config: a check has its own "
            "arguments for the layout and for bf16, and runs without dropout"
        )

    asked = {**given, "overlap_grad_reduce": options.overlap_grad_reduce}
    with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
        with naming_the_cause(file, layout, asked, name):
            tiny = backend.architecture(model, file, layout, options, Path(folder))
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
                rows = _against_transformers(
                    backend, tiny.hf_config, batches, options, Path(folder)
                )
            report = Experiment(OwnStep(job, layout, options), layout, options, progress).report(
                model,
                model_type=file["model_type"],
                settings={**settings(options), "config": config},
                against_transformers=rows,
                shrunk=tiny.shrunk,
                left_out=(*_left_out(options), *tiny.left_out, *options.left_out),
                unjudged=(*options.unjudged, *_unjudged(file, layout, options, converted)),
            )
    return dataclasses.replace(report, versions=_with_the_backend(report.versions, name))


def _with_the_backend(versions: Mapping[str, str], name: str) -> dict[str, str]:
    """Megatron-Bridge has adapters of its own, so PEFT plays no part either."""
    if name == "mcore-bridge":
        return dict(versions)
    used = {each: v for each, v in versions.items() if each not in ("mcore-bridge", "peft")}
    return used | {name: str(installed_version(name))}


def _unpacked(options: Options) -> Options:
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
    backend: Backend, hf_config: Any, batches: Batches, options: Options, folder: Path
) -> tuple[Row, ...]:
    job = backend.job(hf_config, None, batches, attention_dropout=0.0)
    with explaining("the run in transformers", 1, options) as limits:
        save = functools.partial(save_step_of_transformers, hf_config, batches, folder)
        (loss,) = run_patched(save, 1, None, **limits)

    def measure(patches: Patches) -> tuple[Measures, list[PatchStatus]]:
        with explaining("the run from transformers' weights", 1, options) as limits:
            work = functools.partial(measure_megatron, job, loss, folder, backend.load_weights)
            return run_patched(work, 1, patches, **limits)[0]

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


def _left_out(options: Options) -> list[str]:
    conditions = {
        "dropout": True,
        "bf16 and fp16": not options.bf16,
        "the uneven split of layers among pipeline stages": options.edge_stages != (),
        "against transformers: LoRA, auxiliary losses, MTP and bf16": options.against,
    }
    return [what for what, holds in conditions.items() if holds]


def _unjudged(
    file: Fields, layout: Layout, options: Options, converted: dict[str, Any]
) -> Iterator[unjudged.Unjudged]:
    if options.bf16 and any(converted.get(k) for k in ("num_moe_experts", "dsa_indexer_topk")):
        yield unjudged.Unjudged("top-k choices, which bf16 rounding would flip", unjudged.IN_FP32)
    if options.backend == "mcore-bridge":
        yield from unjudged.of_the_machine(bool(options.lora), options.device)
        if not options.against and unjudged.has_a_fault_in_loading(file):
            yield unjudged.Unjudged("loading a checkpoint", "check it again without --device")
    # ms-swift freezes a tower unless it is told otherwise, and Megatron-Bridge trains it.
    elif layout.sp and file["model_type"].startswith(("qwen3_vl", "qwen3_omni")):
        yield unjudged.Unjudged("the vision tower, if your job trains or adapts it")
