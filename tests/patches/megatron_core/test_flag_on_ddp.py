"""`average_in_collective` on classic DDP: which value it gets, and that the gradient is right."""

import contextlib
import copy
import dataclasses
import sys

import pytest
import torch
from mcore_gradfix.patches.megatron_core import _ddp
from megatron.core import nccl_allocator
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.quadratic import FLAG, Setup
from tests.patches.failures import raises_on_a_rank
from tests.patches.runs import spot
from tests.support import older_than

STRICT = {"strict": True}
SCATTER = {"use_distributed_optimizer": True}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 800}
FP32_ACCUMULATION = {**SCATTER, "reduce_scatter_with_fp32_accumulation": True}
GTP = [] if older_than("megatron-core", "0.21") else [spot(Setup(4, gtp=2), "GTP")]
SHARP = [(Setup(4, instances=2, sharp="dp_replica"), "SHARP")]
if older_than("megatron-core", "0.19") or not older_than("megatron-core", "0.20"):
    SHARP.append((Setup(sharp="dp"), "SHARP"))  # 0.19 crashes on this by itself

PATHS = {
    "all-reduce": Setup(),
    "reduce-scatter": Setup(ddp=SCATTER),
    "overlapped all-reduce": Setup(ddp=OVERLAP),
    "overlapped reduce-scatter": Setup(ddp=SCATTER | OVERLAP),
    "DP=3": Setup(3),
    "DP=3, reduce-scatter": Setup(3, ddp=SCATTER),
    "one rank": Setup(1),
    "CP": Setup(4, cp=2),
    "experts": Setup(4, ep=2),
    "experts, overlapped reduce-scatter": Setup(4, ep=2, ddp=SCATTER | OVERLAP),
    "experts with more replicas than DP": Setup(4, tp=2, ep=1),
    "experts without replicas": Setup(4, tp=2, ep=4),
    "two optimizer instances": Setup(4, ep=2, instances=2),
}


def name_by_reason(value):
    return value if isinstance(value, str) else ""


ON_EVERY_RELEASE = {"experts, overlapped reduce-scatter"}


@pytest.mark.parametrize(
    "path", [spot(path) if path in ON_EVERY_RELEASE else path for path in PATHS]
)
def test_the_flag_becomes_true_and_the_gradient_is_the_same_with_either(path):
    before, after = PATHS[path].run(), PATHS[path].run(STRICT)
    assert (before.flag, after.flag) == (False, True)
    assert before.is_right
    assert after.is_right
    assert "same gradient" in after.status[FLAG].changes[0]


def test_the_collective_really_averages(monkeypatch):
    ops, all_reduce = [], torch.distributed.all_reduce

    def recording(tensor, op, **options):
        ops.append(op.name)
        return all_reduce(tensor, op=op, **options)

    monkeypatch.setattr(torch.distributed, "all_reduce", recording)

    def work():
        Setup().initialize()
        Setup().step(Setup().wrap(Setup().ddp_config()))
        return ops

    assert run_patched(work, 2, None) == [["SUM"]] * 2
    assert run_patched(work, 2, STRICT) == [["AVG"]] * 2


@pytest.mark.parametrize("value", [True, False])
def test_a_value_in_the_config_is_honoured(value):
    outcome = Setup().run(STRICT, **{FLAG: value})
    assert outcome.flag is value
    assert outcome.is_right
    assert not outcome.status[FLAG].changes


@pytest.mark.parametrize("value", [True, False])
def test_the_value_passed_to_apply_beats_the_config(value):
    outcome = Setup().run({**STRICT, FLAG: value}, **{FLAG: not value})
    assert outcome.flag is value
    assert outcome.is_right


def assigned_false():
    config = DistributedDataParallelConfig()
    config.average_in_collective = False
    return config


def positional_false():
    defaults = DistributedDataParallelConfig()
    return DistributedDataParallelConfig(*dataclasses.astuple(defaults))


def copy_of_given_false():
    return copy.deepcopy(DistributedDataParallelConfig(**{FLAG: False}))


