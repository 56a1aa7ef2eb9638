"""The guard on megatron-core's own GPT model: pipelines, tied embeddings and planted faults."""

import random
import sys

import pytest

import mcore_gradfix
from mcore_gradfix import GuardReport
from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync
from mcore_gradfix.harness.jobs import present_weights
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.gpt import MOE
from tests.support import older_than

from .gpt import BF16_WITH_DROPOUT, builder
from .toy import agreed, guard, spot, unjudged, verdicts

EMBEDDING, OUTPUT = "embedding.word_embeddings", "output_layer"
PLANTINGS = 10
ONE_LAYER_IN_BF16 = {**BF16_WITH_DROPOUT, "num_layers": 1}


def report_after(build, steps=1, then=lambda chunks: None):
    trainer = build(then)
    for _ in range(steps):
        trainer.step()
    return mcore_gradfix.guard_report()


@pytest.mark.parametrize(
    ("layout", "job", "fields"),
    [
        (Layout(2, True, pp=2), {"micro_batches": 2}, BF16_WITH_DROPOUT),
        spot(Layout(dp=2, pp=2), {"distributed_optimizer": True, "overlap_grad_reduce": True}, {}),
        (Layout(2, pp=2, vpp=2), {"micro_batches": 2}, {"num_layers": 4}),
        spot(
            Layout(2, True, ep=2, dp=2, etp=2),
            {"distributed_optimizer": True},
            {**MOE, "add_bias_linear": False, "num_layers": 1},
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_a_sound_job_is_judged_whole_and_found_sound(layout, job, fields):
    build = builder(layout, job, **fields)

    def work():
        mcore_gradfix.apply(strict=True, guard="raise")
        return report_after(build, steps=3)

    assert agreed(work, layout) == GuardReport(steps=(1, 2, 3))


@pytest.mark.parametrize("distributed", [False, True])
def test_tied_embeddings_must_agree_and_count_once(distributed):
    layout = Layout(dp=1 + distributed, pp=2)
    build = builder(layout, {"distributed_optimizer": distributed, "micro_batches": layout.dp})

    def unshare(chunks):
        vars(chunks[0].shared_embedding_or_output_weight()).pop("shared", None)

    def work():
        guard()
        counted_twice = report_after(build, then=unshare)
        guard()
        reductions = sys.modules["megatron.core.distributed.finalize_model_grads"]
        reductions._allreduce_word_embedding_grads = lambda *_: None
        return counted_twice, report_after(build)

    counted_twice, unreduced = agreed(work, layout)
    both = (EMBEDDING, OUTPUT)
    assert verdicts(counted_twice) == dict.fromkeys(
        both, "counted more than once in the gradient norm"
    )
    assert verdicts(unreduced) == dict.fromkeys(both, "replicas differ")
    assert [finding.stage for finding in unreduced.findings] == [0, 1]


@pytest.mark.spot
def test_experts_left_in_the_dense_group_are_named_on_the_releases_that_leave_them():
    layout = Layout(4, True, etp=2)
    build = builder(layout, {"micro_batches": 2}, **MOE, add_bias_linear=False)

    def work():
        guard()
        return report_after(build)

    report = agreed(work, layout)
    unreduced = {name for name, verdict in verdicts(report).items() if "never reduced" in verdict}
    if older_than("megatron-core", "0.19"):
        assert len(unreduced | unjudged(report, "zero")) == 16  # an expert may get no token
        assert len(unreduced) > 8
        assert all(".experts." in name for name in unreduced)
    else:
        assert not unreduced


def wrong_tags(name, layout):
    """From what the layer computes, not from its tags."""
    if "q_layernorm" in name or "k_layernorm" in name:  # each rank has its own heads
        return {Sync.AVERAGE: "divided by TP"}
    is_row_bias = name.endswith(("linear_proj.bias", "linear_fc2.bias"))
    if "position_embeddings" in name:  # added before the sequence is scattered
        return {Sync.SUM: "counted TP times"}
    if "layer_norm" in name or "final_layernorm" in name or is_row_bias:
        partial = {Sync.AVERAGE: "divided by TP", Sync.NONE: "never reduced"}
        return partial if layout.sp else {Sync.SUM: "counted TP times"}
    return {}


@pytest.mark.full
@pytest.mark.parametrize(
    ("seed", "layout", "job", "fields"),
    [
        (1, Layout(2, True), {}, {}),
        (2, Layout(2), {}, ONE_LAYER_IN_BF16),
        (3, Layout(2, True, dp=2), {"distributed_optimizer": True}, ONE_LAYER_IN_BF16),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_a_wrong_tag_on_a_random_replica_is_named_with_its_verdict(seed, layout, job, fields):
    build = builder(layout, {**job, "micro_batches": layout.dp}, **fields)

    def work():
        trainer, chance, outcomes = build(), random.Random(seed), []
        replicas = {n: p for n, p in trainer.model.named_parameters() if wrong_tags(n, layout)}
        weights = present_weights(trainer)
        for _ in range(PLANTINGS):
            name = chance.choice(sorted(replicas))
            policy, verdict = chance.choice(list(wrong_tags(name, layout).items()))
            tags = dict(vars(replicas[name]))
            if layout.sp:
                guard()
                set_sync(replicas[name], policy)
            else:  # where no tag can ask for a sum before 0.21
                guard(sync={name: policy.value})
            trainer.step()
            found = mcore_gradfix.guard_report().findings
            outcomes.append(
                ([(each.parameters, each.verdict) for each in found], [((name,), verdict)])
            )
            guard()
            set_sync(replicas[name], Sync.NONE)
            vars(replicas[name]).update(tags)
            for each, parameter in trainer.model.named_parameters():
                parameter.data.copy_(weights[each])  # the fault has let its replicas drift
        return outcomes

    found, planted = zip(*agreed(work, layout), strict=True)
    assert found == planted
    assert len(set(map(str, planted))) > PLANTINGS // 2
