"""One Megatron rank against transformers' autograd, which shares no code with it.

transformers saves its weights, and its gradients as if they were weights. The backend loads both,
which gives them Megatron's names and layout.
"""

import copy
import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from .. import PatchStatus, status
from ..compare.diagnosis import NORM
from ..compare.errors import CannotJudge
from ..compare.rounding import nudged, tolerances
from ..compare.rows import Measures
from . import LANGUAGE_SIDE
from .batches import IGNORED, Batches
from .calibration import judge_on
from .layout import Layout
from .trainer import Job, Trainer
from .weights import load_shards, parameters_by_global_name, random_weight, random_weights

# Loading adds a constant to some norms, which would swamp a small gradient.
_GAIN = 2.0**16
_TOWER_SIZES = {
    r"depth|num_hidden_layers|encoder_layers": 1,
    r"num_(attention_)?heads|encoder_attention_heads": 2,
    r"\w*(hidden_size|intermediate_size|embed_dim|ffn_dim|output_dim|input_dim)|d_model": 32,
}


def save_step_of_transformers(hf_config: Any, batches: Batches, folder: Path) -> float:
    """Returns the loss. The weights and the gradients go to `folder`."""
    model = _build(hf_config)
    parameters = [p for p in model.parameters() if p.is_floating_point()]
    for name, parameter in model.named_parameters():
        parameter.data = random_weight(name, parameter)
    _save(model, folder / "weights")

    language_model = getattr(model, "thinker", model)
    losses = []
    for number in range(batches.count):
        tokens, labels, bounds = batches.whole(number)
        for start, end in itertools.pairwise(bounds):
            logits = language_model(input_ids=tokens[:, start:end], use_cache=False).logits
            wanted = labels[:, start:end]
            counted = wanted != IGNORED
            loss_of = torch.nn.CrossEntropyLoss(reduction="none")
            losses.append(loss_of(logits[counted], wanted[counted]))
    loss = torch.cat(losses).mean()
    torch.autograd.backward(loss)

    for name, gain in (("gradients", _GAIN), ("zeros", 0.0)):
        for parameter in parameters:
            grad = parameter.grad
            parameter.data = torch.zeros_like(parameter) if grad is None else gain * grad
        _save(model, folder / name)
    return loss.item()


def _save(model: Any, folder: Path) -> None:
    """In the form of the published checkpoints, which is the one that mcore-bridge reads."""
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":  # transformers turns its experts on loading only
        file = folder / "model.safetensors"
        saved = safetensors.torch.load(file.read_bytes())
        turned = {name: t.mT.contiguous() for name, t in saved.items() if ".experts." in name}
        safetensors.torch.save_file(saved | turned, file)


def _build(hf_config: Any) -> Any:
    config = copy.deepcopy(hf_config)
    _trim_towers(config)
    config.enable_audio_output = False
    is_multimodal = any(hasattr(config, key) for key in LANGUAGE_SIDE)
    kinds = ("ImageTextToText", "MultimodalLM") if is_multimodal else ("CausalLM",)
    for kind in kinds:
        auto = getattr(transformers, f"AutoModelFor{kind}", None)
        if auto is not None and type(config) in auto._model_mapping:
            torch.manual_seed(0)
            return auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    raise CannotJudge(f"transformers has no model of its own for {config.model_type!r}")


def _trim_towers(config: Any) -> None:
    """They never run, but transformers builds them."""
    for key, part in vars(config).items():
        if key in LANGUAGE_SIDE:
            _trim_towers(part)
        elif isinstance(part, transformers.PretrainedConfig):
            for name, size in [*vars(part).items()]:
                for pattern, small in _TOWER_SIZES.items():
                    if type(size) is int and re.fullmatch(pattern, name):
                        setattr(part, name, small)


def measure_megatron(
    job: Job, loss: float, folder: Path, load: Callable[[list[Any], Path], None]
) -> tuple[Measures, list[PatchStatus]]:
    """Call it on a single rank, with what `save_step_of_transformers` left."""

    def loaded(name: str) -> list[Any]:
        chunks: list[Any] = job.build(Layout())
        load_shards(chunks, random_weights(chunks))  # in case the checkpoint lacks something
        load(chunks, folder / name)
        return chunks

    Layout().initialize()
    weights, grads, zeros = (
        {name: p.detach() for name, p in parameters_by_global_name(loaded(checkpoint)).items()}
        for checkpoint in ("weights", "gradients", "zeros")
    )
    with_buffers = dataclasses.replace(job, build=lambda _: loaded("weights"))
    found = Trainer(with_buffers, Layout(), weights).step()
    again = Trainer(with_buffers, Layout(), nudged(weights, 1)).step()
    expected = {name: (grads[name] - zeros[name]) / _GAIN for name in found.grads}
    reference = dataclasses.replace(found, loss=loss, grads=expected)
    measures = judge_on(Layout(), reference, tolerances(found, again), 1).measure([found])
    del measures[NORM]
    return measures, [*status().values()]
