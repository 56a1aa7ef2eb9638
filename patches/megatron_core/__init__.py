"""Faults in megatron-core."""

from mcore_gradfix.patching.releases import OLDEST_MEGATRON

OLDEST = OLDEST_MEGATRON