def made_before_apply():
    mcore_gradfix.revert()
    config = DistributedDataParallelConfig()
    mcore_gradfix.apply()
    return config


@pytest.mark.parametrize(
    "make_config", [assigned_false, positional_false, copy_of_given_false, made_before_apply]
)
def test_a_false_that_may_be_the_users_is_kept(make_config):
    def work():
        mcore_gradfix.apply(**STRICT)
        Setup().initialize()
        return Setup().wrap(make_config()).ddp_config.average_in_collective

    assert run_ranks(work, 1) == [False]


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (Setup(per_token=True), "per-token loss"),
        (Setup(ddp=FP32_ACCUMULATION), "fp32-accumulating"),
        *SHARP,
        (Setup(ddp={"nccl_ub": True}), "user buffers"),
        (Setup(model={"fp16": True, "params_dtype": torch.float16}), "fp16 buffer"),
        *GTP,
    ],
    ids=name_by_reason,
)
def test_true_is_not_chosen_where_it_is_unsafe(setup, reason, monkeypatch):
    # NCCL's allocator is compiled against CUDA.
    for function in ("init", "create_nccl_mem_pool", "nccl_mem"):
        monkeypatch.setattr(nccl_allocator, function, lambda *a, **k: contextlib.nullcontext())
    outcome = setup.run(STRICT)
    assert not outcome.flag
    assert reason in outcome.status[FLAG].notes[0]
    assert outcome.is_identical_to(setup.run())


def test_fp16_parameters_with_an_fp32_buffer_are_safe():
    fp16 = {"fp16": True, "params_dtype": torch.float16}
    assert Setup(model=fp16, ddp={"grad_reduce_in_fp32": True}).run(STRICT).flag


@pytest.mark.parametrize(
    ("backend", "size", "sharp", "reason"),
    [
        ("nccl", 8, False, None),
        ("gloo", 8, None, None),
        ("nccl", 8, True, "SHARP is on"),
        ("nccl", 8, None, "SHARP may be on"),
        ("nccl", 1, False, "one rank"),
        ("hccl", 8, False, "not gloo or NCCL"),
    ],
)
def test_which_backends_are_trusted_to_average(backend, size, sharp, reason):
    found = _ddp.why_group_is_a_risk(backend, size, sharp)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (Setup(per_token=True), "per-token loss"),
        (Setup(ddp=FP32_ACCUMULATION), "fp32-accumulating"),
        (Setup(ddp=FP32_ACCUMULATION | OVERLAP), "fp32-accumulating"),
        *GTP,
    ],
    ids=name_by_reason,
)
def test_a_true_that_would_crash_is_cleared_with_the_reason(setup, reason):
    with raises_on_a_rank("AssertionError"):
        setup.run(**{FLAG: True})

    outcome = setup.run({}, **{FLAG: True})
    assert not outcome.flag
    assert outcome.is_right
    assert reason in outcome.status[FLAG].warnings[0]
    with raises_on_a_rank(f"GradfixError: .*{reason}"):
        setup.run({**STRICT, FLAG: True})


@pytest.mark.full
def test_group_sizes_whose_scale_factors_are_not_exactly_equal():
    """5/3/5 != 1/3 in floating point. No smaller world has such a pair of sizes."""
    setup = Setup(15, tp=5, ep=3)
    outcome = setup.run({}, **{FLAG: True})
    assert outcome.is_right
    if older_than("megatron-core", "0.21"):
        assert "compares scale factors exactly" in outcome.status[FLAG].warnings[0]
        with raises_on_a_rank("AssertionError"):
            setup.run(**{FLAG: True})
    else:
        assert outcome.flag
        assert not outcome.status[FLAG].warnings


@pytest.mark.parametrize("measured", [0, 1])
def test_chunks_that_share_a_config_get_equal_copies_and_one_optimizer(measured):
    setup = Setup(ddp=SCATTER)

    def build():
        shared = setup.ddp_config()
        chunks = [setup.wrap(shared), setup.wrap(shared, disable_bucketing=True)]
        assert shared == setup.ddp_config()
        for chunk in chunks:
            setup.step(chunk)
        optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=1e-3, **SCATTER), chunks, use_gloo_process_groups=False
        )
        assert optimizer.step()[0]
        return chunks[measured]

    outcome = setup.run(STRICT, build)
    assert outcome.flag
    assert outcome.is_right


