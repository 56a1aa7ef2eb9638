"""The guard changes nothing, and splits no ranks, whatever the model holds."""

import contextlib
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import get_cuda_rng_tracker

import mcore_gradfix
from mcore_gradfix import GuardError, GuardReport
from mcore_gradfix.harness.jobs import present_weights
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched

from .gpt import BF16_WITH_DROPOUT, builder
from .toy import (
    FAULTS,
    FAULTY,
    SHARD,
    SOUND,
    SUM,
    TP2,
    Toy,
    Weight,
    agreed,
    complete,
    guard,
    partial,
    rank,
    unjudged,
    verdicts,
)


def test_training_is_bit_identical():
    layout = Layout(2, True, dp=2)
    options = {"distributed_optimizer": True, "overlap_grad_reduce": True}
    build = builder(layout, options, **BF16_WITH_DROPOUT, num_layers=1)

    def train():
        torch.manual_seed(0)
        trainer = build()
        steps = [trainer.step() for _ in range(3)]
        tensors = [
            *(grad for step in steps for grad in step.grads.values()),
            *present_weights(trainer).values(),
            *get_cuda_rng_tracker().get_states().values(),
            torch.get_rng_state(),
        ]
        bits = [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors]
        return (bits, [(step.loss, step.grad_norm) for step in steps]), mcore_gradfix.guard_report()

    plain = run_patched(train, layout.world_size, {"strict": True})
    guarded = run_patched(train, layout.world_size, {"strict": True, "guard": "raise"})
    assert [state for state, _ in guarded] == [state for state, _ in plain]
    assert {report for _, report in plain} == {GuardReport()}
    assert {report for _, report in guarded} == {GuardReport(steps=(1, 2, 3))}


def test_all_ranks_raise_together_though_few_hold_the_fault():
    """It is on the last stage, and only one DP rank keeps its gradient."""
    layout = Layout(2, True, dp=2, pp=2)
    faults = {
        "counted TP times": Weight(complete, SUM),
        "counted more than once in the gradient norm": Weight(complete, SHARD),
    }

    def report_of_raising(verdict):
        guard("raise")
        weights = {**SOUND, "last": faults[verdict]} if rank() >= 4 else SOUND
        toy = Toy(weights, layout, ddp={"use_distributed_optimizer": True})
        before = toy.model["left"].clone()
        with pytest.raises(
            GuardError, match=f"{verdict}, at step 1, on pipeline stage 1"
        ) as raised:
            toy.train()
        dist.barrier()
        assert toy.model["left"].equal(before)
        assert raised.value.findings == mcore_gradfix.guard_report().findings
        return mcore_gradfix.guard_report()

    reports = agreed(lambda: [report_of_raising(verdict) for verdict in faults], layout)
    assert [verdicts(report) for report in reports] == [{"last": verdict} for verdict in faults]


def test_ranks_that_hold_different_parameters_or_lack_gradients():
    def on_first_rank(shape, name, step):
        return None if rank() else complete(shape, name, step)

    def work():
        weights = {
            **({"mine": Weight(partial)} if rank() else {}),
            "frozen_here": Weight(partial, frozen=rank() == 0),
            "frozen": Weight(complete, SUM, frozen=True),
            "unused": Weight(lambda *_: None, SUM),
            "one_sided": Weight(on_first_rank),
            "one_sided_sum": Weight(on_first_rank, SUM),
            "uneven": Weight(partial, {"tensor_model_parallel": True}, shape=(5 + rank(), 8)),
            **FAULTY,
        }
        guard()
        Toy(weights).train(2)
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert verdicts(report) == {**FAULTS, "one_sided": "never reduced"}
    assert unjudged(report, "only some") == {"mine", "frozen_here"}
    assert unjudged(report) == {"mine", "frozen_here", "unused"}


def test_a_pipeline_stage_with_nothing_to_train():
    layout = Layout(2, True, pp=2)

    def work():
        guard()
        toy = Toy(FAULTY if rank() >= 2 else {"frozen": Weight(complete, frozen=True)}, layout)
        toy.ddp.forward = lambda step: toy.model(step) + torch.zeros((), requires_grad=True)
        toy.train(2)
        return mcore_gradfix.guard_report()

    report = agreed(work, layout)
    assert (verdicts(report), report.unjudged) == (FAULTS, ())


