"""Each kind of adapter, with each axis and each option of the recipes, pair by pair."""

import dataclasses
import importlib.metadata
import random
from types import SimpleNamespace

import pytest

from mcore_gradfix import guard_report
from mcore_gradfix.check import Layout
from mcore_gradfix.harness.runs import run_patched, run_step
from mcore_gradfix.patching.releases import is_older
from mcore_gradfix.rigs.pairs import covering
from mcore_gradfix.rigs.suites import MEGATRON_BRIDGE
from tests.patches.rows import is_right

pytestmark = pytest.mark.full

OFF_ON = (False, True)
SETTINGS = {
    "kind": ("lora", "canonical_lora", "dora", "each_expert", "shared_outer"),
    "model": ("qwen3", "qwen3_moe", "deepseek_v3", "qwen3_next"),
    "tensor": ("", "tp", "sp", "etp"),  # each has those before it
    "other": ("", "dp", "cp", "pp", "vpp"),
    "ep": OFF_ON,
    "recompute": ("", "selective", "full"),
    "optimizer": ("plain", "distributed", "overlapped"),
    "option": ("", "a2a_experimental", "sequence_parallel_input_regather", "normalize_moe_lora"),
    **dict.fromkeys(("packed", "grouped", "fused", "overlap", "router", "own_trainer"), OFF_ON),
}
_OF_EXPERTS = {
    "each_expert": {"share_expert_adapters": False},
    "shared_outer": {"experts_shared_outer_loras": True},
}
_SINCE = {
    **dict.fromkeys(("each_expert", "normalize_moe_lora", "qwen3_next"), "0.5"),
    **dict.fromkeys(("shared_outer", "sequence_parallel_input_regather"), "0.6"),
}
_RELEASE = importlib.metadata.version("megatron-bridge")


def layout_of(job):
    tp, other = 2 if job.tensor else 1, job.other
    sizes = {axis: 2 if other == axis else 1 for axis in ("dp", "cp", "vpp")}
    sizes |= {"pp": 2 if other in ("pp", "vpp") else 1, "etp": 2 if job.tensor == "etp" else 1}
    return Layout(tp, sp=job.tensor in ("sp", "etp"), ep=2 if job.ep else 1, **sizes)


def is_possible(settings):
    """Megatron refuses the others, or they crash on one rank too."""
    job = SimpleNamespace(**settings)
    layout, has_experts = layout_of(job), job.model != "qwen3"
    return not any(
        (
            layout.world_size == 1,
            any(
                is_older(_RELEASE, _SINCE[v])
                for v in (job.kind, job.model, job.option)
                if v in _SINCE
            ),
            layout.ep * layout.etp > layout.tp * layout.cp * layout.dp,
            job.router and is_older(_RELEASE, "0.5"),
            has_experts and job.tensor == "tp",
            not has_experts and (job.ep or job.router or job.tensor == "etp"),
            job.kind in _OF_EXPERTS and not (has_experts and job.grouped),
            job.kind == "shared_outer" and job.tensor == "etp",
            job.kind == "canonical_lora" and job.model == "qwen3_next",
            job.kind == "canonical_lora" and job.option not in ("", "normalize_moe_lora"),
            job.kind == "dora" and (job.option or job.router),
            job.kind == "dora" and job.model == "deepseek_v3" and job.packed,
            job.overlap and job.model not in ("deepseek_v3", "qwen3_next"),
        )
    )


def targets_of(job):
    attention = ["linear_qkv", "linear_proj", "in_proj", "out_proj", "*_up_proj", "*_down_proj"]
    if job.kind == "dora":  # it knows no routed experts, and before 0.8 no duplicated linear
        mlps = ["*.mlp.linear_fc*", "*.shared_experts.linear_fc*"]
        return [*attention[: -1 if is_older(_RELEASE, "0.8") else None], *mlps]
    if job.kind == "canonical_lora":
        split = ["linear_q", "linear_k", "linear_v", "linear_fc1_up", "linear_fc1_gate"]
        return [*split, *attention[1:], "linear_fc2", *["router"] * job.router]
    return [*attention, "linear_fc1", "linear_fc2", *["router"] * job.router]


def build(job, layout):
    from mcore_gradfix.harness.batches import Batches
    from mcore_gradfix.rigs.megatron_bridge import adapted_job

    peft = {"target_modules": targets_of(job), **_OF_EXPERTS.get(job.kind, {})}
    model = {"num_hidden_layers": 4} if layout.vpp > 1 else {}
    if model and job.model == "qwen3_next":
        model["layer_types"] = ["linear_attention", "full_attention"] * 2
    fields = {
        "moe_grouped_gemm": job.grouped,
        "gradient_accumulation_fusion": job.fused,
        "moe_shared_expert_overlap": job.overlap,
        "recompute_granularity": job.recompute or None,
    }
    if job.recompute == "full":
        fields |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    made = adapted_job(
        job.model,
        "lora" if job.kind in _OF_EXPERTS else job.kind,
        peft | ({job.option: True} if job.option else {}),
        model,
        Batches(128, job.packed, layout),
        job.own_trainer,
        **fields,
    )
    return dataclasses.replace(
        made,
        distributed_optimizer=job.optimizer != "plain",
        overlap_grad_reduce=job.optimizer == "overlapped",
    )


def name_of(settings):
    return "-".join(name if value is True else value for name, value in settings.items() if value)


def jobs():
    """A pair counts as possible if some job that was drawn has it."""
    chance = random.Random(0)
    drawn = ({name: chance.choice(each) for name, each in SETTINGS.items()} for _ in range(30_000))
    return [dict(job) for job in covering(tuple(job.items()) for job in filter(is_possible, drawn))]


def pytest_generate_tests(metafunc):
    is_wanted = any(map(metafunc.config.getoption, ("full", "rest")))  # drawing takes seconds
    chosen = jobs() if is_wanted else [dict.fromkeys(SETTINGS, "")]
    metafunc.parametrize("settings", chosen, ids=name_of)


def test_patched_it_matches_one_rank_and_nothing_warns(settings):
    MEGATRON_BRIDGE.load()
    from mcore_gradfix.harness.trainer import Trainer

    layout = layout_of(SimpleNamespace(**settings))
    job = build(SimpleNamespace(**settings), layout)

    def step(where, weights):
        trainer = Trainer(job, where, weights)
        if job.overlap_grad_reduce:
            trainer.forward_backward()  # Megatron overlaps only from its second step on
        found = trainer.step()
        assert not guard_report().findings
        return found

    (reference,) = run_patched(lambda: step(Layout(), None), 1, None)
    patches = {"guard": "warn"}
    run = run_step(lambda: step(layout, reference.weights), layout.world_size, reference, patches)
    assert not run.wrong
    assert is_right(run)
    ours = (each for rank in run.statuses for each in rank.values())
    assert not [each.warnings for each in ours if each.warnings and "bridge" in each.package]
