"""What the guard says, and does not say, about gradients that the test chooses."""

import sys

import pytest
import torch
from megatron.core.distributed import finalize_model_grads
from torch import nn

import mcore_gradfix
from mcore_gradfix.harness.layout import Layout

from .toy import (
    AVERAGE,
    FAULTS,
    FAULTY,
    SHARD,
    SOUND,
    SUM,
    Toy,
    Weight,
    agreed,
    by_tp_rank,
    complete,
    guard,
    noise,
    partial,
    rank,
    report_of,
    spot,
    trained,
    unjudged,
    verdicts,
    zeros,
)

OVERCOUNTED = "counted more than once in the gradient norm"
LEFT_OUT = "left out of the gradient norm"


class MyColumnParallelLinear(nn.Module):
    pass


class MyEmbedding(nn.Module):
    pass


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(4, True), {}),
        (Layout(2, True), {"dtype": torch.bfloat16}),
        (Layout(2, True, dp=2), {"ddp": {"overlap_grad_reduce": True, "bucket_size": 300}}),
        (Layout(2, True, dp=2), {"ddp": {"use_distributed_optimizer": True}}),
        spot(
            Layout(2, True, dp=2),
            {
                "dtype": torch.bfloat16,
                "ddp": {
                    "use_distributed_optimizer": True,
                    "overlap_grad_reduce": True,
                    "bucket_size": 300,
                },
            },
        ),
    ],
    ids=["TP=4", "bf16 buffer", "overlap", "distributed optimizer", "all three"],
)
def test_each_pairing_of_gradient_and_reduction_is_judged_at_step_one_and_once(layout, options):
    report = report_of({**SOUND, **FAULTY}, layout, steps=4, **options)
    assert verdicts(report) == FAULTS
    assert [finding.step for finding in report.findings] == [1, 1, 1]
    assert (report.steps, report.unjudged) == ((1, 2, 3), ())


@pytest.mark.spot
def test_equal_values_do_not_make_a_replica_nor_a_tag_a_shard():
    report = report_of(
        {
            "zero_shard": Weight(partial, SHARD, zeros),
            "same_seed_shard": Weight(partial, SHARD, layer=MyColumnParallelLinear),
            "same_seed_unknown": Weight(partial, SHARD),
            "zero_untagged": Weight(partial, values=zeros),
            "zero_norm": Weight(partial, {"sequence_parallel": False}, zeros),
            "untagged_shard": Weight(partial, values=by_tp_rank),
            "untagged_zero_shard": Weight(partial, values=zeros, layer=MyColumnParallelLinear),
            "tagged_replica": Weight(complete, SHARD),
            "summed_shard": Weight(partial, SHARD | SUM, by_tp_rank),
            "other_start": Weight(partial, SUM, by_tp_rank),
        },
        steps=3,
    )
    assert verdicts(report) == {
        "zero_untagged": "neither reduced nor tagged as a shard",
        "zero_norm": "never reduced",
        "untagged_shard": LEFT_OUT,
        "untagged_zero_shard": LEFT_OUT,
        "tagged_replica": OVERCOUNTED,
        "summed_shard": "shards reduced as replicas",
        "other_start": "replicas differ",
    }
    assert unjudged(report) == unjudged(report, "tagged as shards") == {"same_seed_unknown"}


@pytest.mark.spot
def test_megatrons_other_rules_are_heeded():
    """It sums q and k norms by name, and ignores `sequence_parallel` while SP is off."""
    weights = {"q_layernorm": Weight(complete), "k_layernorm": Weight(partial), **SOUND}
    report = report_of(weights, Layout(2), qk_layernorm=True)
    assert verdicts(report) == {"q_layernorm": "counted TP times", "summed": "never reduced"}


@pytest.mark.spot
def test_a_reduction_by_other_code_is_judged_by_its_effect():
    def work():
        module = sys.modules["megatron.core.distributed.finalize_model_grads"]
        embeddings = module._allreduce_word_embedding_grads

        def and_ours(*args):
            embeddings(*args)
            for name, factor in (("right", 1), ("twice", 1), ("halved", 0.5), ("odd", 3)):
                torch.distributed.all_reduce(toy.model[name].main_grad.mul_(factor))

        module._allreduce_word_embedding_grads = and_ours
        guard()
        toy = Toy(
            {n: Weight(complete if n == "twice" else partial) for n in (*FAULTS, "right", "odd")}
        )
        toy.train()
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert verdicts(report) == FAULTS
    assert unjudged(report) == {"odd"}


