"""The Megatron jobs whose steps are measured. Import it after `cpu.preload(*harness.STACK)`."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.transformer_block import TransformerBlock

from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job
from mcore_gradfix.rigs import swift_batches
from mcore_gradfix.rigs.models import ALL_MODELS

from .stepper import Stepper
from .turns import Step

_TP2 = Layout(tp=2, sp=True)


@dataclass(frozen=True)
class Case:
    model: str
    layout: Layout = _TP2
    packed: bool = False
    lora: bool = False
    masks_padding: bool = False

    def job(self, layers: int) -> Job:
        model = ALL_MODELS[self.model]
        hf_config = model.hf_config()
        text = hf_config.get_text_config()
        if kinds := getattr(text, "layer_types", None):
            text.layer_types = kinds * (layers // len(kinds))
        text.num_hidden_layers = layers
        batches = Batches(text.vocab_size, self.packed, self.layout)
        job = model.job(self.lora, hf_config=hf_config, batches=batches)
        # One micro-batch gives what a patch does once in a step its largest share.
        return dataclasses.replace(job, distributed_optimizer=True, micro_batches=self.layout.dp)

    def trainer(self, layers: int) -> Stepper:
        warnings.filterwarnings("ignore", "The .grad attribute")  # from the frameworks' set-up
        trainer = Stepper(self.job(layers), self.layout, weights=None)
        for module in trainer.model.modules() if self.masks_padding else ():
            if isinstance(module, TransformerBlock):
                module.register_forward_pre_hook(_mask_the_last_token, with_kwargs=True)
        return trainer

    def build(self, layers: int) -> Step:
        return self.trainer(layers).train


@dataclass(frozen=True)
class OwnBatches(Case):
    """A job whose batches are as ms-swift collates them."""

    def job(self, layers: int) -> Job:
        job: Job = getattr(swift_batches, self.model)(layers)
        return dataclasses.replace(job, distributed_optimizer=True, micro_batches=self.layout.dp)


def _mask_the_last_token(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What mcore-bridge derives from an attention mask, which these batches do not have."""
    length, sequences, _ = kwargs["hidden_states"].shape
    mask = (torch.arange(length) == length - 1).repeat(sequences, 1)
    return args, kwargs | {"padding_mask": mask}


CASES = {
    "Dense, DP=2": Case("dense, no per-token loss", Layout(dp=2)),
    "Dense, TP=2": Case("dense"),
    "PLE, padded, TP=2": Case("plain PLE"),
    "PLE, packed, TP=2": Case("plain PLE", packed=True),
    "Gated delta net, TP=2": Case("gated delta net"),
    "Gated delta net with LoRA, TP=2": Case("gated delta net", lora=True),
    "MoE with auxiliary losses, TP=2, EP=1": Case("MoE, light losses"),
    "MoE with seq_aux_loss and a padding mask, TP=2, EP=1": Case(
        "MoE, seq_aux_loss", masks_padding=True
    ),
    "MTP, CP=2": Case("multimodal MTP", Layout(cp=2), packed=True),
    "MoE on a packed batch with padding, TP=2, EP=1": OwnBatches("padded_job"),
    "Qwen3-VL with an image, TP=2": OwnBatches("image_job"),
}
