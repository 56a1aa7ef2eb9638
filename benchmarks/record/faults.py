"""Which of the tests' planted faults each tool tells from a run on one rank.

The three tools watch the same step of the same job. Nothing is clipped, since msprobe would see
the gradients only after that.

The other tools' comparisons use fixed tolerances, and are told how the model is sharded. For
`save_grads`, FSDP2's ranks stand in for TP ranks.
"""

import argparse
import importlib
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from mcore_gradfix.diff import diff
from mcore_gradfix.frameworks.pytorch import local
from mcore_gradfix.harness.output import silence
from mcore_gradfix.harness.runs import run_patched

from ..results import save
from . import monitor, saved_grads
from .tolerance import FIXED

DTYPES = ("fp32", "bf16")
SOUND = ("ddp", "by hand", "fsdp", "tp", "sp")
FAULTS = {
    "factor": "ddp",
    "reduction": "by hand",
    "backward": "ddp",
    "shard": "tp",
    "micro-batch": "ddp",
}
_SHARDED = ("fsdp", "tp", "sp")


def _reduced(gradient: Any) -> Any:
    """Megatron saves once SP's gradients are added up. A DTensor leaves that to the optimizer."""
    is_partial = any(each.is_partial() for each in getattr(gradient, "placements", ()))
    return gradient.full_tensor() if is_partial else local(gradient)


def _train(folder: Path, parallel: str, dtype: str, fault: str | None) -> None:
    train = importlib.import_module("tests.record.train")
    model, adam = train.Model(), torch.optim.AdamW
    rank = dist.get_rank()
    mpu = saved_grads.places(*((0, rank) if parallel in _SHARDED else (rank, 0)))

    def save_grads(*_: Any) -> None:
        gradients = {name: _reduced(each.grad) for name, each in model.named_parameters()}
        saved_grads.save(folder / "save_grads", gradients, mpu)

    def watched(*args: Any, **kwargs: Any) -> Any:
        optimizer = adam(*args, **kwargs)
        optimizer.register_step_pre_hook(save_grads)
        monitor.attach(
            folder / "msprobe", model, optimizer, monitor.STATISTICS, params_have_main_grad=False
        )
        return optimizer

    with (
        mock.patch.object(train, "Model", lambda _: model),
        mock.patch.object(torch.optim, "AdamW", watched),
    ):
        train.Script(parallel, dtype, fault, clip=None)()


def _run(root: Path, parallel: str, dtype: str, fault: str | None = None) -> Path:
    folder = root / f"{parallel}-{dtype}-{fault}".replace(" ", "-")
    with silence(errors_too=True):
        run_patched(
            lambda: _train(folder, parallel, dtype, fault),
            1 if parallel == "none" else 2,
            {"only": (), "record": folder / "record"},
            timeout=120,
        )
    return folder


def _rows(root: Path, dtype: str) -> Iterator[dict[str, Any]]:
    reference, allowed = _run(root, "none", dtype), FIXED[dtype]
    for fault, parallel in (*((None, each) for each in SOUND), *FAULTS.items()):
        folder = _run(root, parallel, dtype, fault)
        report = diff(reference / "record", folder / "record")
        wrong = {"record": [each.tensor for each in report.tensors if not each.ok]}
        for tool, module in (("msprobe", monitor), ("save_grads", saved_grads)):
            wrong[tool] = module.differing(reference / tool, folder / tool, allowed)
        print(dtype, parallel, fault, {tool: len(each) for tool, each in wrong.items()}, flush=True)
        yield {"fault": fault, "parallel": parallel, "dtype": dtype, "wrong": wrong}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    # msprobe imports Megatron if it can, and then expects Megatron's buckets.
    sys.modules["megatron"] = None  # type: ignore[assignment]
    with tempfile.TemporaryDirectory() as name:
        for module in ("torch._dynamo", "tests.record.train", monitor.MODULE):
            importlib.import_module(module)  # once here, not once in each rank
        saved_grads.compiled()
        rows = [row for dtype in DTYPES for row in _rows(Path(name), dtype)]
    save("record/faults", rows, ("torch", monitor.PACKAGE))


if __name__ == "__main__":
    main()
