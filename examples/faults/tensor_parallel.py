"""A gradient under TP over one process's: torchrun --nproc-per-node 2 THIS_FILE MODEL_TYPE"""

import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
small = {"vocab_size": 64, "vocab_size_per_layer_input": 64, "intermediate_size": 64}
small |= {"moe_intermediate_size": 8, "n_routed_experts": 8, "num_kv_shared_layers": 0}
config = AutoConfig.for_model(sys.argv[1], num_hidden_layers=1, use_qk_norm=True, **sizes, **small)
config.activation_sparsity_pattern = [0.95]  # as Gemma 3n's first layers have it
whole = AutoModelForCausalLM.from_config(config)
with tempfile.TemporaryDirectory() as folder:
    whole.save_pretrained(folder)
    split = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
batches = torch.randint(64, (4, 2, 8))
for model in (whole, split):
    for tokens in batches:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
if not hasattr(split.lm_head.weight, "placements"):  # shards are plain tensors
    found, right = (torch.nn.utils.clip_grad_norm_(e.parameters(), 1e9) for e in (split, whole))
    print(f"the norm for clipping is off by {abs(found / right - 1):.0%}")
for name in ("self_attn.q_norm.weight", "input_layernorm.weight"):
    found, right = (each.model.layers[0].get_parameter(name).grad for each in (split, whole))
    print(name, f"is off by {(found - right).norm() / right.norm():.0%}")
