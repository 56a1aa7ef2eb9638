"""Recordings of Megatron's real optimizers, on the layouts that the catalogue's rows leave out."""

import dataclasses
import functools

import pytest
import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from mcore_gradfix.diff import diff
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.jobs import run_on_one_rank
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.models import MODELS
from mcore_gradfix.rigs.quadratic import Setup

from .support import record, unjudged, wrong


def as_new(name, weight):
    """The constants that a model starts with, when it is not loaded from a checkpoint."""
    is_norm = "norm" in name
    return torch.full_like(weight, is_norm) if is_norm or "lora_B" in name else weight


def compare(
    folder, model, layout, steps=1, taken=3, lora=False, before_step=None, patches=None, **config
):
    floor = config.pop("floor", False)
    batches = Batches(128, config.pop("packed", False), layout)
    job = MODELS[model].job(lora, batches=batches, **config)
    job = dataclasses.replace(job, distributed_optimizer=True)
    weights = {name: as_new(name, each) for name, each in run_on_one_rank(job, {}).weights.items()}

    def train(layout, change=None):
        trainer = Trainer(job, layout, weights)
        if change:
            change(trainer)
        for _ in range(taken if lora else steps):
            trainer.step()

    record(folder / "a", lambda: train(Layout()), 1, steps, {})
    work = functools.partial(train, layout, before_step)
    return diff(
        folder / "a", record(folder / "b", work, layout.world_size, steps, patches or {}, floor)
    )


