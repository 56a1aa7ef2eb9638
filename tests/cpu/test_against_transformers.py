"""Whole models on the CPU stack against transformers, which shares no code with it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mcore_gradfix.check.batches import IGNORED, Batches
from mcore_gradfix.check.compare import Difference
from mcore_gradfix.check.language_model import language_model_job
from mcore_gradfix.check.layout import Layout
from mcore_gradfix.check.shards import parameters_by_global_name
from mcore_gradfix.check.step import Trainer
from mcore_gradfix.check.tiny import tiny_config
from mcore_gradfix.cpu import run_ranks


def in_transformers(config, micro_batches, folder):
    """Saves the weights and, under the same names, their gradients. Returns the loss."""
    torch.manual_seed(0)
    multimodal = config.get_text_config() is not config
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():  # zero weights would hide a wrong backward
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder / "weights")

    losses = []
    for number in range(micro_batches):
        tokens, labels, _ = Batches(config.get_text_config().vocab_size).whole(number)
        counted = labels != IGNORED
        logits = model(input_ids=tokens, use_cache=False).logits[counted]
        losses.append(torch.nn.functional.cross_entropy(logits, labels[counted], reduction="none"))
    loss = torch.cat(losses).mean()
    loss.backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    model.save_pretrained(folder / "grads")
    return loss.item()


def in_megatron(job, folder):
    """The loss, and every gradient as mcore-bridge would export a weight."""
    trainer = Trainer(job, Layout(), weights=None)
    bridge = trainer.model.config.bridge
    bridge.load_weights([trainer.model], str(folder / "weights"))
    step = trainer.step()
    for name, parameter in parameters_by_global_name(trainer.model).items():
        parameter.data.copy_(step.grads.get(name, torch.zeros_like(parameter)))
    return step.loss, step.grad_norm, dict(bridge.export_weights([trainer.model]))


def with_experts_apart(tensors):
    """mcore-bridge exports Qwen4-Exp's experts stacked, and transformers saves them one by one."""
    for name, tensor in tensors.items():
        prefix, _, kind = name.rpartition(".")
        if not prefix.endswith(".experts"):
            yield name, tensor
            continue
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[kind]
        for number, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}.{number}.{part}.weight", weight


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3", "qwen3_next", "qwen4_exp"])
def test_loss_gradients_and_norm(model_type, tmp_path):
    config = tiny_config(model_type)
    job = language_model_job(config)
    (expected_loss,) = run_ranks(lambda: in_transformers(config, job.micro_batches, tmp_path), 1)
    ((loss, norm, grads),) = run_ranks(lambda: in_megatron(job, tmp_path), 1)
    expected = load_file(tmp_path / "grads" / "model.safetensors")

    assert loss == pytest.approx(expected_loss, rel=1e-5)
    grads = dict(with_experts_apart(grads))
    expected = {name: g for name, g in expected.items() if g.is_floating_point() and g.any()}
    found = {name: Difference.between(grads[name], grad) for name, grad in expected.items()}
    assert len(found) > 20
    assert not {name: difference for name, difference in found.items() if difference.is_off}
    whole = torch.cat([grad.flatten() for grad in expected.values()])
    assert norm == pytest.approx(whole.norm().item(), rel=1e-5)
