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
from benchmarks.checks import without_folders
from mcore_gradfix.check import CheckError, host
from mcore_gradfix.check.inputs.command_line import words_of
from mcore_gradfix.check.trainers import order_for_a_command
from mcore_gradfix.harness.output import silence

from .show import name_of
from .stand_ins import models_beside, put_beside

_COMMAND = re.compile(r"^(?:python|accelerate launch)\b(?:.*\\ *\n)*.*", re.M)
_ON_ONE_DEVICE = re.compile(r"layerwise: true|badam_mode: layer|finetuning_type: oft")
"""LLaMA-Factory refuses the first two under DDP, and DDP fails on the last as it is set up."""
_OTHER_ENGINES = ("v1", "megatron", "megatron_bridge", "ktransformers")
_MEGATRON_COMMAND = re.compile(r"^\s*megatron (sft|pt|rlhf)\b(.*\\\n)*?.*--model [^$]", re.M)
_TRAINS_A_LANGUAGE_MODEL = re.compile(r"(pretrain_(gpt|mamba|hybrid)|finetune(_gpt)?)\.py")
_AS_ITS_README_SAYS = {
    "mamba": "bash -c 'cd examples/mamba && ./train.sh data tokenizer'",
    "gptoss": "bash {} --checkpoint-path .",
    "megatron_fsdp": "MEGATRON_PATH=. bash {}",
    "modelopt": "TP=2 BLEND_PATH=blend.json bash {} meta-llama/Llama-3.2-1B-Instruct",
}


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


def _of_ms_swift(checkout: Path) -> Iterator[tuple[Path, str]]:
    """Those that name a model."""
    for script in sorted((checkout / "examples").rglob("*.sh")):
        if _MEGATRON_COMMAND.search(script.read_text()):
            yield (path := script.relative_to(checkout)), f"bash {path}"


def _of_megatron_lm(checkout: Path) -> Iterator[tuple[Path, str]]:
    """Those that train GPT or a hybrid model, started as their own folder's README says."""
    for script in sorted((checkout / "examples").rglob("*.sh")):
        path = script.relative_to(checkout)
        if _TRAINS_A_LANGUAGE_MODEL.search(script.read_text()):
            yield path, _AS_ITS_README_SAYS.get(script.parent.name, "bash {}").format(path)


_FINDERS = {
    "trl": _of_trl,
    "llamafactory": _of_llamafactory,
    "ms-swift": _of_ms_swift,
    "megatron-core": _of_megatron_lm,
}


def _outcome(command: str, folder: Path) -> dict[str, Any]:
    os.chdir(folder)
    start = time.monotonic()
    try:
        with order_for_a_command(words_of(command), {}) as order:
            report = host.call(order, lambda _: None)
    except CheckError as error:
        return {"verdict": "not_judged", "why": without_folders(error.message)}
    fixes = sorted({fix.patch for row in report.rows for fix in row.fixes})
    wrong = {row.name: row.patched.diagnosis for row in report.wrong_rows("patched") if row.patched}
    return {
        "verdict": report.verdict,
        "unpatched": report.outcome("unpatched"),
        "fixes": fixes,
        **({"wrong": wrong} if wrong else {}),
        "why": without_folders("; ".join(each.what for each in report.unjudged)),
        "seconds": round(time.monotonic() - start),
    }


def measure(project: str, checkout: Path, patterns: Sequence[str]) -> None:
    examples = _FINDERS[project](checkout)
    figures = results.load(name_of(project)).figures if patterns else {}
    with tempfile.TemporaryDirectory() as name:
        for each in checkout.iterdir():
            if each.name in ("examples", "data") or project == "megatron-core":
                Path(name, each.name).symlink_to(each)
        for path, command in examples:
            if patterns and not any(fnmatch.fnmatch(str(path), each) for each in patterns):
                continue
            with silence(errors_too=True):
                stand_in = models_beside if project == "ms-swift" else put_beside
                if project != "megatron-core":  # it needs none
                    stand_in((checkout / path).read_text(), Path(name))
            is_read_at_import = "USE_MCORE_GDN" in (checkout / path).read_text()
            start = multiprocessing.get_context("spawn" if is_read_at_import else "fork")
            with concurrent.futures.ProcessPoolExecutor(1, start) as process:
                figures[str(path)] = process.submit(_outcome, command, Path(name)).result()
            print(path, figures[str(path)], flush=True)
            results.save(name_of(project), figures, ("torch", "transformers", project))
