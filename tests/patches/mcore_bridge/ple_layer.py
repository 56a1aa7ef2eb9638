"""Jobs that train the real PLE layer on its own."""

import functools

import torch
from mcore_bridge.model.modules.ple import Qwen4ExpTextPLELayer
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule

from mcore_gradfix.harness.language_model import model_config
from mcore_gradfix.harness.trainer import Job
from mcore_gradfix.rigs.tiny import tiny_config

LENGTH = 16


class PleAlone(MegatronModule):
    """The real layer, fed as a decoder feeds it: with this rank's shard of the sequence."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, layout):
        heads = dict.fromkeys(
            ("num_attention_heads", "num_query_groups", "linear_num_key_heads"), 8
        )
        super().__init__(model_config(tiny_config("qwen4_exp"), layout, **heads))
        groups = ProcessGroupCollection.use_mpu_process_groups()
        self.ple = Qwen4ExpTextPLELayer(self.config, 0, pg_collection=groups)

    def set_input_tensor(self, tensor):
        pass

    def forward(self, hidden, tokens, packing):
        if not self.config.sequence_parallel:
            return self.ple(hidden, tokens, packing)
        shard = tensor_parallel.scatter_to_sequence_parallel_region(hidden)
        return tensor_parallel.gather_from_sequence_parallel_region(
            self.ple(shard, tokens, packing), tensor_parallel_output_grad=False
        )


def token_losses(batching, model, number):
    generator = torch.Generator().manual_seed(number)
    rows = 1 if batching == "packed" else 2
    hidden, target = torch.randn(2, LENGTH, rows, 64, generator=generator)
    tokens = torch.randint(2, 128, (rows, LENGTH), generator=generator)
    counted, packing = torch.ones(LENGTH, rows, dtype=torch.bool), None
    if batching == "packed":  # the boundaries fall inside the ranks' shards
        bounds = torch.tensor([0, 5, 7, LENGTH], dtype=torch.int32)
        packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=bounds, max_seqlen_q=9)
    else:
        tokens[1, 11:], counted[11:, 1] = 1, False
    return (model(hidden, tokens, packing) - target).square().mean(-1)[counted]


LAYER = {
    batching: Job(PleAlone, functools.partial(token_losses, batching))
    for batching in ("padded", "packed")
}
