"""Steps of Qwen3 under DeepSpeed's AdamW."""

import functools

import deepspeed
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from mcore_gradfix.harness.deepspeed.job import TINY_QWEN3
from mcore_gradfix.rigs.accumulation import job_of

from .sizes import Jobs, Size
from .turns import Step


def _build(words: str, size: Size) -> Step:
    deepspeed.init_distributed("gloo")
    config = Qwen3Config(**{**TINY_QWEN3, **size.widths, "num_hidden_layers": size.layers})
    model, settings = Qwen3ForCausalLM(config), {**job_of(words).config}
    settings["zero_optimization"] |= {"reduce_bucket_size": 8 * config.hidden_size**2}
    settings |= {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": size.micro_batches,
        "gradient_clipping": 1.0,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    tokens = torch.randint(config.vocab_size, (2 // size.micro_batches, size.tokens))

    def step() -> None:
        for _ in range(size.micro_batches):
            engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
            engine.step()

    return step


AT_A_REAL_SIZE: Jobs = {
    f"DeepSpeed, ZeRO-{stage}": functools.partial(_build, f"zero{stage}") for stage in (2, 3)
}
JOBS: Jobs = {
    **AT_A_REAL_SIZE,
    "DeepSpeed, ZeRO-0, fp16": functools.partial(_build, "fp16"),
    "DeepSpeed, ZeRO-1, bf16": functools.partial(_build, "zero1 bf16"),
    "DeepSpeed, ZeRO-2, bf16, offload": functools.partial(_build, "zero2 offload bf16"),
}
