"""Build a model, take a step and collect its gradients, on forked ranks.

`layout`, `output` and `runs` import no framework. Before any other module, call
`cpu.preload(*STACK)`, or `cpu.preload(*MEGATRON)` to do without mcore-bridge.
"""

MEGATRON = ("transformer_engine.pytorch", "megatron.core.optimizer")
STACK = (*MEGATRON, "peft", "mcore_bridge.model")
MEGATRON_BRIDGE = (
    *MEGATRON,
    *(f"megatron.bridge.peft.{name}" for name in ("lora", "canonical_lora", "dora")),
)
"""NVIDIA's, in the place of mcore-bridge. No process imports both."""
LANGUAGE_SIDE = ("thinker_config", "text_config", "llm_config")
"""Where a multimodal Hugging Face config keeps its language model's."""