@pytest.mark.parametrize(
    ("model", "layout", "options"),
    [
        ("tied", Layout(pp=2, dp=2), {}),
        ("MoE", Layout(2, True, ep=2, cp=2), {"packed": True}),
        pytest.param("dense", Layout(2, pp=2), {"bf16": True}, marks=pytest.mark.full),
        pytest.param("MLA", Layout(2, True, ep=2, dp=2), {"lora": True}, marks=pytest.mark.full),
        pytest.param("MTP", Layout(2, True, pp=2), {}, marks=pytest.mark.full),
        pytest.param("MoE", Layout(2, True, ep=2, etp=2, dp=2), {}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_sound_layout_matches_tensor_by_tensor(model, layout, options, tmp_path):
    report = compare(tmp_path, model, layout, **options)
    assert (report.ok, report.warnings) == (True, ()), str(report)
    assert report.grad_norm
    assert all(".experts." in name for name in report.zero)
    assert not any("*" in each.tensor for each in report.tensors)  # none had to be pooled


@pytest.mark.full  # test_verdicts.py has this in plain torch
def test_a_new_adapter_is_recorded_until_lora_a_has_a_gradient(tmp_path):
    layout, options = Layout(2, True), {"lora": True, "patches": {"skip": "lora_tp_sync"}}
    first = compare(tmp_path / "1", "gated delta net", layout, **options)
    assert {row.name for row in first.rows if row.patches == ("lora_tp_sync",)} == {
        "layers.*.self_attention.out_proj.lora_B.weight"
    }
    later = compare(tmp_path / "2", "gated delta net", layout, lora=True)
    assert (later.ok, later.steps, later.zero) == (True, 2, ())
    short = compare(tmp_path / "3", "gated delta net", layout, taken=1, lora=True)
    assert short.verdict == "not_judged" and all("lora_A" in name for name in unjudged(short))


def test_in_bf16_a_factor_of_1_1_is_found_in_one_layer(tmp_path):
    def plant(trainer):
        step, layer = trainer.optimizer.step, trainer.model.decoder.layers[1]

        def with_a_factor():
            layer.mlp.linear_fc1.weight.main_grad *= 1.1
            layer.mlp.linear_fc1.layer_norm_weight.main_grad *= 1.1
            return step()

        trainer.optimizer.step = with_a_factor

    report = compare(tmp_path, "dense", Layout(2, True), before_step=plant, bf16=True)
    assert wrong(report).keys() == {
        f"decoder.layers.1.mlp.linear_fc1.{name}" for name in ("weight", "layer_norm_weight")
    }, str(report)
    assert not any(row.patches for row in report.rows)


def closed_form(setup):
    model = setup.module()
    model(torch.tensor(1.5)).backward()
    torch.optim.AdamW(model.parameters(), 1e-3).step()


def steps_of(setup, factors, is_decoupled=False, **options):
    setup.initialize()
    model = setup.wrap(setup.ddp_config())
    if is_decoupled:  # as later releases do by themselves
        model.param_and_grad_buffer.use_precision_aware_optimizer = True
    config = OptimizerConfig(
        lr=1e-3, clip_grad=0.0, use_distributed_optimizer=setup.fsdp, **options
    )
    optimizer = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
    for factor in factors:
        model.zero_grad_buffer()
        optimizer.scale_loss(factor * model(torch.tensor(1.5))).backward()
        finalize_model_grads([model])
        optimizer.step()


@pytest.mark.full
@pytest.mark.parametrize(("factor", "is_decoupled"), [(1, False), (2, False), (1, True)])
def test_megatron_fsdp_against_plain_torch(factor, is_decoupled, tmp_path):
    setup = Setup(fsdp=True)
    plain = record(tmp_path / "a", lambda: closed_form(setup))
    options = {"use_precision_aware_optimizer": is_decoupled}
    work = functools.partial(steps_of, setup, [factor], is_decoupled, **options)
    report = diff(plain, record(tmp_path / "b", work, 2, patches={}))
    assert report.ok == (factor == 1), str(report)
    assert (len(report.tensors), report.b.modes) == (3, ("FSDP",))
    assert [*wrong(report).values()] == ["counted DP times"] * (3 if factor == 2 else 0)


def test_a_release_whose_optimizer_misses_the_gradients_is_seen_to_make_no_update(tmp_path):
    setup = Setup(fsdp=True)
    plain = record(tmp_path / "a", lambda: closed_form(setup))
    work = functools.partial(steps_of, setup, [1], use_precision_aware_optimizer=True)
    report = diff(plain, record(tmp_path / "b", work, 2))
    assert (wrong(report), report.updates[0].worst.diagnosis) == ({}, "no update")


def test_in_fp16_the_loss_scale_is_taken_off_and_an_overflow_is_no_step(tmp_path):
    setup = Setup(model={"fp16": True, "params_dtype": torch.float16})
    half = {"fp16": True, "params_dtype": torch.float16, "loss_scale": 8}
    work = functools.partial(steps_of, setup, [1e6, 1], **half)
    report = diff(
        record(tmp_path / "a", lambda: closed_form(setup)), record(tmp_path / "b", work, 2)
    )
    assert (report.ok, len(report.tensors), report.tolerance.dtype) == (True, 3, "fp16")


def test_megatrons_default_dropout_is_named_with_its_flags(tmp_path):
    report = compare(tmp_path, "dense", Layout(2, True), hidden_dropout=0.1, attention_dropout=0.1)
    assert report.verdict == "not_judged"
    assert sorted(str(report).splitlines()[-1].split()[::2]) == [
        "--attention-dropout",
        "--hidden-dropout",
    ]


@pytest.mark.full
def test_the_noise_floor_of_a_sharded_job_keeps_its_replicas_equal(tmp_path):
    layout = Layout(2, True, ep=2)
    report = compare(tmp_path, "MoE", layout, floor=True)
    assert report.ok and report.has_noise_floor, str(report)
    assert diff(tmp_path / "b", tmp_path / "b" / "noise-floor").ok


def test_two_runs_that_miscount_their_norm_alike_do_not_pass(tmp_path):
    for name in "12":
        compare(tmp_path / name, "dense", Layout(2), patches={"skip": "grad_norm_shards"})
    report = diff(tmp_path / "1" / "b", tmp_path / "2" / "b")
    assert report.verdict == "not_judged" and "on one rank" in str(report)
