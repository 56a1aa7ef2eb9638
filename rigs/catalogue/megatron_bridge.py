"""Cases on NVIDIA's Megatron-Bridge."""

from ..cases import Case

CASES: tuple[Case, ...] = ()
