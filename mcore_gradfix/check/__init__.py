"""Run one training step on one rank and on a layout, from the same weights, and compare.

Private. Its modules import the frameworks, so call `cpu.preload(*STACK)` first.
"""

MEGATRON = ("transformer_engine.pytorch", "megatron.core.optimizer")
STACK = (*MEGATRON, "peft", "mcore_bridge.model")
