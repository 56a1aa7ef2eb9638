"""How a job is spread over ranks."""

import itertools
from dataclasses import dataclass
from typing import Any

from . import accelerator, mindspeed


@dataclass(frozen=True)
class Layout:
    """The size of each parallel axis. The defaults are ms-swift's."""

    tp: int = 1
    sp: bool = False
    ep: int = 1
    dp: int = 1
    cp: int = 1
    etp: int = 1
    pp: int = 1
    vpp: int = 1

    def __str__(self) -> str:
        others = (f"{axis}={size}" for axis, size in self.axes.items() if size > 1 and axis != "TP")
        return " ".join((f"TP={self.tp}{'+SP' if self.sp else ''}", *others))

    @property
    def axes(self) -> dict[str, int]:
        names = ("tp", "ep", "etp", "dp", "cp", "pp", "vpp")
        return {name.upper(): getattr(self, name) for name in names}

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def _sizes(self) -> dict[str, int | None]:
        return {
            "tensor_model_parallel_size": self.tp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.etp,
            "pipeline_model_parallel_size": self.pp,
            "virtual_pipeline_model_parallel_size": self.vpp if self.vpp > 1 else None,
        }

    @property
    def config(self) -> dict[str, Any]:
        """The fields of a `TransformerConfig` that describe this layout."""
        return {**self._sizes, "sequence_parallel": self.sp}

    def initialize(self) -> None:
        """Set up Megatron's process groups and random state on this rank. A check does it."""
        from megatron.core import parallel_state, tensor_parallel

        parallel_state.initialize_model_parallel(**self._sizes, create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        if accelerator.in_use() == "npu":
            mindspeed.repatch(self.config)

    def stages(self) -> list[dict[str, Any]]:
        """`pre_process`, `post_process` and `vp_stage` for each model chunk of this rank."""
        from megatron.core import parallel_state

        rank = parallel_state.get_pipeline_model_parallel_rank()
        return [
            {
                "pre_process": (rank, chunk) == (0, 0),
                "post_process": (rank, chunk) == (self.pp - 1, self.vpp - 1),
                "vp_stage": chunk if self.vpp > 1 else None,
            }
            for chunk in range(self.vpp)
        ]


def places(layout: Layout) -> list[dict[str, int]]:
    """Each global rank's place on the axes, in Megatron's default order: TP varies fastest."""
    ranges = map(range, (layout.pp, layout.dp, layout.cp, layout.tp))
    return [{"TP": t, "CP": c, "DP": d, "PP": p} for p, d, c, t in itertools.product(*ranges)]
