"""An adapter's gradient on each rank, which should agree: torchrun --nproc-per-node 2 THIS_FILE"""

import tempfile

import torch
import transformers
from transformers.distributed import DistributedConfig

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1
)
with tempfile.TemporaryDirectory() as folder:
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    sharding = DistributedConfig(fsdp_size=2)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=sharding)
    model.adapter = torch.nn.Parameter(torch.ones(64))
    uses = iter([True, False])  # as if only the first micro-batch had an image
    model.model.norm.register_forward_hook(lambda _, __, x: x * model.adapter if next(uses) else x)

    class Show(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            print("the adapter's gradient has the norm", model.adapter.grad.norm().item())

    args = transformers.TrainingArguments(
        folder,
        gradient_accumulation_steps=2,
        max_steps=1,
        max_grad_norm=0,
        optim="sgd",
        use_cpu=True,
    )
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(64, (32, 8))]
    args.save_strategy = "no"
    transformers.Trainer(model, args, train_dataset=rows, callbacks=[Show()]).train()
