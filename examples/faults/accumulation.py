"""A batch's gradient norm, whole and in four parts: python THIS_FILE {trainer,sft,online}"""

import sys
import tempfile

import datasets
import tokenizers
import transformers
import trl

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=words, pad_token="0", eos_token="1"
)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1
)
rows = [{"input_ids": [*range(2, n)], "labels": [*range(2, n)]} for n in (4, 5, 20, 60)]
trainer, settings = transformers.Trainer, transformers.TrainingArguments
more = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
if sys.argv[1] == "sft":
    trainer, settings, more = trl.SFTTrainer, trl.SFTConfig, {}
    transformers.LlamaForCausalLM.accepts_loss_kwargs = False  # as Qwen3-VL says
elif sys.argv[1] == "online":
    from trl.experimental.online_dpo import OnlineDPOConfig as settings
    from trl.experimental.online_dpo import OnlineDPOTrainer as trainer

    rows, more = [{"prompt": "2"}] * 4, {"reward_funcs": lambda prompts, **_: [0.0] * len(prompts)}
    transformers.LlamaForCausalLM.generate = lambda _, input_ids, **__: (
        input_ids.repeat(1, 2)
        + (input_ids.cumsum(0) > len(input_ids)).mul(input_ids.new_tensor([0, 1]))
    )
for steps in (1, 4):
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 4 // steps, "gradient_accumulation_steps": steps}
        args = settings(folder, max_steps=1, logging_steps=1, use_cpu=True, bf16=False, **sizes)
        data = datasets.Dataset.from_list(rows)
        run = trainer(
            model=model, args=args, train_dataset=data, processing_class=tokenizer, **more
        )
        run.train()
    print("norm with", steps, "micro-batches:", run.state.log_history[0]["grad_norm"])
