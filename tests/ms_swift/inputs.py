"""A tiny Qwen3-MoE with a byte tokenizer, and a few chats."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from mcore_gradfix.rigs.tiny import tiny_config

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def write_model(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=SPECIAL[0], eos_token=SPECIAL[2]
    ).save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "max_position_embeddings": 256, "initializer_range": 0.1}
    AutoModelForCausalLM.from_config(tiny_config("qwen3_moe", **sizes)).save_pretrained(folder)


def write_chats(path):
    chats = (
        [
            {"role": "user", "content": f"Count to {n}."},
            {"role": "assistant", "content": " ".join(map(str, range(1, n + 1)))},
        ]
        for n in range(2, 18)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
