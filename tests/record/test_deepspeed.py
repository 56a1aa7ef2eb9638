"""Recordings of DeepSpeed's real engine, against plain torch."""

import functools

import deepspeed
import pytest
import torch
import torch.distributed as dist

from mcore_gradfix.diff import diff
from mcore_gradfix.frameworks import deepspeed as framework
from mcore_gradfix.harness.runs import run_patched

from .support import record, unjudged, wrong
from .train import SAMPLES, Model, Script, sample

pytestmark = pytest.mark.spot
full = functools.partial(pytest.param, marks=pytest.mark.full)

BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def train(stage, config=(), zero=(), loses_one=False, rate=1e-3):
    deepspeed.init_distributed("gloo")
    model, ranks = Model(), dist.get_world_size()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=rate),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": SAMPLES // ranks,
            "gradient_clipping": 0.1,
            "zero_optimization": {"stage": stage, **dict(zero)},
            "zero_force_ds_cpu_optimizer": False,
            **dict(config),
        },
    )
    for number in range(dist.get_rank(), 2 * SAMPLES, ranks):
        engine.backward(engine(*sample(number)) * (not loses_one or number != SAMPLES))
        engine.step()
    return [getattr(p, "ds_tensor", p).detach().clone() for p in model.parameters()]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return record(tmp_path_factory.mktemp("plain"), Script(steps=2), steps=2)


@pytest.mark.parametrize(
    ("stage", "config", "zero"),
    [
        (0, {}, {}),
        (1, {}, {}),
        (2, BF16, {}),
        (3, {}, {}),
        pytest.param(0, BF16, {}, marks=pytest.mark.stack("deepspeed-0.14.2")),
        full(1, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}, {}),
        full(2, {}, {}),
        full(2, {}, OFFLOAD),
        full(3, BF16, {}),
        full(3, {}, OFFLOAD),
    ],
    ids=str,
)
def test_each_stage_matches_plain_torch(stage, config, zero, plain, tmp_path):
    work = functools.partial(train, stage, config, zero)
    report = diff(plain, record(tmp_path, work, 2, steps=2))
    assert (report.ok, report.steps, report.warnings) == (True, 2, ()), str(report)
    assert all(".k.bias" in name for name in report.zero)
    assert report.updates
    assert report.b.modes[0] == f"ZeRO-{stage}"
    assert report.grad_norm or stage == 0


@pytest.mark.stack("deepspeed-0.20.4")
def test_a_wrapper_that_has_adam_count_a_step_on_zeros_makes_a_smaller_update(plain, tmp_path):
    report = diff(plain, record(tmp_path, functools.partial(train, 0, BF16), 2, steps=2))
    corrected_as_in_step_2 = (0.1 / 0.19) / (0.001 / 0.001999) ** 0.5
    assert (report.verdict, wrong(report)) == ("differs", {})
    assert report.updates[-1].worst.ratio == pytest.approx(corrected_as_in_step_2, rel=0.02)


def against_torch_in_fp16(stage, folder):
    def work():
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float32, torch.float16]
        train(stage, {"fp16": {"enabled": True, "loss_scale": 128}})

    return diff(record(folder / "a", Script(dtype="fp16")), record(folder / "b", work, 2))


@pytest.mark.parametrize(
    "stage", [pytest.param(0, marks=pytest.mark.stack("deepspeed-0.14.2")), 2, full(3)]
)
def test_in_fp16_the_loss_scale_is_taken_off(stage, tmp_path):
    report = against_torch_in_fp16(stage, tmp_path)
    # Plain Adam's moments underflow in fp16, so only the gradients can be compared.
    assert (wrong(report), unjudged(report), report.tolerance.dtype) == ({}, {}, "fp16")
    assert len(report.tensors) >= 24


@pytest.mark.stack("deepspeed-0.20.4")
def test_a_release_that_takes_off_a_loss_scale_which_it_never_put_on(tmp_path):
    ratios = [row.worst.ratio for row in against_torch_in_fp16(0, tmp_path).gradients]
    assert ratios == pytest.approx([1 / 128] * 13, rel=0.01)


def test_gradients_that_are_not_in_memory_are_not_judged(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(framework, "why_unreadable", lambda _: "DeepCompile has them")
    report = diff(plain, record(tmp_path, lambda: train(1), 2, steps=2))
    assert report.verdict == "not_judged"
    assert {*unjudged(report).values()} == {"unreadable (DeepCompile has them)"}


def test_a_micro_batch_that_is_lost_in_the_second_step(plain, tmp_path):
    report = diff(plain, record(tmp_path, lambda: train(2, loses_one=True), 2, steps=2))
    assert report.steps == 2
    assert len(wrong(report)) >= 24
    assert "a micro-batch is lost" in report.cause


@pytest.mark.parametrize("stage", [full(2), 3])
def test_the_job_computes_the_same_bits(stage, tmp_path):
    without, recorded = (
        run_patched(lambda: train(stage), 2, p) for p in ({}, {"record": tmp_path})
    )
    assert len([*tmp_path.iterdir()]) == 2
    torch.testing.assert_close(recorded, without, rtol=0, atol=0)


def test_collectives_end_in_their_order_as_zero_3_takes_for_granted():
    def work():
        deepspeed.init_distributed("gloo")
        sizes = (2**22, 1)
        wholes = [torch.zeros(2 * size) for size in sizes]
        handles = [
            deepspeed.comm.all_gather_into_tensor(whole, torch.ones(size), async_op=True)
            for whole, size in zip(wholes, sizes, strict=True)
        ]
        handles[-1].wait()
        return bool(wholes[0][-1] == wholes[0][0] == 1)

    assert run_patched(work, 2, None) == [True, True]


def test_the_update_is_read_from_the_fp32_copy_where_bf16_would_hide_it(tmp_path):
    def at(rate):
        return record(tmp_path / str(rate), functools.partial(train, 2, BF16, rate=rate), 2)

    report = diff(at(1e-6), at(2e-6))
    assert not wrong(report)
    ratios = [row.worst.ratio for row in report.updates if not row.worst.ok]
    assert len(ratios) > 10 and ratios == pytest.approx([2] * len(ratios), rel=0.1)
