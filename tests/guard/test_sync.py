"""`apply(sync=...)`, the remedy that the guard proposes."""

import ast
import re

import pytest
import torch
from torch import nn

import mcore_gradfix
from mcore_gradfix import GuardReport
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.gpt import MOE

from .gpt import builder
from .toy import (
    AVERAGE,
    FAULTS,
    FAULTY,
    SOUND,
    SUM,
    Toy,
    Weight,
    agreed,
    complete,
    guard,
    partial,
    rank,
    verdicts,
)


def remedies(report):
    written = (re.search(r"sync=(\{.*?\})\)", each.remedy)[1] for each in report.findings)
    return {
        pattern: policy for each in written for pattern, policy in ast.literal_eval(each).items()
    }


def reduced(toy, name):
    """The gradient, over one rank's part and the sum of all parts."""
    spec = toy.model.weights[name]
    own = spec.gradient(spec.shape, name, toy.steps)
    total = own.clone()
    torch.distributed.all_reduce(total)
    found = toy.model[name].main_grad
    forms = {"own": own, "sum": total, "mean": total / 2}
    return next(form for form, expected in forms.items() if torch.allclose(found, expected))


@pytest.mark.spot
@pytest.mark.parametrize("sp", [True, False])
def test_each_policy_holds_with_or_without_sp_and_the_last_match_wins(sp):
    def work():
        mcore_gradfix.apply(
            strict=True,
            sync={"*": "sum", "to_av*.weight": "average", "to_none.*": "none"},
        )
        weights = {
            "to_sum": Weight(partial, AVERAGE),
            "k_layernorm": Weight(partial),
            "to_average": Weight(partial, SUM),
            "to_none": Weight(partial, {**SUM, "sum_gradients_across_tp_domain": True}),
        }
        toy = Toy(weights, Layout(2, sp), qk_layernorm=True)
        toy.train()
        toy.backward()
        return [reduced(toy, name) for name in weights]

    assert agreed(work) == ["sum", "sum", "mean", "own"]


def test_the_remedy_as_printed_ends_the_findings_until_it_is_taken_back():
    def work():
        guard()
        weights = {**SOUND, **FAULTY, "odd[1]*": Weight(complete, SUM)}
        toy = Toy(weights)
        toy.backward()
        first = mcore_gradfix.guard_report()
        mcore_gradfix.apply(only=[], guard="raise", sync=remedies(first))
        toy.train(3)
        mended = mcore_gradfix.guard_report()
        mcore_gradfix.apply(only=[], guard="warn")
        toy.train()
        return first, mended, mcore_gradfix.guard_report()

    first, mended, again = agreed(work)
    assert verdicts(first) == verdicts(again) == {**FAULTS, "odd[1]*": "counted TP times"}
    assert mended == GuardReport(steps=(1, 2, 3))


def test_a_remedy_folds_layer_numbers_only_where_every_layer_has_the_fault():
    layout = Layout(2, True)
    build = builder(layout, {"micro_batches": 1})

    def plant(chunks):
        layers = chunks[0].decoder.layers
        for bias in (
            *(layer.mlp.linear_fc2.bias for layer in layers),
            layers[1].self_attention.linear_proj.bias,
        ):
            bias.sequence_parallel = False

    def work():
        guard()
        build(plant).step()
        return remedies(mcore_gradfix.guard_report())

    assert agreed(work) == {
        "decoder.layers.*.mlp.linear_fc2.bias": "sum",
        "decoder.layers.1.self_attention.linear_proj.bias": "sum",
    }


def test_a_pattern_must_match_on_some_stage_or_every_rank_raises():
    layout = Layout(pp=2)

    def work():
        mcore_gradfix.apply(sync={"stage1.weight": "average"})
        toy = Toy({f"stage{rank()}": Weight(complete)}, layout)
        toy.train()
        mcore_gradfix.apply(sync={"stage0.*": "none", "stage1": "sum"})
        with pytest.raises(ValueError, match="must match a whole name") as raised:
            toy.train()
        return str(raised.value).partition(".")[0]

    assert agreed(work, layout) == "no parameter matches the sync pattern 'stage1'"


def test_experts_that_differ_between_ranks_are_not_reduced_together():
    layout = Layout(2, True, ep=2)
    build = builder(layout, **MOE, add_bias_linear=False)

    def work():
        mcore_gradfix.apply(sync={"*.experts.*": "average"})
        with pytest.raises(ValueError) as raised:
            build()
        return str(raised.value)

    assert "which is a shard" in agreed(work)


def test_a_policy_that_cannot_be_right_is_refused():
    class RowParallelLinear(nn.Module):
        pass

    def work():
        weights = {"row": Weight(partial, layer=RowParallelLinear), "q_layernorm": Weight(partial)}
        messages = []
        for rules in ({"*": "sum"}, {"q_*": "none"}, {"missing": "sum"}):
            mcore_gradfix.revert()
            with pytest.raises(ValueError) as raised:
                mcore_gradfix.apply(sync=rules)
                Toy(weights, qk_layernorm=True).train()
            messages.append(str(raised.value))
        return messages

    shard, by_name, missing = agreed(work)
    assert "matches 'row.weight', which is a shard" in shard
    assert "sums because of its name" in by_name
    assert "no parameter matches the sync pattern 'missing'" in missing
