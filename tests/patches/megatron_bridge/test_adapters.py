"""What a row cannot say: new and saved adapters, stops, and layers of a user's own."""

import contextlib
import dataclasses
import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mcore_gradfix import apply, guard_report, status
from mcore_gradfix.check import Layout
from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.jobs import present_weights, run_on_layout, run_on_one_rank
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.patching.context import stops
from mcore_gradfix.rigs.suites import MEGATRON_BRIDGE
from tests.patches.failures import stops_with
from tests.patches.rows import is_right
from tests.patches.runs import full, patched, unpatched

MEGATRON_BRIDGE.load()

from mcore_gradfix.harness.megatron_bridge import adapting, bridge_job  # noqa: E402
from mcore_gradfix.rigs.megatron_bridge import adapted_job, hf_config, multi_lora_job, vision_job  # noqa: E402

SP, EP = Layout(2, sp=True), Layout(2, sp=True, ep=2)
EVERY_LAYER = {"target_modules": ["*_proj", "*.linear_fc*"]}
NEWEST, OLDER = "megatron-bridge-0.8.0", "megatron-bridge-0.5.1"


def built(job, layout, patches, look):
    def work():
        layout.initialize()
        return look(job.build(layout)[0])

    return run_patched(work, layout.world_size, patches)


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        (adapted_job("deepseek_v3", peft=EVERY_LAYER), Layout(2, sp=True, etp=2)),
        full(adapted_job("deepseek_v3", peft=EVERY_LAYER), EP),
        full(adapted_job("qwen3", "dora"), SP),
    ],
    ids=["etp", "ep", "dora"],
)
def test_a_checkpoint_has_the_same_keys_shapes_and_sharding(job, layout):
    def described(model):
        from megatron.core import dist_checkpointing, parallel_state
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        saved = model.sharded_state_dict(metadata={"dp_cp_group": group})
        dist_checkpointing.mapping.apply_factories(saved)
        fields = ("key", "global_shape", "global_offset", "replica_id")
        return [[getattr(each, name) for name in fields] for each in nested_values(saved)]

    expected = built(job, layout, None, described)
    assert any(".adapter." in key for key, *_ in expected[0])
    assert built(job, layout, {"strict": True}, described) == expected


def test_doras_replicated_magnitudes_start_equal():
    def magnitude(model):
        return model.decoder.layers[0].mlp.linear_fc2.adapter.weight_magnitude.detach()

    job = adapted_job("qwen3", "dora")
    assert not torch.equal(*built(job, SP, None, magnitude))
    assert torch.equal(*built(job, SP, {}, magnitude))


@pytest.mark.parametrize("is_old", [True, False])
def test_a_dora_adapter_trained_without_the_patch_stops_once_loaded(is_old):
    def load(model):
        layer = model.decoder.layers[0].mlp.linear_fc2
        own_columns = layer.to_wrap.weight.norm(dim=1)
        saved = own_columns if is_old else layer.adapter.weight_magnitude.detach().clone()
        layer.load_state_dict({"adapter.weight_magnitude": saved}, strict=False)
        layer(torch.ones(4, 1, layer.to_wrap.weight.shape[1]))
        return [*stops]

    assert built(adapted_job("qwen3", "dora"), SP, {}, load) == [["dora_tp"] * is_old] * 2


