"""Every release of DeepSpeed from 0.14.2, and the settings that are tried on each.

Reading this imports no framework.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

from mcore_gradfix.patches import discover

from . import VENV

_LAST_OF_EACH_SERIES = {14: 5, 15: 4, 16: 9, 17: 6, 18: 9, 19: 9, 20: 4}
_FIRST = {14: 2, 20: 2}  # 0.20.0 and 0.20.1 are not on PyPI
RELEASES = tuple(
    f"0.{minor}.{micro}"
    for minor, last in _LAST_OF_EACH_SERIES.items()
    for micro in range(_FIRST.get(minor, 0), last + 1)
)
_ENDS_INSIDE_A_RANGE = (
    "0.15.1",
    "0.15.2",
    "0.18.4",
    "0.18.5",
    "0.19.2",
    "0.19.3",
    "0.19.7",
    "0.19.8",
)
"""Where one of the faults that a patch mends comes or goes."""
PATCHES = {patch.name: patch for patch in discover() if patch.package == "deepspeed"}


class Setting(NamedTuple):
    title: str
    words: str
    """A job of `rigs.accumulation`."""


COMMON = (
    Setting("ZeRO-0, bf16", "bf16 logits trainer"),
    Setting("ZeRO-0, fp16", "fp16 fused logits trainer"),
    Setting("ZeRO-1", "zero1 bf16 logits trainer"),
    Setting("ZeRO-1, fp32 sum", "zero1 bf16 fp32sum logits trainer"),
    Setting("ZeRO-2", "zero2 bf16 logits trainer"),
    Setting("ZeRO-2, offload", "zero2 offload bf16 logits trainer"),
    Setting("ZeRO-3", "zero3 bf16 logits trainer"),
    Setting("ZeRO-1, accelerate", "zero1 bf16 logits accelerate"),
    Setting("ZeRO-3, own loop", "zero3 bf16 logits"),
)
"""With accumulation and a model like transformers', under `Trainer` unless the title says not."""

OTHERS = (
    Setting("ZeRO-2, several `backward` calls before one `step`", "zero2 several"),
    Setting("ZeRO-3, two forward passes and then two `backward` calls", "zero3 twice"),
    Setting("ZeRO-3, `loss.backward()` on a model with loss and logits", "zero3 logits direct"),
    Setting("ZeRO-3, a loss term that is not from the engine's output", "zero3 penalty"),
    Setting("ZeRO-1, `overlap_comm`, unused parameters", "zero1 overlap unused"),
    Setting("ZeRO-2, offload, unused parameters", "zero2 offload unused"),
    Setting("ZeRO-3, unused parameters", "zero3 unused"),
    Setting("ZeRO-1, fp16 with an fp32 sum", "zero1 fp16 fp32sum"),
    Setting("ZeRO-1, fp16 with an fp32 sum, two `backward` calls", "zero1 fp16 fp32sum twice"),
    Setting(
        "ZeRO-1, bf16 with an fp32 sum, ranks use different parameters", "zero1 bf16 fp32sum uneven"
    ),
    Setting("ZeRO-1, ranks use different parameters of one size", "zero1 either"),
    Setting("ZeRO-3, fp16, the step in which the loss scale doubles", "zero3 fp16 growing"),
    Setting("ZeRO-3, `torch_autocast` in fp16", "zero3 autocast"),
    Setting("The pipeline engine, ZeRO-1", "zero1 pipeline"),
    Setting("The pipeline engine, ZeRO-0 in fp32", "pipeline"),
    Setting("MoE, ZeRO-0 in fp32", "moe"),
    Setting("MoE, ZeRO-0 in fp16", "moe fp16"),
    Setting("MoE, ZeRO-0, several `backward` calls before one `step`", "moe several"),
    Setting("MoE, ZeRO-1", "zero1 moe"),
    Setting("MoE, ZeRO-1 without `contiguous_gradients`", "zero1 moe scattered"),
    Setting("AutoTP, Qwen3", "zero1 autotp prescaled"),
)
"""With accumulation and clipping, in the job's own loop."""


def edges() -> list[str]:
    """The releases on both sides of each end of a patch's range."""
    ends = {RELEASES[0], RELEASES[-1], *_ENDS_INSIDE_A_RANGE}
    for pair in itertools.pairwise(RELEASES):
        if any((pair[0] in p.affected) != (pair[1] in p.affected) for p in PATCHES.values()):
            ends.update(pair)
    return [release for release in RELEASES if release in ends]


def folder_of(release: str) -> Path:
    return VENV / "releases" / f"deepspeed-{release}"
