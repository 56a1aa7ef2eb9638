"""The saved figures, and what fails the benchmark. It imports no framework."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks import results
from stacks.deepspeed_releases import PATCHES, RELEASES

PACKAGES = ("torch", "deepspeed", "accelerate", "transformers")
_TOLERANCE = 1e-4
# These need Ulysses or sparse gradients, which the correctness benchmark has.
_NOT_TRIED = ("ulysses_", "sparse_", "muon_", "zero0_dummy_step", "zero3_fetch_padding")
"""No setting here has what these need, such as another optimizer than SGD."""


def result_name(release: str) -> str:
    return f"deepspeed/{release}"


def every_result() -> dict[str, results.Result]:
    found = {}
    for release in RELEASES:
        with contextlib.suppress(FileNotFoundError):
            found[release] = results.load(result_name(release))
    return found


def has_right_gradients(run: Mapping[str, Any]) -> bool:
    return "error" not in run and bool(run["gradient"] <= _TOLERANCE)


def is_right(run: Mapping[str, Any]) -> bool:
    return has_right_gradients(run) and bool(run["norm"] <= _TOLERANCE)


def problems(release: str, figures: Mapping[str, Any]) -> Iterator[str]:
    for words, found in figures["settings"].items():
        is_turned_down = "error" in found["on"] and "error" in found["off"]
        if not is_right(found["on"]) and not is_turned_down:
            yield f"{words} is wrong when patched: {found['on']}"
        elif is_right(found["off"]) and not found["identical"]:
            yield f"{words} was right, and the patches changed it"
    yield from figures["warnings"]
    is_turned_down = "error" in figures["settings"]["pipeline"]["on"]  # by 0.18.3 and 0.18.4
    for name, patch in PATCHES.items():
        is_tried = not name.startswith(_NOT_TRIED) and not (is_turned_down and "pipeline" in name)
        if is_tried and (name in figures["acted"]) != (release in patch.affected):
            acted = "acted" if name in figures["acted"] else "did not act"
            yield f"{name} declares {patch.affected}, and {acted}"
