import dataclasses

import peft
import pytest
from mcore_bridge.model.modules import GatedDeltaNet
from mcore_bridge.tuners import lora
from megatron.core.distributed import finalize_model_grads

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.language_model import add_lora, language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.bridge import build_model, linear_layers
from mcore_gradfix.rigs.tiny import tiny_config
from tests.patches.failures import raises_on_a_rank, stops_with
from tests.patches.runs import endings, full, one_rank, patched, run_with, spot, unpatched
from tests.support import older_than

from .ple_layer import LAYER, PleAlone

SP2, MOE2, MOE4 = Layout(2, sp=True), Layout(2, sp=True, ep=2), Layout(4, sp=True, ep=4)
# mcore-bridge recognises a duplicated base by a tag that megatron-core sets from 0.17 on.
MISSES_DUPLICATED = older_than("megatron-core", "0.17") or older_than("mcore-bridge", "1.6.5")

MLA_DOWN = {"linear_q_down_proj.lora_B.weight", "linear_kv_down_proj.lora_B.weight"}
HYPER_CONNECTIONS = {
    f"{name}.lora_B.weight"
    for name in ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
}
GATED_DELTA_NET = {"in_proj.lora_A.weight", "out_proj.lora_B.weight"}
QWEN4_GATED_DELTA_NET = {
    "in_proj_qkvz.lora_A.weight",
    "in_proj_ba.lora_A.weight",
    "out_proj.lora_B.weight",
}
PLE = {
    f"{name}.{factor}.weight"
    for name in ("key_proj", "value_proj")
    for factor in (["lora_A"] if MISSES_DUPLICATED else ["lora_A", "lora_B"])
}


def job_for(model_type, adapt, **overrides):
    config = tiny_config(model_type)
    return dataclasses.replace(
        language_model_job(config),
        build=lambda layout: adapt(build_model(config, layout, **overrides)),
    )


def all_linear(*more):
    return lambda model: add_lora(model, [*linear_layers(model), *more])


def switch_to_second_adapter(model, targets, **options):
    model.add_adapter("second", peft.LoraConfig(r=4, target_modules=targets, **options))
    model.set_adapter("second")
    return model


def all_linear_with_bias(*more):
    """With peft 0.20, mcore-bridge heeds `lora_bias` only from a layer's second adapter on."""

    def adapt(model):
        targets = [*linear_layers(model), *more]
        return switch_to_second_adapter(add_lora(model, targets), targets, lora_bias=True)

    return adapt


def changes(run):
    return run.status["lora_tp_sync"].changes


DENSE = job_for("qwen3", all_linear())
QWEN4_EXP = job_for("qwen4_exp", all_linear())
QWEN3_NEXT = job_for("qwen3_next", all_linear())


@pytest.mark.full
@pytest.mark.parametrize("layout", [MOE2, MOE4], ids=str)
def test_factors_on_ple_gated_delta_net_and_hyper_connections(layout):
    wrong = unpatched(QWEN4_EXP, layout).wrong
    multiplied = {name: found for name, found in wrong.items() if found.is_a_multiple}
    assert endings(multiplied, 3) == PLE | QWEN4_GATED_DELTA_NET
    assert [found.ratio for found in multiplied.values()] == pytest.approx(
        [layout.tp] * len(multiplied), rel=1e-4
    )
    partial = wrong.keys() - multiplied.keys()
    assert endings(partial, 3) == (HYPER_CONNECTIONS if MISSES_DUPLICATED else set())

    run = patched(QWEN4_EXP, layout)
    assert not run.wrong
    assert (
        f"{len(multiplied)} parameters averaged over TP, not summed (removed x{layout.tp})"
        in changes(run)
    )


def test_factors_on_ple_follow_their_base_even_when_it_is_wrong():
    assert endings(patched(QWEN4_EXP, MOE2, skip="ple_tp_average").wrong, 3) >= PLE


@pytest.mark.full
def test_a_fused_norm_base_inside_gated_delta_net():
    assert endings(unpatched(QWEN3_NEXT, MOE2).wrong, 3) == GATED_DELTA_NET
    assert not patched(QWEN3_NEXT, MOE2).wrong


@pytest.mark.parametrize(
    "grouped", [spot(True), full(False)], ids=["grouped experts", "sequential experts"]
)
def test_duplicated_column_router_and_expert_bases(grouped):
    job = job_for("deepseek_v3", all_linear("router"), moe_grouped_gemm=grouped)
    trained = [name for name, grad in one_rank(job).grads.items() if grad.any()]
    for base in ("down_proj", "up_proj", "router", ".experts.", "shared_experts"):
        assert any(base in name for name in trained)

    before, after = unpatched(job, MOE2), patched(job, MOE2)
    assert not after.wrong
    if MISSES_DUPLICATED:
        assert endings(before.wrong, 3) == MLA_DOWN
        assert changes(after) == ("4 parameters summed over TP (was partial)",)
    else:
        assert after.is_identical_to(before)
        assert not changes(after)


@pytest.mark.parametrize(
    "layout", [SP2, full(Layout(4, sp=True)), Layout(2), full(Layout(dp=2))], ids=str
)
def test_row_and_fused_norm_bases_of_a_dense_model_are_right_and_unchanged(layout):
    run = patched(DENSE, layout)
    assert not run.wrong
    assert run.is_identical_to(unpatched(DENSE, layout))
    assert not changes(run)


