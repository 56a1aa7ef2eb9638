"""Configs in the forms that their publishers use, with the sizes that they state."""

import json

from mcore_gradfix.rigs.architectures import full_size_config

CONFIGS = {
    "Mixtral": {
        "model_type": "mixtral",
        "num_hidden_layers": 32,
        "num_local_experts": 8,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    "Nemotron-H": {
        "model_type": "nemotron_h",
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "MEMEM*E" * 7 + "MEM",
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_key_value_heads": 2,
        "time_step_limit": [0.0, float("inf")],
    },
    "DeepSeek-V4-Flash": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],  # the last is the MTP layer's
        "num_nextn_predict_layers": 1,
        "num_hash_layers": 3,
        "qk_rope_head_dim": 64,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
        "quantization_config": {"quant_method": "fp8"},
    },
    "MiniMax-M2": {
        **full_size_config("minimax_m2"),
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "head_dim": 128,
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "vocab_size": 200064,
        "auto_map": {"AutoConfig": "own.Own"},
    },
}
# Like MiniMax's own class, it works the share out again each time that it is made.
_OWN = """
from transformers import MixtralConfig

class Own(MixtralConfig):
    model_type = "minimax_m2"

    def __init__(self, **fields):
        super().__init__(**fields)
        self.partial_rotary_factor = fields.get("rotary_dim", 1) / fields.get("head_dim", 1)
"""


def published(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    (folder / "own.py").write_text(_OWN)
    return folder
