"""Find the DeepSpeed config in its own file, accelerate's, or a swift command."""

import importlib.util
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import CheckError
from .command_line import ranks_of_the_job
from .files import parse_json, read_settings
from .swift_command import SwiftCommand

MAX_BYTES = 1_000_000
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_SWIFT_BATCH = 16  # samples, from which ms-swift works out the accumulation steps
_BATCH_SIZE = "per_device_train_batch_size"
_NOT_RUN = ("sequence_parallel_size", "zero_hpz_partition_size")
_SWIFT_FLAGS = (
    *("deepspeed", "deepspeed_autotp_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("bf16", "fp16", "torch_dtype", "optimizer", _BATCH_SIZE, *_NOT_RUN),
)


@dataclass(frozen=True)
class Source:
    name: str
    config: Mapping[str, Any]
    driver: str | None = None
    """`None` if the file does not tell."""
    autos: Mapping[str, Any] = field(default_factory=dict)
    """What the launcher puts in place of `"auto"`, by dotted name."""
    left_out: tuple[str, ...] = ()
    not_run: tuple[str, ...] = ()
    """The launcher's settings that change how gradients are reduced or applied."""


def from_file(name: str) -> Source:
    path = Path(name).expanduser()
    found = _read(path)
    if "distributed_type" in found or "deepspeed_config" in found:
        return _from_accelerate(found, path)
    return Source(name, found)


def _read(path: Path) -> dict[str, Any]:
    return read_settings(path, MAX_BYTES, _loads)


def _loads(content: bytes) -> Any:
    """As DeepSpeed does: comments and trailing commas pass, and a repeated key does not."""
    import hjson  # type: ignore[import-untyped]  # DeepSpeed requires it

    text = content.decode(json.detect_encoding(content), "replace")
    return hjson.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r:.60} twice")
        found[key] = value
    return found


def _precision(name: object) -> dict[str, bool]:
    chosen = _DTYPES.get(str(name).lower().removeprefix("torch."))
    return {f"{section}.enabled": section == chosen for section in ("bf16", "fp16")}


def _from_accelerate(found: Mapping[str, Any], path: Path) -> Source:
    shown, own = repr(str(path)), found.get("deepspeed_config")
    kind = str(found.get("distributed_type", "DEEPSPEED"))
    if kind.upper() != "DEEPSPEED" or not isinstance(own, dict):
        raise CheckError(
            f"{shown} is accelerate's config, but does not set distributed_type: DEEPSPEED and "
            "a deepspeed_config"
        )
    precision = _precision(found["mixed_precision"]) if "mixed_precision" in found else {}
    sizes = found.get("parallelism_config")
    not_run = tuple(
        str(name)
        for name, size in (sizes.items() if isinstance(sizes, dict) else ())
        if str(name).endswith(("sp_size", "cp_size", "tp_size")) and size not in (1, None)
    )
    if file := own.get("deepspeed_config_file"):
        # accelerate looks in the working folder. A copy of both files may have been put elsewhere.
        places = [Path(str(file)).expanduser(), path.parent / str(file)]
        config = _read(next(filter(os.path.exists, places), places[0]))
        return Source(str(path), config, "accelerate", precision, not_run=not_run)
    zero = {"stage": own.get("zero_stage", 2)}
    for part in ("optimizer", "param"):
        zero[f"offload_{part}"] = {"device": own.get(f"offload_{part}_device") or "none"}
    config = {
        "zero_optimization": zero,
        **{section: {"enabled": "auto"} for section in ("bf16", "fp16")},
    }
    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        config[name] = "auto" if own.get(name) in (None, "none") else own[name]
    return Source(str(path), config, "accelerate", precision, not_run=not_run)


def from_swift(command: SwiftCommand) -> Source:
    flags = command.values_of(*_SWIFT_FLAGS)
    name, config = _swift_config(flags["deepspeed"])
    if size := flags.get("deepspeed_autotp_size"):
        config = {
            **config,
            "tensor_parallel": {"autotp_size": _number(size, "deepspeed_autotp_size")},
        }
    autos: dict[str, Any] = {"gradient_accumulation_steps": _swift_accumulation(flags, command)}
    if flags.get("max_grad_norm") is not None:
        autos["gradient_clipping"] = _number(flags["max_grad_norm"], "max_grad_norm")
    asked = [each for each in ("bf16", "fp16") if str(flags.get(each)).lower() in ("true", "1")]
    if dtype := next(iter(asked), flags.get("torch_dtype")):
        # With fp32 weights, ms-swift trains in fp16.
        autos |= _precision(dtype if "16" in str(dtype) else "fp16")
    own = "ms-swift's own trainer, model and data: Trainer, which it extends, ran in their place"
    not_run = [f"--{size}" for size in _NOT_RUN if _number(flags.get(size) or 1, size) > 1]
    not_run += ["--optimizer muon"] * ("muon" in str(flags.get("optimizer")))
    title = f"swift {command.pipeline} --deepspeed {name}"
    return Source(title, config, "trainer", autos, (own,), tuple(not_run))


def _swift_config(given: object) -> tuple[str, Mapping[str, Any]]:
    if isinstance(given, dict):
        return "{...}", given
    if not isinstance(given, str):
        raise CheckError("--deepspeed needs a value, such as zero2 or the path of a config")
    if given.lstrip().startswith("{"):
        return "{...}", parse_json(os.fsencode(given), "the value of --deepspeed", _loads)
    if given.startswith("zero") and given.isidentifier() and not os.path.isfile(given):
        if (swift := importlib.util.find_spec("swift")) is None or swift.origin is None:
            raise CheckError(f"{given!r:.60} is a config of ms-swift, which is not installed")
        if presets := sorted(Path(swift.origin).parent.glob(f"**/*config/{given}.json")):
            return given, _read(presets[0])
    return given, _read(Path(given).expanduser())


def _swift_accumulation(flags: Mapping[str, Any], command: SwiftCommand) -> float:
    if (steps := flags.get("gradient_accumulation_steps")) is not None:
        return _number(steps, "gradient_accumulation_steps")
    size = _number(flags[_BATCH_SIZE] or 1, _BATCH_SIZE)
    samples = max(1, size) * (ranks_of_the_job({**os.environ, **command.variables}) or 1)
    return math.ceil(_SWIFT_BATCH / samples)


def _number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or value is True:
        raise CheckError(f"{name} must be a number, not {value!r:.60}")
    return int(number) if number.is_integer() else number
