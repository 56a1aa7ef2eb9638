"""Name the cause of a failure whose own error does not.

These are asked only after a failure, so none can refuse a job that a later release runs.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from packaging.version import Version

from ....harness.layout import Layout
from ....patching.introspection import installed_version
from ...errors import CheckError, UnreadableConfig
from ...inputs import fields as f
from ...runs import RunCrashed

_GEMMA_4 = ("gemma4", "gemma4_unified")
_WITH_A_WINDOW = (*_GEMMA_4, "gpt_oss", "muse_glimmer")
_OLDEST_MEGATRON = {
    "deepseek_v32": "0.19",
    "glm_moe_dsa": "0.19",
    "nemotron_h": "0.18",
    "deepseek_v4": "0.21",
}


@contextlib.contextmanager
def naming_the_cause(
    config: f.Fields, layout: Layout, job: Mapping[str, Any], backend: str = "mcore-bridge"
) -> Iterator[None]:
    """`job` has the settings under ms-swift's names."""
    try:
        yield
    except (RunCrashed, UnreadableConfig) as error:
        is_of_the_layout = isinstance(error, RunCrashed) and error.ranks > 1
        if is_of_the_layout:
            cause = _in_the_layout(config, layout, job)
        else:
            cause = in_the_stack(config, backend)
        if cause is None:
            raise
        raise CheckError(f"{cause}; {error.message}", error.details) from None


def in_the_stack(config: f.Fields, backend: str = "mcore-bridge") -> str | None:
    from transformers import CONFIG_MAPPING

    kind = config["model_type"]
    packages = ("megatron-core", "mcore-bridge", "transformers")
    megatron, bridge, transformers = map(installed_version, packages)
    if kind not in CONFIG_MAPPING and "auto_map" not in config:
        return f"transformers {transformers} does not know {kind!r:.60}: try a newer transformers"
    if backend != "mcore-bridge":
        return None
    if kind in _GEMMA_4 and _is_before(bridge, "1.8") and not _is_before(transformers, "5.13"):
        return (
            f"mcore-bridge {bridge} cannot read Gemma 4's config on transformers {transformers}: "
            "use mcore-bridge 1.8, or transformers 5.12"
        )
    if _is_before(megatron, oldest := _OLDEST_MEGATRON.get(kind, "0")):
        return f"{kind} needs a newer megatron-core than {megatron}: {oldest} or later"
    if kind == "deepseek_v4" and _is_before(bridge, "1.8"):
        return f"{kind} needs a newer mcore-bridge than {bridge}: 1.8 or later"
    return None


def _in_the_layout(config: f.Fields, layout: Layout, job: Mapping[str, Any]) -> str | None:
    text = f.language_side(config)
    kinds = {config["model_type"], text.get("model_type")}
    if layout.tp > 1 and not layout.sp and f.sizes(text, *f.EXPERTS, "kv_lora_rank"):
        return (
            "at TP above 1, experts and latent attention need sequence parallelism "
            "(--sp, or --sequence_parallel true)"
        )
    if layout.cp > 1 and kinds & {*_WITH_A_WINDOW} and job.get("cp_comm_type") != "a2a":
        return "under CP, sliding windows and attention sinks need --cp_comm_type a2a"
    is_tied = text.get("tie_word_embeddings") or config.get("tie_word_embeddings")
    if layout.pp > 1 and is_tied and job.get("mtp_num_layers") and job.get("overlap_grad_reduce"):
        return (
            "with tied embeddings and MTP, the last stage has an output weight that gets no "
            "gradient, so the job fails in its second step unless overlap_grad_reduce is off"
        )
    return None


def _is_before(installed: str | None, release: str) -> bool:
    return installed is not None and Version(installed).release < Version(release).release
