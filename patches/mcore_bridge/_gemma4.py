"""Gemma 4's later layers attend to the keys and values that an earlier one stored in a dict."""

MODULE = "mcore_bridge.model.mm_gpts.gemma4"
ATTENTION, SHARED = "Gemma4SelfAttention.forward", "shared_kv_states"
