"""How a job is spread over ranks."""

from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state, tensor_parallel


@dataclass(frozen=True)
class Layout:
    """The defaults are ms-swift's."""

    tp: int = 1
    sp: bool = False
    ep: int = 1
    dp: int = 1
    cp: int = 1
    etp: int = 1

    def __str__(self) -> str:
        sizes = {"EP": self.ep, "ETP": self.etp, "DP": self.dp, "CP": self.cp}
        others = (f"{axis}={size}" for axis, size in sizes.items() if size > 1)
        return " ".join((f"TP={self.tp}{'+SP' if self.sp else ''}", *others))

    @property
    def world_size(self) -> int:
        return self.tp * self.dp * self.cp

    @property
    def _sizes(self) -> dict[str, int]:
        return {
            "tensor_model_parallel_size": self.tp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.etp,
        }

    @property
    def config(self) -> dict[str, Any]:
        """The fields of a `TransformerConfig` that describe this layout."""
        return {**self._sizes, "sequence_parallel": self.sp}

    def initialize(self) -> None:
        """Set up Megatron's process groups and random state on this rank."""
        parallel_state.initialize_model_parallel(**self._sizes, create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