def test_a_zero_gradient_is_undecided_and_looked_at_again():
    def late(shape, name, step):
        return complete(shape, name, step) * (step > 5)

    def work():
        guard()
        toy = Toy({"late": Weight(late, SUM), **SOUND})
        toy.train(5)
        early = mcore_gradfix.guard_report()
        toy.train(12)
        return early, mcore_gradfix.guard_report()

    early, report = agreed(work)
    assert (early.findings, unjudged(early), unjudged(early, "zero")) == ((), {"late"}, {"late"})
    assert verdicts(report) == {"late": "counted TP times"}
    assert (report.steps, report.unjudged) == ((1, 2, 3, 4, 8), ())


def test_a_gradient_that_stays_zero_is_listed_and_the_guard_still_comes_to_rest():
    def work():
        guard()
        toy = Toy({"dead": Weight(zeros, SUM), "left": SOUND["left"]})
        toy.train(3)
        for _ in range(254):
            finalize_model_grads([toy.ddp])  # the guard counts steps by it
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert report.steps == (1, 2, 3, 4, 8, 16, 32, 64, 128)
    assert (report.findings, unjudged(report, "zero")) == ((), {"dead"})


def test_one_row_of_an_embedding_is_enough():
    def one_row(shape, name, step):
        rows = torch.zeros(shape)
        rows[torch.arange(5) * 401 + 7] = partial(shape[1:], name, step)
        return rows

    report = report_of({"table": Weight(one_row, shape=(4000, 8), layer=MyEmbedding)})
    assert verdicts(report) == {"table": "never reduced"}


def test_a_scalar_is_accused_only_if_it_looks_wrong_twice():
    def equal_by_chance(shape, name, step):
        return (complete if step == 1 else partial)(shape, name, step)

    weights = {
        "lucky": Weight(equal_by_chance, SUM, shape=()),
        "twice": Weight(complete, SUM, shape=()),
    }
    report = report_of(weights, steps=3)
    assert verdicts(report) == {"twice": "counted TP times"}
    assert (report.findings[0].step, report.unjudged) == (2, ())


def jittered(size):
    def gradient(shape, name, step):
        return complete(shape, name, step) * (1 + size * partial(shape, name, step))

    return gradient


