"""What a two-rank `mcore-gradfix check -- COMMAND` costs, against importing ms-swift's trainer.

Each check is timed between two imports, all in fresh processes.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.results import FRAMEWORKS, save
from mcore_gradfix.rigs.architectures import full_size_config

from .check_cost import against_the_import, seconds
from .options import repeats

_PRELOAD = (
    "from mcore_gradfix import cpu; cpu.preload('mcore_gradfix.check.trainers.ms_swift.plan')"
)
IMPORT = [sys.executable, "-c", _PRELOAD]
_MOE = full_size_config("qwen3_moe")
_GRPO = "rlhf --rlhf_type grpo --reward_funcs accuracy --use_vllm true --vllm_mode colocate"
CASES = {
    "ms-swift, DPO, Qwen3-MoE": ("Qwen3-30B-A3B", _MOE, "rlhf --rlhf_type dpo"),
    "ms-swift, GRPO with LoRA, Qwen3": (
        "Qwen3-8B",
        full_size_config("qwen3"),
        f"{_GRPO} --tuner_type lora",
    ),
    "ms-swift, SFT with images, Qwen2.5-VL": (
        "Qwen2.5-VL-7B-Instruct",
        full_size_config("qwen2_5_vl"),
        "sft --freeze_vit false",
    ),
}
_JOB = "--dataset team/samples --tensor_model_parallel_size 2 --sequence_parallel true"


def main() -> None:
    count, rows = repeats(__doc__, usual=3, quick=1), []
    seconds(IMPORT)  # fills the caches
    for name, (model, config, words) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, model).mkdir()
            Path(folder, model, "config.json").write_text(json.dumps(config))
            job = ["megatron", *words.split(), "--model", f"{folder}/{model}", *_JOB.split()]
            command = [sys.executable, "-m", "mcore_gradfix", "check", "--", *job]
            rows.append({"job": name, **against_the_import(command, IMPORT, count)})
    save("cost/command_cost", {"repeats": count, "rows": rows}, (*FRAMEWORKS, "ms-swift"))


if __name__ == "__main__":
    main()
