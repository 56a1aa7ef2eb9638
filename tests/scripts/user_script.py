"""A script as a user might write it, with flags of its own. Some of them plant a fault."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
for flag in ("--base", "--rows", "--out"):
    parser.add_argument(flag, type=Path, required=True)
parser.add_argument("--steps", type=int, default=32)
parser.add_argument("--later", type=int, help="accumulation steps to set afterwards")
parser.add_argument("--local_rank", type=int)
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--again", action="store_true", help="build the settings again, as TRL does")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--balance", action="store_true")
parser.add_argument("--loss", choices=("sum_of_means", "contrastive", "indexed"))
parser.add_argument("--settings", type=json.loads, default={})
parser.add_argument("--first", help="Python to run before the training")
options = parser.parse_args()


def tokenized(row):
    question, answer = (tokenizer(row[key]).input_ids for key in ("question", "answer"))
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": question + answer, "labels": [-100] * len(question) + answer}


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if options.loss == "sum_of_means":
            output = model(**inputs)
            return output.loss + 0.1 * output.logits.square().mean()
        logits = model(input_ids=inputs["input_ids"]).logits
        if options.loss == "contrastive":
            scores = logits[:, 12] @ logits[:, 13].T / 1000
            loss = -scores.log_softmax(-1).diagonal().mean()
            return loss / self.args.gradient_accumulation_steps
        labels = inputs["labels"][:, 1:]
        chosen = logits[:, :-1][labels != -100].log_softmax(-1)
        total = -chosen[torch.arange(len(chosen)), labels[labels != -100]].sum()
        return total / num_items_in_batch * self.accelerator.num_processes


settings = TrainingArguments(
    options.out,
    **{"gradient_accumulation_steps": options.steps, "bf16": True, **options.settings},
)
if options.later:
    settings.gradient_accumulation_steps, settings.bf16 = options.later, True
loading = {"output_router_logits": True} if options.balance else {}
if options.tp > 1 and transformers.__version__.startswith("5.2"):
    loading["distributed_config"] = transformers.distributed.DistributedConfig(tp_size=options.tp)
elif options.tp > 1:
    loading |= {"tp_plan": "auto", "tp_size": options.tp}
tokenizer = AutoTokenizer.from_pretrained(options.base)
model = AutoModelForCausalLM.from_pretrained(
    options.base, dtype=torch.bfloat16, attn_implementation="flash_attention_2", **loading
)
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_dropout=0.1))
if options.again:
    settings = TrainingArguments(**settings.to_dict())
trainer = (OwnLoss if options.loss else Trainer)(
    model,
    settings,
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
    train_dataset=[tokenized(json.loads(line)) for line in options.rows.read_text().splitlines()],
)
exec(options.first or "")
trainer.train()
raise AssertionError("a check ends the script after the judged step")