def test_duplicated_bases_without_sp_are_right_and_unchanged():
    job = dataclasses.replace(LAYER["padded"], build=lambda layout: all_linear()(PleAlone(layout)))
    run = patched(job, Layout(2))
    assert not run.wrong
    assert run.is_identical_to(unpatched(job, Layout(2)))
    assert not changes(run)


def test_an_overlapped_shared_expert_is_not_taken_for_a_duplicated_base():
    job = job_for("qwen3_next", all_linear(), moe_shared_expert_overlap=True)
    run = patched(job, MOE2)
    assert not run.wrong
    assert changes(run) == ("2 parameters averaged over TP, not summed (removed x2)",)


@pytest.mark.full
def test_lora_bias():
    job = job_for("qwen4_exp", all_linear_with_bias("router"))
    wrong = endings(unpatched(job, MOE2).wrong, 4)
    assert {"out_proj.lora_B.second.bias", "key_proj.lora_A.second.bias"} <= wrong
    assert not patched(job, MOE2).wrong


@pytest.mark.full
def test_lora_bias_on_an_overlapped_shared_expert_stops_the_job():
    job = job_for("qwen3_next", all_linear_with_bias(), moe_shared_expert_overlap=True)
    run = patched(job, MOE2, skip="lora_tp_sync")
    assert run.comparison.loss.is_off  # the forward pass is wrong, which no reduction can mend
    with stops_with("lora_tp_sync", "added TP times"):
        patched(job, MOE2, strict=False)
    assert not patched(job_for("qwen3_next", all_linear_with_bias()), MOE2).wrong


@pytest.mark.full
def test_a_second_adapter_added_later():
    def adapt(model):
        targets = linear_layers(model)
        # `in_proj_ba` and `out_proj` gain a second adapter; the rest get their first.
        return switch_to_second_adapter(add_lora(model, ["in_proj_ba", "out_proj"]), targets)

    job = job_for("qwen4_exp", adapt)
    wrong = endings(unpatched(job, MOE2).wrong, 4)
    assert {"out_proj.lora_B.second.weight", "key_proj.lora_A.second.weight"} <= wrong
    assert not patched(job, MOE2).wrong


def test_an_adapter_added_after_training_began_is_fixed_by_the_next_reduction():
    def work():
        mcore_gradfix.apply(strict=True)
        trainer = Trainer(QWEN3_NEXT, MOE2, weights)
        trainer.step()
        switch_to_second_adapter(trainer.model, ["out_proj"])
        added = next(p for n, p in trainer.model.named_parameters() if "lora_B.second" in n)
        summed_before = added.sequence_parallel
        for parameter in trainer.model.parameters():
            parameter.requires_grad_(False)
        finalize_model_grads([trainer.ddp])
        return summed_before, added.sequence_parallel, added.average_gradients_across_tp_domain

    weights = one_rank(QWEN3_NEXT).weights
    assert run_ranks(work, 2) == [(True, False, True)] * 2


SAVED = ["norm_key", "conv1d", "hc_norm"]


def test_modules_to_save():
    job = job_for("qwen4_exp", lambda m: add_lora(m, ["linear_qkv"], modules_to_save=SAVED))
    assert endings(unpatched(job, MOE2).wrong, 4) == {
        "ple.norm_key.modules_to_save.weight",
        "ple.conv1d.modules_to_save.weight",
    }
    assert not patched(job, MOE2).wrong


@pytest.mark.full
def test_modules_to_save_of_a_second_adapter_whose_copies_lose_their_tags():
    def adapt(model):
        model = add_lora(model, ["linear_qkv"])
        return switch_to_second_adapter(model, ["linear_qkv"], modules_to_save=SAVED)

    job = job_for("qwen4_exp", adapt)
    assert endings(unpatched(job, MOE2).wrong, 4) == {"hc_norm.modules_to_save.second.weight"}
    assert not patched(job, MOE2).wrong


@pytest.mark.full
def test_plain_linear_factors_on_a_router(monkeypatch):
    """Without MindSpeed 0.15, an NPU gets `nn.Linear` factors, which nothing tags on a router."""
    monkeypatch.setattr(lora, "_use_legacy_npu_local_linear", lambda: True)
    job = job_for("qwen3_next", lambda model: add_lora(model, ["router"]))
    assert endings(unpatched(job, MOE2).wrong, 3) == {
        "router.lora_A.weight",
        "router.lora_B.weight",
    }
    assert not patched(job, MOE2).wrong


def test_a_model_that_was_built_before_apply_is_still_fixed():
    def take_step(build):
        trainer = build()
        mcore_gradfix.apply(strict=True)
        return trainer.step()

    assert not run_with(QWEN4_EXP, MOE2, take_step).wrong


def test_the_sharded_checkpoint_keeps_its_keys_shapes_and_sharding():
    def work(first):
        first()
        state = Trainer(QWEN4_EXP, MOE2, weights).model.base_model.model.sharded_state_dict()
        fields = ("key", "global_shape", "global_offset", "local_shape", "replica_id")
        return {name: [getattr(s, f, None) for f in fields] for name, s in state.items()}

    weights = one_rank(QWEN4_EXP).weights
    before = run_ranks(lambda: work(lambda: None), 2)
    assert any("lora_B" in name for name in before[0])
    assert run_ranks(lambda: work(mcore_gradfix.apply), 2) == before


def test_a_gated_delta_net_that_cannot_be_asked_is_warned_about(monkeypatch):
    monkeypatch.delattr(GatedDeltaNet, "_restore_linear_sequence_parallel")
    with raises_on_a_rank("cannot tell whether GatedDeltaNet runs on the whole"):
        patched(QWEN3_NEXT, MOE2, skip="gdn_tp_average")
