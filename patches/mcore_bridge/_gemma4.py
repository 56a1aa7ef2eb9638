"""Gemma 4's later layers attend to the keys and values that an earlier one stored in a dict."""

MODULE = "mcore_bridge.model.mm_gpts.gemma4"
ATTENTION, SHARED = "Gemma4SelfAttention.forward", "shared_kv_states"
MODEL = "Gemma4TextGPTModel"
MEASURED_FORWARD = {f"{MODEL}.forward": "3ef62d55e5 293effa947"}