@pytest.mark.parametrize("per_token", [False, True])
def test_a_config_shared_with_a_per_token_model_suits_both(per_token):
    def build():
        shared = Setup().ddp_config()
        return {each: Setup(per_token=each).wrap(shared) for each in (False, True)}[per_token]

    outcome = Setup(per_token=per_token).run(STRICT, build)
    assert outcome.flag != per_token
    assert outcome.is_right


@pytest.mark.parametrize("accumulating_model_comes", ["first", "second"])
def test_another_models_fp32_accumulation_does_not_crash_ours(accumulating_model_comes):
    """It replaces the reduce-scatter of the whole process with one that can only sum."""
    setup = Setup(4, ep=2, ddp=SCATTER)

    def build():
        if accumulating_model_comes == "first":
            setup.wrap(setup.ddp_config(**FP32_ACCUMULATION))
        model = setup.wrap(setup.ddp_config())
        setup.wrap(setup.ddp_config(**FP32_ACCUMULATION))
        return model

    outcome = setup.run(STRICT, build)
    assert not outcome.flag
    assert outcome.is_right


@pytest.mark.parametrize("value", [None, True])
def test_apply_after_the_model_was_built_says_that_it_came_too_late(value):
    def build():
        model = Setup().wrap(Setup().ddp_config())
        mcore_gradfix.apply(average_in_collective=value)
        return model

    outcome = Setup().run(build=build)
    assert not outcome.flag
    assert outcome.is_right
    (message,) = outcome.status[FLAG].warnings if value else outcome.status[FLAG].notes
    assert "came too late" in message


def test_revert_restores_megatrons_own_functions():
    def work():
        ddp = sys.modules[_ddp.MODULE].DistributedDataParallel
        classes = (ddp, *ddp.__bases__, DistributedDataParallelConfig)
        before = [dict(vars(cls)) for cls in classes]
        mcore_gradfix.apply(**STRICT)
        assert all(dict(vars(cls)) != old for cls, old in zip(classes, before, strict=True))
        mcore_gradfix.revert()
        assert [dict(vars(cls)) for cls in classes] == before
        Setup().initialize()
        return Setup().wrap(Setup().ddp_config()).ddp_config.average_in_collective

    assert run_ranks(work, 1) == [False]


@pytest.mark.parametrize(
    ("capability", "variable", "hip", "is_left"),
    [
        ((9, 0), None, None, True),
        ((10, 0), "1", None, True),
        ((9, 0), "0", None, False),
        ((8, 0), None, None, False),
        ((9, 4), None, "6.4", False),
    ],
    ids=["Hopper", "Blackwell", "NVLS off", "Ampere", "AMD"],
)
def test_the_default_does_not_give_up_nvls(capability, variable, hip, is_left, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("NCCL_NVLS_ENABLE", variable or "")
    assert ("NVLS" in (_ddp.why_group_is_a_risk("nccl", 8, False) or "")) == is_left


@pytest.mark.parametrize(
    ("world", "in_fp32", "options", "flag"),
    [
        (3, False, {}, False),
        (2, False, {}, True),
        (3, True, {}, True),
        (3, False, {FLAG: True}, True),
    ],
    ids=["1/3 in bf16", "1/2 in bf16", "1/3 in fp32", "asked for"],
)
def test_the_default_does_not_round_the_mean_in_bf16(world, in_fp32, options, flag):
    setup = Setup(world, model={"bf16": True, "params_dtype": torch.bfloat16})
    outcome = setup.run({"strict": True, **options}, grad_reduce_in_fp32=in_fp32)
    assert outcome.flag == flag
    assert (
        any("rounds 1/3, which is then 0.195% off" in note for note in outcome.status[FLAG].notes)
        != flag
    )
