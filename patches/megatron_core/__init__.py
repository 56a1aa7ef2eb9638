"""Faults in megatron-core."""

from mcore_gradfix.frameworks.megatron.releases import OLDEST_MEGATRON

OLDEST = OLDEST_MEGATRON