@pytest.mark.parametrize("stack", [pytest.param(OLDER, marks=pytest.mark.stack(OLDER)), None])
def test_a_rank_without_a_routed_token_still_sums_the_shared_adapter(stack, monkeypatch):
    from megatron.core.transformer.moe.router import TopKRouter

    def to_the_first_rank(router, hidden):
        logits = gating(router, hidden)
        return logits - 100 * (torch.arange(logits.shape[-1]) >= logits.shape[-1] // 2)

    gating = TopKRouter.gating
    monkeypatch.setattr(TopKRouter, "gating", to_the_first_rank)
    job = adapted_job("qwen3_moe", peft={"target_modules": ["linear_fc1", "linear_fc2"]})
    assert is_right(run_on_layout(job, Layout(dp=2, ep=2), {}, idle=10))


def with_a_plain_linear(policy):
    """Of a user's own, after the final norm, where SP gives each rank its own tokens."""

    def adapt(chunks):
        decoder = chunks[0].decoder
        decoder.extra = torch.nn.Linear(32, 32, bias=False)
        set_sync(decoder.extra.weight, policy)
        decoder.final_layernorm.register_forward_hook(lambda _, __, out: decoder.extra(out))
        return adapting("lora", {"target_modules": ["extra"]})(chunks)

    return bridge_job(hf_config("qwen3"), adapt, batches=Batches(128), attention_dropout=0.0)


def test_the_factors_on_a_plain_linear_start_equal_and_follow_its_policy():
    job = with_a_plain_linear(Sync.SUM)
    assert len(unpatched(job, SP).wrong) == 2
    assert is_right(patched(job, SP))

    def first_factor(model):
        return next(p.detach() for n, p in model.named_parameters() if "linear_in" in n)

    assert torch.equal(*built(job, SP, {}, first_factor))


@pytest.mark.full
def test_an_adapter_follows_a_replicated_base_that_runs_on_the_whole_sequence():
    from megatron.core import tensor_parallel
    from megatron.core.extensions.transformer_engine import TELinear

    def adapt(chunks):
        decoder = chunks[0].decoder
        decoder.extra = TELinear(
            32,
            32,
            parallel_mode="duplicated",
            config=decoder.config,
            init_method=torch.nn.init.normal_,
            bias=False,
            skip_bias_add=False,
            skip_weight_param_allocation=False,
        )

        def on_the_whole_sequence(_, __, own):
            whole = tensor_parallel.gather_from_sequence_parallel_region(own, False)
            return tensor_parallel.scatter_to_sequence_parallel_region(decoder.extra(whole)[0])

        decoder.final_layernorm.register_forward_hook(on_the_whole_sequence)
        adapting("lora", {"target_modules": ["extra", "linear_fc2"]})(chunks)
        set_sync(decoder.extra.to_wrap.weight, Sync.AVERAGE)  # later, as another patch would
        return chunks

    job = bridge_job(hf_config("qwen3"), adapt, batches=Batches(128), attention_dropout=0.0)
    assert unpatched(job, SP).wrong
    assert is_right(patched(job, SP))


@pytest.mark.parametrize("layout", [Layout(2), full(Layout(dp=2))], ids=str)
def test_a_sound_job_computes_what_it_did(layout):
    job, sound = adapted_job("qwen3"), {"average_in_collective": False}
    assert patched(job, layout, **sound).is_identical_to(unpatched(job, layout), norm=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("job", "layout"),
    [
        (adapted_job("deepseek_v3", peft=EVERY_LAYER, bf16=True), EP),
        (adapted_job("qwen3", "dora", bf16=True), SP),
        (vision_job(), SP),
    ],
    ids=["moe", "dora", "vision"],
)
def test_the_guard_finds_nothing_in_three_steps_from_a_new_adapter(job, layout):
    """Its second factors are zero, and the rest is as Megatron-Bridge drew it."""

    def work():
        layout.initialize()
        chunks = job.build(layout)
        as_drawn = dataclasses.replace(job, build=lambda _: chunks, distributed_optimizer=True)
        trainer = Trainer(as_drawn, layout, present_weights(SimpleNamespace(chunks=chunks)))
        for _ in range(3):
            trainer.step()
        return guard_report()

    for report in run_patched(work, layout.world_size, {"guard": "warn"}):
        assert not report.findings
        assert len(report.steps) == 3


@pytest.mark.full
@pytest.mark.stack(NEWEST)
@pytest.mark.parametrize(
    ("model_type", "layout", "more"),
    [
        ("qwen3", Layout(2), {}),
        (
            "deepseek_v3",
            SP,
            {
                "peft": {"target_modules": ["*_down_proj", "*.shared_experts.linear_fc*"]},
                "moe_shared_expert_overlap": True,
            },
        ),
    ],
    ids=["without_sp", "shared_expert"],
)
def test_multi_lora_is_mended_on_other_layers_too(model_type, layout, more):
    job = multi_lora_job(model_type, **more)
    assert unpatched(job, layout).wrong
    assert is_right(run_on_layout(job, layout, {}))


@pytest.mark.full
@pytest.mark.stack(OLDER)
def test_images_spread_over_cp_ranks_train_the_tower_as_one_rank_does():
    job, layout = vision_job(vision_dp_when_cp=True), Layout(cp=2)
    assert all("vision_model" in name for name in unpatched(job, layout).wrong or ["none"])
    assert is_right(patched(job, layout))


@pytest.mark.full
def test_a_trainer_that_leaves_the_mtp_stage_out_of_the_embeddings_group_is_stopped():
    config, layout = hf_config("qwen3"), Layout(pp=3)
    fields = {"batches": Batches(128, layout=layout), "mtp_num_layers": 1}
    weights = run_on_one_rank(bridge_job(config, **fields)).weights
    job = bridge_job(config, **fields, pipeline_model_parallel_layout="Et|tm|L")
    with stops_with("mtp_stage_embedding", "the MTP stage is not in"):
        run_patched(lambda: Trainer(job, layout, weights).step(), 3, {})


@pytest.mark.full
@pytest.mark.stack(OLDER)
def test_a_rank_that_waits_for_an_unpatched_one_to_start_equal_says_so():
    def work():
        EP.initialize()
        if dist.get_rank() == 1:
            dist.barrier()  # it goes its own way
            return ()
        apply()
        patch = importlib.import_module("mcore_gradfix.patches.megatron_bridge.adapter_ep_start")
        patch._PATIENCE_SECONDS = 0.2
        with mock.patch("torch.distributed.broadcast"):  # or it would hang
            adapted_job("qwen3_moe").build(EP)
        dist.barrier()
        return status()["adapter_ep_start"].warnings

    assert "rank 1 has not applied this patch" in run_patched(work, 2, None)[0][0]


@pytest.mark.full
@pytest.mark.stack(OLDER)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_late_apply_stops_only_if_the_shared_adapters_copies_differ(is_loaded):
    job, layout = adapted_job("qwen3_moe"), Layout(dp=2, ep=2)
    weights = run_on_one_rank(job).weights

    def work():
        trainer = Trainer(job, layout, weights)
        for name, parameter in trainer.model.named_parameters():
            if ".experts." in name and ".adapter." in name and not is_loaded:
                parameter.data *= 1 + dist.get_rank()
        apply()
        return trainer.step().loss

    with contextlib.nullcontext() if is_loaded else stops_with("adapter_ep_start", "differ"):
        assert len({*run_patched(work, 2, None)}) == 1


@pytest.mark.full
def test_dora_on_experts_stops_unless_etp_is_tp():
    job = adapted_job("qwen3_moe", "dora", moe_grouped_gemm=False)
    weights = run_patched(lambda: Trainer(job, Layout(), None).weights, 1, None)[0]

    def build(layout):
        """And no step, in which these releases crash on experts with DoRA, patched or not."""
        run_patched(lambda: bool(Trainer(job, layout, weights)), 2, {"strict": True})

    build(Layout(2, sp=True, etp=2))
    with stops_with("dora_tp", "Set ETP = TP"):
        build(EP)
