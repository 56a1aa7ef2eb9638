"""What a two-rank check of a script on `megatron.training` costs, against importing that.

Each check is timed between two imports, all in fresh processes.
"""

import sys

from benchmarks.results import ROOT, save

from .check_cost import against_the_import
from .options import repeats

_MODULES = "'transformer_engine.pytorch', 'megatron.training', 'megatron.core.tokenizers.text'"
IMPORT = [sys.executable, "-c", f"from mcore_gradfix import cpu; cpu.preload({_MODULES})"]
_LAUNCH = "torchrun", "--nproc-per-node", "8", str(ROOT / "examples" / "pretrain.py")
_JOB = (
    "--num-attention-heads 64 --seq-length 8192 --max-position-embeddings 8192 --bf16 "
    "--micro-batch-size 1 --global-batch-size 1024 --tensor-model-parallel-size 8 "
    "--sequence-parallel --lr 1e-4"
)
CASES = {
    "Megatron-LM, GPT with 80 layers": "--num-layers 80 --hidden-size 8192",
    "The same, ten times as deep and wide, with 256 experts": "--num-layers 800 "
    "--hidden-size 81920 --num-experts 256 "
    "--expert-model-parallel-size 8 --expert-tensor-parallel-size 1 --disable-bias-linear",
}


def main() -> None:
    count, rows = repeats(__doc__, usual=3, quick=1), []
    for name, words in CASES.items():
        command = [sys.executable, "-m", "mcore_gradfix", "check", "--", *_LAUNCH, *_JOB.split()]
        rows.append({"job": name, **against_the_import([*command, *words.split()], IMPORT, count)})
    packages = "torch", "megatron-core", "transformer-engine"
    save("cost/script_cost", {"repeats": count, "rows": rows}, packages)


if __name__ == "__main__":
    main()
