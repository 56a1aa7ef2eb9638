import sys

from mcore_bridge.utils import reconstruct_tensor_cp, split_cp_inputs
from mcore_gradfix.patches.mcore_bridge import _zigzag
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from rigs.npu_branch import take_npu_branch
from tests.patches import contract
from tests.patches.backports import edit

MODULES = "mcore_bridge.model.modules"


class Bridge(contract.Contract):
    suite, stack = "bridge", "bridge-1.6.5-mcore-0.18.2"


class OnNpu(Bridge):
    def prepare(self):
        take_npu_branch()


class TestBailingCpAttention(Bridge):
    patch, state_with_the_fix = "bailing_cp_attention", "not_needed"

    def backport(self):
        module = sys.modules[self.targets[1][0]]
        module.gather_from_sequence_parallel_region = gather_from_sequence_parallel_region
        module.places = _zigzag.places
        start, end = "query = query.transpose(0, 1)", "return core_attn_out.transpose(0, 1)"
        gather = (
            "cp = self.pg_collection.cp",
            "order = places(len(query), cp.size(), cu_seqlens, query.device)",
            "whole = lambda x: gather_from_sequence_parallel_region(x.contiguous(), group=cp)",
            "in_order = order.flatten().argsort()",
            "query, key, value = (whole(x)[in_order] for x in (query, key, value))",
            start,
        )
        edit(*self.targets[1], {start: "\n".join(gather), end: f"{end}[order[cp.rank()]]"})


class TestGdnTpAverage(Bridge):
    patch = "gdn_tp_average"
    reads = ((f"{MODULES}.gated_delta_net", "GatedDeltaNet.forward"), contract.REDUCTION)


class TestLoraNpuFusedNorm(OnNpu):
    patch, state_with_the_fix = "lora_npu_fused_norm", "not_needed"

    def backport(self):
        edit(*self.targets[0], {"if is_torch_npu_available():": "if False:"})


class TestLoraNpuWidths(OnNpu):
    patch = "lora_npu_widths"


class TestLoraTpSync(Bridge):
    patch, reads = "lora_tp_sync", (contract.REDUCTION,)


class TestMtpCpEmbeddingGrad(Bridge):
    patch = "mtp_cp_embedding_grad"


class TestMtpCpPositions(Bridge):
    patch, state_with_the_fix = "mtp_cp_positions", "unsupported"

    def backport(self):
        fixed = "shift_across_cp(rotary_pos_emb, layer_number)"
        edit(
            *self.targets[0],
            {
                "torch.roll(rotary_pos_emb, shifts=-layer_number, dims=0)": fixed,
                "torch.roll(v, shifts=-layer_number, dims=0)": "shift_across_cp(v, layer_number)",
            },
        )
        sys.modules[self.targets[0][0]].shift_across_cp = lambda table, depth: split_cp_inputs(
            reconstruct_tensor_cp(table, None, 0).roll(-depth, 0), None, 0
        )


class TestPleTpAverage(Bridge):
    patch = "ple_tp_average"
    reads = ((f"{MODULES}.ple", "Qwen4ExpTextPLELayer.forward"), contract.REDUCTION)


class TestQsaPackedBlocks(Bridge):
    patch = "qsa_packed_blocks"


class TestTiedEmbeddingStages(Bridge):
    patch = "tied_embedding_stages"

    def backport(self):
        """PEFT saves the last stage's copy along with the embedding."""
        line = "peft_config = self.peft_config[adapter_name]"
        edit(
            *self.targets[-1], {line: f"{line}\npeft_config.modules_to_save.append('output_layer')"}
        )
