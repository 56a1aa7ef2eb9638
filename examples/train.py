"""An ordinary script on transformers' Trainer, to try `mcore-gradfix check -- COMMAND` on."""

import argparse
import json
from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("--base", default="google-bert/bert-base-uncased")
parser.add_argument("--rows", type=Path, default=Path(__file__).with_name("reviews.jsonl"))
parser.add_argument("--output", default="output")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.base)
rows = [json.loads(line) for line in options.rows.read_text().splitlines()]
Trainer(
    AutoModelForSequenceClassification.from_pretrained(options.base, num_labels=2),
    TrainingArguments(options.output, gradient_accumulation_steps=4, bf16=True),
    data_collator=DataCollatorWithPadding(tokenizer),
    train_dataset=[{**tokenizer(row["text"]), "label": row["label"]} for row in rows],
).train()
