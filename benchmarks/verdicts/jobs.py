"""Two steps of fine-tuning, in several sound ways that differ only in how they round."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcore_gradfix.harness.runs import run_patched

from ..training import text

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
STEPS, SAMPLES = 2, 8
_LENGTH = 24
_ROW_PARALLEL = ("o_proj", "down_proj")
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
REFERENCE, EAGER, SPLIT, ACCUMULATED = "reference", "eager attention", "TP=2", "micro-batches"
BOTH = f"{EAGER}, {ACCUMULATED}"
Watcher = Callable[[nn.Module, int, int], None]
"""Is called after each backward pass, with the step and the micro-batch, counted from 1."""


@dataclass(frozen=True)
class Job:
    model: str
    """"tiny" or "SmolLM2"."""
    lora: bool
    dtype: str
    """"fp32", "bf16", or "autocast" for fp32 weights that compute in bf16."""
    batch: int = 0

    def __str__(self) -> str:
        return f"{self.model}, {'LoRA' if self.lora else 'full'}, {self.dtype}"

    def folder(self, root: Path, way: str) -> Path:
        return root / f"{self}, {self.batch}, {way}"

    def record(self, root: Path, way: str, watcher: Watcher | None = None, **more: Any) -> Path:
        """A recording that is there already is used again."""
        folder = self.folder(root, way)
        if more or not any(folder.glob("rank-*")):
            preload(self.model)
            options = {"only": (), "record": folder, "record_steps": STEPS, **more}
            run_patched(functools.partial(self.train, way, watcher), 1, options, timeout=1800)
        return folder

    def train(self, way: str, watcher: Watcher | None) -> None:
        model = self._build(way)
        rate = 1e-3 if self.model == "tiny" else 1e-4 if self.lora else 2e-5
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, rate, fused=True)
        for step in range(1, STEPS + 1):
            batches = self._tokens(step).chunk(SAMPLES if ACCUMULATED in way else 1)
            for number, tokens in enumerate(batches, 1):
                with torch.autocast("cpu", torch.bfloat16, self.dtype == "autocast"):
                    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
                (loss / len(batches)).backward()
                if watcher:
                    watcher(model, step, number)
            nn.utils.clip_grad_norm_(trained, 1.0)
            with contextlib.suppress(SystemExit):  # by which the disturbed run would end
                optimizer.step()
            optimizer.zero_grad()

    def _tokens(self, step: int) -> Tensor:
        """Prose in the even batches, and source code in the odd ones."""
        windows = _text(self.model)[self.batch % 2]
        draw = torch.Generator().manual_seed(self.batch * STEPS + step)
        return windows[torch.randperm(len(windows), generator=draw)[:SAMPLES]]

    def _build(self, way: str) -> Any:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, LlamaConfig

        torch.manual_seed(self.batch)
        options = {
            "dtype": torch.bfloat16 if self.dtype == "bf16" else torch.float32,
            "attn_implementation": "eager" if EAGER in way else "sdpa",
        }
        if self.model == "tiny":
            config = LlamaConfig(vocab_size=text.VOCABULARY, num_attention_heads=4, **_TINY)
            model = AutoModelForCausalLM.from_config(config, **options)
        else:
            model = AutoModelForCausalLM.from_pretrained(preload(self.model), **options)
        for name, layer in model.named_modules() if SPLIT in way else ():
            if name.endswith("_proj"):
                layer.forward = functools.partial(_in_halves, layer, name.endswith(_ROW_PARALLEL))
        if self.lora:
            model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
        return model.train()


def _in_halves(layer: nn.Linear, by_rows: bool, inputs: Tensor) -> Tensor:
    """As two TP ranks compute it: each rounds its half before the two are added."""
    if by_rows:
        first, second = map(functional.linear, inputs.chunk(2, -1), layer.weight.chunk(2, 1))
        return first + second
    return torch.cat([functional.linear(inputs, half) for half in layer.weight.chunk(2)], -1)


@functools.cache
def preload(model: str) -> str:
    """Once, and not in each run. Returns the pretrained model's folder."""
    # PEFT would import these, which work here only on the CPU stack.
    sys.modules.update(dict.fromkeys(("transformer_engine", "megatron")))  # type: ignore[arg-type]
    import peft  # noqa: F401
    from huggingface_hub import snapshot_download
    from transformers import LlamaForCausalLM  # noqa: F401

    files = ["*.json", "model.safetensors"]
    return "" if model == "tiny" else str(snapshot_download(PRETRAINED, allow_patterns=files))


@functools.cache
def _text(model: str) -> list[Tensor]:
    characters = [text.prose()[0][:1000, :-1].flatten(), text.source_code()[:1000, :-1].flatten()]
    if model != "tiny":
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(preload(model), "tokenizer.json")))
        words = (bytes(each.tolist()).decode() for each in characters)
        characters = [torch.tensor(tokenizer.encode(each).ids) for each in words]
    return [each.unfold(0, _LENGTH, _LENGTH) for each in characters]
