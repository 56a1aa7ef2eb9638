"""A model's files without its weights: a config of the real size, and a tokenizer of bytes."""

import json
from pathlib import Path
from typing import Any

QWEN3_8B: dict[str, Any] = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "attention_dropout": 0.1,
}
LLAMA = {**QWEN3_8B, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
QWEN3_MOE = {
    **QWEN3_8B,
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "router_aux_loss_coef": 0.5,
}
QWEN3_VL = {
    "model_type": "qwen3_vl",
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "text_config": {
        **{key: size for key, size in QWEN3_8B.items() if type(size) is int},
        "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
    },
    "vision_config": {"out_hidden_size": 4096},
    "use_cache": True,
}
_SPECIAL = {
    "pad_token_id": "<|endoftext|>",
    "bos_token_id": "<|im_start|>",
    "eos_token_id": "<|im_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANSWERS = [" ".join(["yes", "no", "maybe"][n % 3] for n in range(size)) for size in range(1, 11)]


def model_folder(folder: Path, config: dict[str, Any]) -> Path:
    """Its special tokens have ids far beyond the shrunk vocabulary, as real ones do."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer

    folder.mkdir(parents=True)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"<{n}>" for n in range(2000)), *_SPECIAL.values()]
    (folder / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = Qwen2Tokenizer.from_pretrained(
        folder, eos_token="<|im_end|>", additional_special_tokens=[*_SPECIAL.values()]
    )
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    has_images = "vision_config" in config
    ids = {key: words.index(word) for key, word in _SPECIAL.items()}
    ids = {key: n for key, n in ids.items() if has_images or key[:3] in ("pad", "bos", "eos")}
    (folder / "config.json").write_text(json.dumps(config | ids))
    if has_images:
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
        images |= {"processor_class": "Qwen3VLProcessor", "min_pixels": 1024, "max_pixels": 4096}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder
