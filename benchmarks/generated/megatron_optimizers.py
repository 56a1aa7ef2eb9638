"""A job of Megatron-LM's optimizers, drawn from a seed, under `check`'s runs of the optimizer."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import stacks
from mcore_gradfix.check.options import ScriptOptions
from mcore_gradfix.check.trainers import megatron_scripts
from mcore_gradfix.check.trainers.megatron_scripts.plan import plan
from mcore_gradfix.check.updates.measure import of_the_resume, of_the_updates
from mcore_gradfix.harness.runs import Patches
from mcore_gradfix.patching.introspection import module_exists

from .verdict import CannotRun, Finished

_SCRIPT = stacks.ROOT / "examples" / "pretrain.py"
_MODEL = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 8 --seq-length 32 --lr 1e-4 "
    "--max-position-embeddings 32 --micro-batch-size 1 --train-iters 9 --weight-decay 0.1 "
    "--tokenizer-type NullTokenizer --position-embedding-type rope"
)
_SHARDED = "--use-distributed-optimizer"
_OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
_AWARE = f"{_SHARDED} --use-precision-aware-optimizer"
_FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy"
_EXPERTS = "--num-experts 4 --disable-bias-linear"
_OPTIMIZERS = (
    *("", "--optimizer sgd", _SHARDED, f"{_SHARDED} {_OVERLAP}", _AWARE, f"{_AWARE} {_OVERLAP}"),
    *(f"{_AWARE} --optimizer-cpu-offload --optimizer-offload-fraction {n}" for n in (0.5, 1)),
    *(f"{each} {_FSDP} optim_grads_params" for each in (_SHARDED, _AWARE)),
)
_MUONS = (
    *(f"--optimizer {kind} --muon-tp-mode duplicated" for kind in ("muon", "dist_muon")),
    "--optimizer muon --muon-tp-mode distributed",
)
_AXES = (
    ("--bf16", "--bf16", "--bf16", "--fp16"),
    (
        *("", _EXPERTS, f"{_EXPERTS} --expert-model-parallel-size 2"),
        *("--tensor-model-parallel-size 2 --sequence-parallel", "--pipeline-model-parallel-size 2"),
    ),
    ("", "--decoupled-lr 1e-3 --decoupled-min-lr 1e-5"),
    ("", "--swiglu --group-query-attention --num-query-groups 2"),
    ("", "--untie-embeddings-and-output-weights"),
)


@dataclass(frozen=True)
class OptimizerJob:
    flags: str

    def __str__(self) -> str:
        return self.flags

    def run(self, patches: Patches) -> Finished:
        words = f"torchrun --nproc-per-node 2 {_SCRIPT} {_MODEL} {self.flags}".split()
        order = megatron_scripts.SPEC.read(words, {})
        assert order
        launch, hooks = order.arguments
        with (
            tempfile.TemporaryDirectory() as folder,
            plan(launch, hooks, ScriptOptions(), Path(folder), print) as job,
        ):
            job.reference({})
            runs = job.updates()
            assert runs
            reference = runs.reference({})
            ranks, _, resumed = runs.run(reference, patches)
        found = of_the_updates(ranks, reference, runs.tolerance)
        if resumed and not isinstance(resumed, str):
            found |= of_the_resume(resumed, ranks, runs.tolerance)
        off = {f"{row}: {each.tensor}": each.error for row, each in found.items() if not each.ok}
        if isinstance(resumed, str) and not off:
            raise CannotRun(f"a resume fails with {resumed}")
        return Finished(off)


def job_from(seed: int) -> OptimizerJob:
    dice = random.Random(seed)
    optimizer = dice.choice(_OPTIMIZERS + _MUONS * module_exists("emerging_optimizers"))
    flags = " ".join((optimizer, *map(dice.choice, _AXES)))
    if any(each in flags for each in ("muon", "fsdp", "aware")):  # they refuse fp16, or crash
        flags = flags.replace("--fp16", "--bf16")
    if "fsdp" in flags:
        flags = flags.replace("--pipeline-model-parallel-size 2", "")
    return OptimizerJob(" ".join(flags.split()))
