"""Faults in megatron-core."""

from mcore_gradfix.frameworks.megatron.releases import OLDEST_MEGATRON

FRAMEWORK = "megatron"
OLDEST = OLDEST_MEGATRON
