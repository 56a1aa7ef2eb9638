"""Check each example in a checkout, on the stack that is on the path."""

import concurrent.futures
import fnmatch
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarks import results
from mcore_gradfix.check import CheckError, host
from mcore_gradfix.check.inputs.command_line import words_of
from mcore_gradfix.check.trainers import order_for
from mcore_gradfix.harness.output import silence

from .show import name_of
from .stand_ins import put_beside

_COMMAND = re.compile(r"^(?:python|accelerate launch)\b(?:.*\\ *\n)*.*", re.M)
_ON_ONE_DEVICE = re.compile(r"layerwise: true|badam_mode: layer|finetuning_type: oft")
"""LLaMA-Factory refuses the first two under DDP, and DDP fails on the last as it is set up."""
_OTHER_ENGINES = ("v1", "megatron", "megatron_bridge", "ktransformers")


def _of_trl(checkout: Path) -> Iterator[tuple[Path, str]]:
    """With the first command in its docstring."""
    for script in sorted((checkout / "examples" / "scripts").rglob("*.py")):
        text, path = script.read_text(), script.relative_to(checkout)
        if ".train(" in text:
            found = _COMMAND.search(text)
            command = found[0] if found and "vllm serve" not in found[0] else f"python {path}"
            yield path, re.sub(r"\S*scripts/\S+\.py", str(path), command, count=1)


def _of_llamafactory(checkout: Path) -> Iterator[tuple[Path, str]]:
    for config in sorted((checkout / "examples").rglob("*.yaml")):
        path = config.relative_to(checkout)
        if path.parts[1] not in _OTHER_ENGINES and yaml.safe_load(config.read_bytes()).get(
            "do_train"
        ):
            is_for_one = _ON_ONE_DEVICE.search(config.read_text())
            devices = "CUDA_VISIBLE_DEVICES=0 " * bool(is_for_one)
            yield path, f"{devices}llamafactory-cli train {path}"


def _outcome(command: str, folder: Path) -> dict[str, Any]:
    os.chdir(folder)
    start = time.monotonic()
    try:
        report = host.call(order_for(words_of(command), {}), lambda _: None)
    except CheckError as error:
        return {"verdict": "not_judged", "why": error.message.replace(str(results.ROOT), "")}
    fixes = sorted({fix.patch for row in report.rows for fix in row.fixes})
    return {
        "verdict": report.verdict,
        "unpatched": report.outcome("unpatched"),
        "fixes": fixes,
        "why": "; ".join(each.what for each in report.unjudged),
        "seconds": round(time.monotonic() - start),
    }


def measure(project: str, checkout: Path, patterns: Sequence[str]) -> None:
    examples = {"trl": _of_trl, "llamafactory": _of_llamafactory}[project](checkout)
    figures = results.load(name_of(project)).figures if patterns else {}
    with tempfile.TemporaryDirectory() as name:
        for each in checkout.iterdir():
            if each.name in ("examples", "data"):
                Path(name, each.name).symlink_to(each)
        for path, command in examples:
            if patterns and not any(fnmatch.fnmatch(str(path), each) for each in patterns):
                continue
            with silence(errors_too=True):
                put_beside((checkout / path).read_text(), Path(name))
            fork = multiprocessing.get_context("fork")
            with concurrent.futures.ProcessPoolExecutor(1, fork) as process:
                figures[str(path)] = process.submit(_outcome, command, Path(name)).result()
            print(path, figures[str(path)], flush=True)
            results.save(name_of(project), figures, ("torch", "transformers", project))
