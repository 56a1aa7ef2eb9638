"""transformers' `Trainer` on a tiny Qwen3, with the same global batch on any number of ranks."""

import os
import tempfile

import torch
import torch.distributed as dist
from transformers import Qwen3Config, Qwen3ForCausalLM, Trainer, TrainingArguments

BATCH, STEPS = 8, 2


def train(**arguments):
    ranks = dist.get_world_size()
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    if ranks == 1:
        os.environ["LOCAL_RANK"] = "-1"
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen3ForCausalLM(
        Qwen3Config(vocab_size=300, tie_word_embeddings=True, **sizes, **heads)
    )
    texts = torch.randint(300, (BATCH * STEPS, 12))
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=BATCH // 2 // ranks,
            max_steps=STEPS,
            optim="adamw_torch",
            use_cpu=True,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **arguments,
        )
        data = [{"input_ids": text, "labels": text} for text in texts]
        Trainer(model, settings, train_dataset=data).train()
