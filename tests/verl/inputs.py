"""A tiny Qwen3-MoE with a byte tokenizer, a few chats, and the trainer's settings."""

import pandas
from transformers import AutoTokenizer

from tests.ms_swift.inputs import write_model

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STEPS = 2
MEGATRON = "+engine.override_transformer_config"
SETTINGS = f"""
    engine=megatron optim=megatron optim.lr=1e-3
    engine.override_transformer_config.attention_backend=auto
    {MEGATRON}.moe_permute_fusion=false
    data.train_batch_size=4 data.use_dynamic_bsz=false data.micro_batch_size_per_gpu=2
    data.num_workers=0 trainer.total_training_steps={STEPS} trainer.logger=[console]
    trainer.resume_mode=disable checkpoint.save_contents=[model]
""".split()
# verl takes only bf16 and fp16, but Megatron's config has the last word.
FP32 = [f"{MEGATRON}.bf16=false", f"{MEGATRON}.params_dtype=float32"]


def write_inputs(folder):
    write_model(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    chats = [
        [
            {"role": "user", "content": f"Count to {n}."},
            {"role": "assistant", "content": " ".join(map(str, range(1, n + 1)))},
        ]
        for n in range(2, 18)
    ]
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")


def settings_for(inputs, output):
    files = (f"model.path={inputs / 'model'}", f"data.train_files={inputs / 'chats.parquet'}")
    return [*SETTINGS, *files, f"trainer.default_local_dir={output}"]