def test_dp_ranks_that_train_different_parameters():
    layout = Layout(dp=2)

    def work():
        guard()
        Toy({name: Weight(partial, frozen=name == "ab"[rank()]) for name in "ab"}, layout).train()
        return mcore_gradfix.guard_report()

    (finding,) = agreed(work, layout).findings
    assert finding.evidence.startswith("DP ranks do not train the same parameters")


def test_an_error_inside_the_guard_on_one_rank_is_reported_and_harms_nothing():
    layout = Layout(2, True, dp=2)
    parts = ("trainable_params", "aliasing.judge", "tensor_parallel.judge", "grad_norm.counted_by")

    def train_with_broken(part):
        broken = mock.patch(f"mcore_gradfix.guard.step_check.{part}", side_effect=KeyError(part))
        guard("raise")
        with broken if rank() == 1 else contextlib.nullcontext():
            return Toy(SOUND, layout).train(2), mcore_gradfix.guard_report()

    outcomes = agreed(lambda: {part: train_with_broken(part) for part in parts}, layout)
    for part, (updated, report) in outcomes.items():
        assert (updated, report.findings) == ([True, True], ()), part
        assert any(f"failed with KeyError({part!r})" in each.why for each in report.unjudged), part


def test_a_wrapper_that_it_cannot_read_is_said_aloud(capfd):
    def work():
        guard("raise")
        toy = Toy(FAULTY)
        del toy.ddp.expert_parallel_buffers  # as FSDP's wrappers lack it
        reductions = sys.modules["megatron.core.distributed.finalize_model_grads"]
        reductions._allreduce_non_tensor_model_parallel_grads([toy.ddp], toy.config)
        reductions.reset_model_temporary_tensors(toy.config, [toy.ddp])
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert (report.steps, report.findings) == ((), ())
    assert "the whole model, since it is not in Megatron's Distrib" in report.unjudged[0].why
    assert capfd.readouterr().err.count("guard: not judging this model") == 1


def test_it_keeps_out_of_a_cuda_graph():
    def work():
        guard("raise")
        toy = Toy(FAULTY)
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            toy.backward()
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert report.steps == ()
    assert "captured in a CUDA graph" in report.unjudged[0].why


def test_a_weight_that_it_cannot_read_is_listed():
    class Quantised(torch.nn.Parameter):
        pass

    def work():
        guard()
        toy = Toy({**SOUND, **FAULTY})
        toy.model["shard"].__class__ = Quantised
        toy.train()
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert (verdicts(report), unjudged(report, "quantised")) == (FAULTS, {"shard"})


def test_collectives_are_few_and_small_whatever_the_model_and_none_after_the_first_steps():
    layout = Layout(2, True, dp=2)

    def added_by_the_guard(copies, shape):
        weights = {
            f"{n}{i}": Weight(w.gradient, w.tags, w.values, shape)
            for n, w in SOUND.items()
            for i in range(copies)
        }
        guard()
        toy, steps = Toy(weights, layout), []
        for _ in range(4):
            calls.clear()
            toy.train()
            steps.append((Counter(call[:2] for call in calls), sum(call[2] for call in calls)))
        assert mcore_gradfix.guard_report() == GuardReport(steps=(1, 2, 3))
        return steps

    def count(name):
        original = getattr(dist, name)

        def counted(*args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("mcore_gradfix."):
                sent = args[name == "all_gather"]
                calls.append(
                    (name, tuple(dist.get_process_group_ranks(kwargs["group"])), sent.nbytes)
                )
            return original(*args, **kwargs)

        setattr(dist, name, counted)

    def work():
        for name in ("all_gather", "all_reduce"):
            count(name)
        small, many, large = (
            added_by_the_guard(*size) for size in ((1, (16, 16)), (8, (16, 16)), (1, (128, 128)))
        )
        assert [counts for counts, _ in small] == [counts for counts, _ in many]
        assert small == large
        return [counts.total() for counts, _ in small]

    calls = []
    assert agreed(work, layout) == [10, 6, 6, 0]


def test_the_guard_is_off_by_default():
    def work():
        mcore_gradfix.apply()
        Toy(FAULTY).train()
        return mcore_gradfix.guard_report()

    assert agreed(work, TP2) == GuardReport()
