"""Upstream may mend a fault in another place than the catalogue's back-port does."""

import importlib
from functools import partial

import pytest

from mcore_gradfix import apply
from mcore_gradfix.harness.jobs import run_on_layout
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs import dsa, routers
from mcore_gradfix.rigs.catalogue.common import CP2, REDUCTION, SP2
from mcore_gradfix.rigs.gpt import gated_delta_net_job, mla_job, moe_job
from mcore_gradfix.rigs.mtp import gpt_mtp_job
from mcore_gradfix.rigs.rewriting import edit
from stacks import BASE

_TRANSFORMER = "megatron.core.transformer"
_MLA = (f"{_TRANSFORMER}.multi_latent_attention", "MLASelfAttention.get_query_key_value_tensors")
_NORMED = "kv_compressed = self.kv_layernorm(kv_compressed)"
_SUMMED = "from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as summed"
_GDN = partial(run_on_layout, gated_delta_net_job(), Layout(2))
_ATTACHED = "output = DSAIndexerLossAutoScaler.apply(output, indexer_loss)"
_SCALED = "MoEAuxLossAutoScaler.set_loss_scale(loss_scale)"
_CHECKED = "self.cudagraph_tensor_store = MoECudaGraphTensorStore()"

FIXES = {
    # One micro-batch leaves a rank with no token, where a ratio cannot be told from its own.
    "mtp_loss_tokens-counts_of_all_ranks": (
        partial(run_on_layout, gpt_mtp_job(per_token=True), CP2),
        ("megatron.core.models.gpt.gpt_model", "GPTModel._postprocess"),
        {
            "for mtp_layer_number in": "main = loss_mask.sum()\nfor mtp_layer_number in",
            "mtp_loss = loss_mask * mtp_loss": "counts = torch.stack([main, num_tokens])\n"
            "torch.distributed.all_reduce(counts, group=self.cp_group)\n"
            "num_tokens, mtp_loss = counts[1] / self.cp_group.size(), loss_mask * mtp_loss",
            "hidden_states, mtp_loss_scale * mtp_loss\n": "hidden_states, "
            "mtp_loss_scale * mtp_loss * (counts[0] / counts[1])\n",
        },
        "not_needed",
    ),
    "mla_rotary_key_sum-by_a_local_import": (
        partial(run_on_layout, mla_job(num_layers=1), Layout(2)),
        _MLA,
        {_NORMED: f"{_SUMMED}\nk_pos_emb = summed(k_pos_emb, self.tp_group)\n{_NORMED}"},
        "unsupported",
    ),
    "gdn_out_norm_sum-by_its_name": (
        _GDN,
        REDUCTION,
        {"config.qk_layernorm and (": '"out_norm" in name or config.qk_layernorm and ('},
        "not_needed",
    ),
    "gdn_out_norm_sum-in_autograd": (
        _GDN,
        ("megatron.core.ssm.gated_delta_net", "GatedDeltaNet._apply_gated_norm"),
        {
            "y = self.out_norm(x)": f"{_SUMMED}\nweight = summed(self.out_norm.weight)\n"
            "y = torch.func.functional_call(self.out_norm, {'weight': weight}, x)"
        },
        "unsupported",
    ),
    "expert_dp_group-summed_over_tp": (
        partial(run_on_layout, moe_job(), SP2),
        (f"{_TRANSFORMER}.moe.moe_layer", "MoELayer.__init__"),
        {_CHECKED: f"for p in self.experts.parameters(): p.sequence_parallel = True\n{_CHECKED}"},
        "active",
    ),
    "dsa_indexer-in_the_layer": (
        partial(dsa.run, SP2),
        (f"{_TRANSFORMER}.experimental_attention_variant.dsa", "DSAttention.forward"),
        {_ATTACHED: f"indexer_loss = indexer_loss / 4\n{_ATTACHED}"},  # micro-batches times ranks
        "unsupported",
    ),
    "moe_aux_loss_tokens-in_the_schedule": (
        partial(routers.run, SP2, kind="aux_loss"),
        ("megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss"),
        {_SCALED: f"{_SCALED[:-1]} * config.tensor_model_parallel_size)"},
        "unsupported",
    ),
}


@pytest.mark.full
@pytest.mark.stack(BASE)
@pytest.mark.parametrize("name", FIXES)
def test_it_is_not_corrected_twice(name):
    (run, (module, function), edits, state), patch = FIXES[name], name.partition("-")[0]

    def patching(only):
        importlib.import_module(module)
        edit(module, function, edits)
        apply(only=only)

    before, after = (run(partial(patching, only)) for only in ((), patch))
    assert after.is_identical_to(before)
    assert after.status[patch].state == state
    if patch != "mtp_loss_tokens":  # whose fix changes the loss on one rank too
        assert not after.wrong