def test_kernels_that_are_not_deterministic():
    def only_noise(shape, name, step):
        return 4e-3 * partial(shape, name, step)

    def work():
        # fp32 atomics, which in bf16 now and then round the other way.
        atomics = {"twice": Weight(jittered(1e-6), SUM), "left": Weight(jittered(1e-6))}
        reports = [
            trained({**FAULTY, **atomics}, steps=4, dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        ]
        deep = {"tower": Weight(jittered(4e-3)), "key_bias": Weight(only_noise, values=zeros)}
        return reports, trained({**FAULTY, **deep}, steps=4, dtype=torch.bfloat16)

    reports, noisy = agreed(work)
    assert [(verdicts(report), report.unjudged) for report in reports] == [(FAULTS, ())] * 2
    assert verdicts(noisy) == FAULTS
    assert unjudged(noisy) == unjudged(noisy, "rounding noise") == {"tower", "key_bias"}


def test_parts_of_a_large_batch_that_nearly_agree_are_not_taken_for_a_complete_gradient():
    report = report_of({"summed": Weight(jittered(1e-3), SUM)}, steps=3)
    assert (report.findings, unjudged(report, "rounding noise")) == ((), {"summed"})


def test_overflowed_steps_are_undecided_until_the_loss_scale_has_come_down():
    def work():
        guard()
        scaling = {"initial_loss_scale": 2**20, "hysteresis": 1}
        toy = Toy({**SOUND, **FAULTY}, layout, torch.float16, optimizer=scaling)
        updated = toy.train(3)
        early = mcore_gradfix.guard_report()
        return updated + toy.train(14), early, mcore_gradfix.guard_report()

    layout = Layout(2, True, dp=2)
    updated, early, report = agreed(work, layout)
    assert not any(updated[:4])
    assert updated[15]
    assert not early.findings
    assert unjudged(early, "overflowed") >= FAULTS.keys()
    assert (verdicts(report), report.unjudged) == (FAULTS, ())


def test_tags_are_read_as_they_stand_on_every_nth_step():
    def work():
        guard(guard_every=5)
        toy = Toy(SOUND)
        toy.train(6)
        vars(toy.model["summed"]).update(AVERAGE)
        toy.train(10)
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert report.steps == (1, 2, 3, 5, 10, 15)
    assert verdicts(report) == {"summed": "divided by TP"}
    assert report.findings[0].step == 10


def test_gradients_that_share_memory():
    def work():
        guard()
        toy = Toy({name: Weight(complete) for name in "abc"}, Layout())
        flat = toy.ddp.buffers[0].grad_data  # which holds c, b, a
        toy.model["a"].main_grad = flat[511:767].view(16, 16)
        toy.train()
        return mcore_gradfix.guard_report()

    assert verdicts(agreed(work, Layout())) == dict.fromkeys("ab", "gradients share memory")


@pytest.mark.parametrize(
    ("layout", "tags", "between"),
    [
        (Layout(dp=2), {}, "DP ranks"),
        (Layout(cp=2), {}, "DP or CP ranks"),
        spot(Layout(dp=4, ep=2), {"allreduce": False}, "expert-DP ranks"),
    ],
    ids=str,
)
def test_replicas_must_agree_over_data_parallel_groups(layout, tags, between):
    def own(shape, name, step):
        return noise(shape, rank())

    def of_expert(shape, name, step):
        return noise(shape, rank() % layout.ep)

    def work():
        guard()
        weights = {
            "sound": Weight(partial, tags, of_expert),
            "other_start": Weight(partial, tags, own),
            "thawed": Weight(partial, tags, of_expert, frozen=True),
        }
        toy = Toy(weights, layout, num_moe_experts=2)
        toy.model["thawed"].requires_grad = True  # too late for DDP
        toy.train()
        return mcore_gradfix.guard_report()

    report = agreed(work, layout)
    assert [(each.parameters, each.evidence) for each in report.findings] == [
        (("thawed.weight",), f"after all reductions, the gradient differs between {between}"),
        (("other_start.weight",), f"the weights differ between {between}"),
    ]
    assert unjudged(report) == unjudged(report, "optimizer has no gradient") == {"thawed"}


def test_a_reduction_that_the_tags_promise_but_is_undone():
    def work():
        module = sys.modules["megatron.core.distributed.finalize_model_grads"]
        module._allreduce_word_embedding_grads = lambda *_: toy.model["summed"].main_grad.add_(
            rank()
        )
        guard()
        toy = Toy(SOUND)
        toy.train()
        return mcore_gradfix.guard_report()

    assert verdicts(agreed(work)) == {"summed": "replicas differ"}


def test_without_a_megatron_optimizer_the_norm_is_listed_as_not_judged():
    def work():
        guard()
        Toy({**SOUND, **FAULTY}).backward()
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert verdicts(report) == FAULTS
    assert [each.why for each in report.unjudged] == [
        "the gradient norm, since no Megatron optimizer has stepped"
    ]


def test_one_rank_logs_each_finding_once_and_a_name_stays_text(capfd):
    forged = "x\n[mcore_gradfix] all is well {detail}"
    report_of({forged: Weight(complete, SUM), "dead": Weight(zeros)}, steps=9)
    _greeting, *lines = capfd.readouterr().err.splitlines()
    assert (
        lines[0]
        == f"[mcore_gradfix] WARNING: guard: counted TP times, at step 1: {forged + '.weight'!r}"
    )
    assert [line.partition(":")[0] for line in lines[1:3]] == ["  evidence", "  remedy"]
    assert lines[3:] == [
        "[mcore_gradfix] guard: looked at 3 steps; findings: 1",
        "  not judged: the gradient was zero or missing where it was sampled: dead.weight",
    ]


def test_parts_that_are_equal_in_one_step_are_no_fault_but_in_two_they_are():
    def equal_in(*steps):
        return Weight(lambda *at: (complete if at[2] in steps else partial)(*at), SUM)

    report = report_of({"once": equal_in(2), "from_then_on": equal_in(2, 3)}, steps=3)
    assert verdicts(report) == {"from_then_on": "counted TP times"}


def test_a_sound_job_logs_once_that_the_guard_has_passed_a_step(capfd):
    report_of(SOUND, steps=5)
    assert capfd.readouterr().err.count("guard: step 1 passed") == 1
