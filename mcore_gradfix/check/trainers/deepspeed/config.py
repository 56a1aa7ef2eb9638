"""Turn a DeepSpeed config into one for a tiny job that takes the same paths through the engine.

Only the sections that decide how gradients are scaled, summed and reduced are passed on. So no
tracker starts, and nothing is written to the paths in the config.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import CheckError
from ...inputs.deepspeed_config import Source
from ...results import Change

MAX_MICRO_BATCHES = 4
_AUTOS = {
    "bf16.enabled": True,
    "fp16.enabled": False,
    "gradient_accumulation_steps": MAX_MICRO_BATCHES,
    "gradient_clipping": 1.0,
    "zero_optimization.stage": 2,
}
_PASSED_ON = (
    *("zero_optimization", "fp16", "bf16", "torch_autocast", "data_types", "tensor_parallel"),
    *("communication_data_type", "prescale_gradients", "gradient_predivide_factor"),
    "managed_gradient_accumulation",
)
_READ_HERE = (
    *("gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu"),
    *("gradient_clipping", "optimizer"),
)
_NO_BEARING = (
    *("scheduler", "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "checkpoint", "aio"),
    *("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "comms_logger"),
    *(
        "activation_checkpointing",
        "autotuning",
        "elasticity",
        "nebula",
        "monitor_config",
        "dataloader_drop_last",
    ),
)
_NEED_A_GPU = (
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"),
    *("zeropp_loco_param", "zenflow", "reflow", "mics_hierarchical_params_gather"),
)
_GROUP_SIZES = ("zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size")
_WITH_THEIR_OWN_REDUCTION = ("onebitadam", "onebitlamb", "zerooneadam")
_OF_THE_RULE = tuple(f"optimizer.params.{each}" for each in ("momentum", "eps", "weight_decay"))
_LARGEST = {
    # So that the tiny model has several buckets, and weights that ZeRO-3 has to gather.
    "zero_optimization.reduce_bucket_size": 100,
    "zero_optimization.stage3_param_persistence_threshold": 0,
    # So that no step is skipped for an overflow.
    "fp16.initial_scale_power": 6,
    "fp16.loss_scale": 64,
    # So that a dynamic scale grows.
    "fp16.loss_scale_window": 1,
}


class TinyConfig:
    """`overrides` are values by dotted name, which hold over the source's."""

    def __init__(self, source: Source, overrides: Mapping[str, Any]) -> None:
        self._name, self._fields = source.name, copy.deepcopy({**source.config})
        if not self._fields.keys() & {*_PASSED_ON, *_READ_HERE, "bfloat16"}:
            raise CheckError(f"{source.name!r} has none of the keys of a DeepSpeed config")
        self.changed: list[Change] = []
        self.left_out = [*source.left_out]
        self.not_run = [*source.not_run]
        """Settings that change how gradients are reduced or applied."""
        if "bfloat16" in self._fields:  # its older name
            self._fields.setdefault("bf16", self._fields.pop("bfloat16"))
        self.has_autos = any(value == "auto" for _, value in _leaves(self._fields))
        for name, value in overrides.items():
            self._set(name, value)
        self._launchers_steps = source.autos.get("gradient_accumulation_steps")
        self._fill_autos(source.autos)
        self._validate()
        self.micro_batches = self._micro_batches()
        self._shrink()

    @property
    def passed_on(self) -> dict[str, Any]:
        return {name: self._fields[name] for name in _PASSED_ON if name in self._fields}

    @property
    def offloads(self) -> bool:
        zero = "zero_optimization"
        return bool(self.get(f"{zero}.offload_optimizer.device") or self.get(f"{zero}.cpu_offload"))

    @property
    def sharded_in_groups(self) -> list[str]:
        """The settings of ZeRO++ and MiCS that are on. Two groups take four ranks."""
        return [name for name in _GROUP_SIZES if (self.get(name) or 0) > 1]

    @property
    def is_fused(self) -> bool:
        """Whether DeepSpeed would build FusedAdam."""
        is_adam = str(self.get("optimizer.type")).lower() in ("adam", "adamw", "fusedadam")
        return is_adam and not self.get("optimizer.params.torch_adam") and not self.offloads

    def get(self, dotted: str) -> Any:
        section, name = self._section_of(dotted)
        return section.get(name)

    def _section_of(self, dotted: str, create: bool = False) -> tuple[dict[str, Any], str]:
        *path, name = dotted.split(".")
        section = self._fields
        for key in path:
            if create and section.get(key) is None:
                section[key] = {}
            if not isinstance(found := section.get(key), dict | None):
                raise self._bad(key, "an object", found)
            section = {} if found is None else found
        return section, name

    def _set(self, dotted: str, value: Any) -> None:
        section, name = self._section_of(dotted, create=True)
        section[name] = value

    def _change(self, dotted: str, value: Any) -> None:
        self.changed.append(Change(dotted, self.get(dotted), value))
        self._set(dotted, value)

    def _remove(self, dotted: str) -> Any:
        section, name = self._section_of(dotted)
        return section.pop(name, None)

    def _bad(self, name: str, wanted: str, value: Any) -> CheckError:
        return CheckError(f"{name} in {self._name!r} must be {wanted}, not {value!r:.60}")

    def _fill_autos(self, given: Mapping[str, Any]) -> None:
        autos = {**_AUTOS, **given}
        if self.get("fp16.enabled") is True or self.get("bf16.enabled") is None:
            autos["bf16.enabled"] = False
            autos["fp16.enabled"] = given.get("fp16.enabled", True)
        for name in [name for name, value in _leaves(self._fields) if value == "auto"]:
            if name in autos:
                self._change(name, autos[name])
            else:
                self._remove(name)
        precisions = ("bf16.enabled", "fp16.enabled")
        for name in (each for each in precisions if given.get(each) and self.get(each) is None):
            if not any(map(self.get, precisions)):  # accelerate adds the section
                self._change(name, True)

    def _validate(self) -> None:
        for name in ("fp16.enabled", "bf16.enabled", "torch_autocast.enabled"):
            if not isinstance(value := self.get(name), bool | None):
                raise self._bad(name, 'true, false or "auto"', value)
        if self.get("fp16.enabled") and self.get("bf16.enabled"):
            raise CheckError(f"{self._name!r} enables both fp16 and bf16")
        stage = self.get("zero_optimization.stage")
        if stage is not None and (stage not in range(4) or isinstance(stage, bool)):
            raise self._bad("zero_optimization.stage", "0, 1, 2 or 3", stage)
        for name in (*_READ_HERE[:-1], *_LARGEST, *_OF_THE_RULE, "tensor_parallel.autotp_size"):
            value = self.get(name)
            if value is not None and not _is_below(1e300, value):
                raise self._bad(name, 'a number from 0 up, or "auto"', value)
        for name in (each for each in _GROUP_SIZES if not isinstance(self.get(each), int | None)):
            raise self._bad(name, "a whole number", self.get(name))
        betas = self.get(name := "optimizer.params.betas")
        is_a_pair = isinstance(betas, list) and len(betas) == 2
        if betas is not None and not (is_a_pair and all(_is_below(1, each) for each in betas)):
            raise self._bad(name, 'two numbers from 0 to under 1, or "auto"', betas)

    def _micro_batches(self) -> int:
        name = "gradient_accumulation_steps"
        whole, micro = map(self.get, ("train_batch_size", "train_micro_batch_size_per_gpu"))
        if (steps := self.get(name)) is None and (steps := self._launchers_steps) is None:
            # With both sizes it depends on the number of ranks, which the config does not give.
            steps = (
                MAX_MICRO_BATCHES if (whole and micro and whole > micro) or self.has_autos else 1
            )
        if steps < 1 or steps != int(steps):
            raise self._bad(name, "a whole number from 1 up", steps)
        if (tiny := min(int(steps), MAX_MICRO_BATCHES)) != (self.get(name) or 1):
            self._change(name, tiny)
        return tiny

    def _shrink(self) -> None:
        for name, largest in _LARGEST.items():
            is_scale = name.startswith("fp16.")
            if not is_scale or (self.get("fp16.enabled") and self.get(name) != 0):
                value = self.get(name)
                if value is not None or name != "fp16.loss_scale":
                    self._set(name, largest if value is None else min(value, largest))
        for part in ("optimizer", "param"):
            device = self.get(f"{(name := f'zero_optimization.offload_{part}')}.device")
            section, usual = self._remove(name) or {}, {"ratio": 1, "super_offload": False}
            others = {key for key, value in usual.items() if section.get(key, value) != value}
            self.not_run += [f"{name}.{key}" for key in sorted(others)]
            if device not in (None, "none"):
                self._set(f"{name}.device", device)
            if device == "nvme":
                self._change(f"{name}.device", "cpu")
        for name in (f"zero_optimization.{each}" for each in _NEED_A_GPU):
            if (value := self._remove(name)) and (value is True or value not in (1, -1)):
                self.not_run.append(name)
        for name in (each for each in self.sharded_in_groups if self.get(each) > 2):
            self._change(name, 2)
        if (self.get("tensor_parallel.autotp_size") or 0) > 2:
            self._change("tensor_parallel.autotp_size", 2)
            self._remove("tensor_parallel.tp.tp_size")
        for name in sorted(
            map(str, self._fields.keys() - {*_PASSED_ON, *_READ_HERE, *_NO_BEARING})
        ):
            self.not_run += [name] * _is_on(name, self._fields[name])
        if (rule := str(self.get("optimizer.type"))).lower() in _WITH_THEIR_OWN_REDUCTION:
            self.not_run.append(f"the optimizer {rule}")
        self.not_run += ["per_head_muon"] * bool(self.get("optimizer.params.per_head_muon"))


def _is_below(limit: float, value: Any) -> bool:
    return type(value) in (int, float) and bool(0 <= value < limit)


def _is_on(name: str, value: Any) -> bool:
    """Of a setting that we do not know. People write comments as keys too."""
    if isinstance(value, dict):
        return bool(value.get("enabled", any(value.values())))
    is_size_one = name.endswith("_size") and value == 1
    return bool(value) and not is_size_one and name[:1].isalpha()


def _leaves(fields: Mapping[str, Any], depth: int = 3) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and depth > 1:
            yield from ((f"{key}.{name}", leaf) for name, leaf in _leaves(value, depth - 1))
        else:
            yield str(key), value
