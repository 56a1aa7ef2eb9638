"""A user's script that takes a recipe of Megatron-Bridge, and sets `SECTION.FIELD=JSON` in it."""

import json
import sys

from megatron.bridge.recipes import llama
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

if __name__ == "__main__":
    kind, *settings = sys.argv[1:]
    config = getattr(llama, f"llama32_1b_{kind}_config")()
    for setting in settings:
        name, value = setting.split("=")
        section, field = name.split(".")
        setattr(getattr(config, section), field, json.loads(value))
    if kind != "pretrain":
        config.checkpoint.pretrained_checkpoint = "absent"
    (pretrain if kind == "pretrain" else finetune)(config, forward_step)
