"""Steps of mcore-bridge's models: one micro-batch and the distributed optimizer's update.

They are in fp32, with sequence parallelism wherever there is TP.
"""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.transformer_block import TransformerBlock

from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.rigs import swift_batches
from mcore_gradfix.rigs.models import ALL_MODELS

from .sizes import Jobs, Size
from .turns import Step

_TP2 = Layout(tp=2, sp=True)


def step_of(trainer: Trainer) -> Step:
    """Without the copies of the gradients that a check needs."""
    return lambda: (trainer.forward_backward(), trainer.optimizer.step())


@dataclass(frozen=True)
class Case:
    model: str
    layout: Layout = _TP2
    packed: bool = False
    lora: bool = False
    masks_padding: bool = False

    def job(self, size: Size) -> Job:
        model, layers = ALL_MODELS[self.model], size.layers
        hf_config = model.hf_config()
        text = hf_config.get_text_config()
        text.update({name: each for name, each in size.widths.items() if hasattr(text, name)})
        if kinds := getattr(text, "layer_types", None):
            text.layer_types = kinds * (layers // len(kinds))
        text.num_hidden_layers = layers
        batches = Batches(text.vocab_size, self.packed, self.layout, size.tokens)
        job = model.job(self.lora, hf_config=hf_config, batches=batches)
        # One micro-batch gives what a patch does once in a step its largest share.
        return dataclasses.replace(job, distributed_optimizer=True, micro_batches=self.layout.dp)

    def __call__(self, size: Size) -> Step:
        warnings.filterwarnings("ignore", "The .grad attribute")  # from the frameworks' set-up
        trainer = Trainer(self.job(size), self.layout, weights=None)
        for module in trainer.model.modules() if self.masks_padding else ():
            if isinstance(module, TransformerBlock):
                module.register_forward_pre_hook(_mask_the_last_token, with_kwargs=True)
        return step_of(trainer)


@dataclass(frozen=True)
class OwnBatches(Case):
    """A job whose batches are as ms-swift collates them."""

    def job(self, size: Size) -> Job:
        job: Job = getattr(swift_batches, self.model)(size.layers)
        return dataclasses.replace(job, distributed_optimizer=True, micro_batches=self.layout.dp)


def _mask_the_last_token(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What mcore-bridge derives from an attention mask, which these batches do not have."""
    length, sequences, _ = kwargs["hidden_states"].shape
    mask = (torch.arange(length) == length - 1).repeat(sequences, 1)
    return args, kwargs | {"padding_mask": mask}


AT_A_REAL_SIZE: Jobs = {
    "Megatron, dense, TP=2": Case("dense"),
    "Megatron, MoE with auxiliary losses, EP=2": Case("MoE, light losses", Layout(dp=2, ep=2)),
}
JOBS: Jobs = {
    **AT_A_REAL_SIZE,
    "Megatron, dense, DP=2": Case("dense, no per-token loss", Layout(dp=2)),
    "Megatron, PLE, packed, TP=2": Case("plain PLE", packed=True),
    "Megatron, gated delta net with LoRA, TP=2": Case("gated delta net", lora=True),
    "Megatron, MoE with auxiliary losses, TP=2, EP=1": Case("MoE, light losses"),
    "Megatron, MoE with seq_aux_loss and a padding mask, TP=2, EP=1": Case(
        "MoE, seq_aux_loss", masks_padding=True
    ),
    "Megatron, MoE on a packed batch with padding, TP=2, EP=1": OwnBatches("padded_job"),
    "Megatron, MTP, CP=2": Case("multimodal MTP", Layout(cp=2), packed=True),
    "Megatron, Qwen3-VL with an image, TP=2": OwnBatches("image_job"),
}
