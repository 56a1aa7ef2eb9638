"""The router's gradient from each auxiliary loss, on each layout, against a closed form."""

import functools
import itertools

import pytest

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs import routers
from mcore_gradfix.rigs.routers import Loss
from tests.patches.ratios import scaled_by
from tests.patches.runs import full, spot
from tests.support import older_than

GLOBAL = "moe_global_aux_loss_dp"
BEFORE_0_19, BEFORE_0_20 = (older_than("megatron-core", v) for v in ("0.19", "0.20"))
SP2, DP2 = Layout(2, True), Layout(dp=2)
OTHER_LAYOUTS = [full(Layout()), Layout(cp=2), full(Layout(2, True, dp=2, cp=2))]
MODES = list(itertools.product([True, False], [False, True]))
LOCAL_LOSSES = [
    *(Loss(kind, *mode) for kind in ("aux_loss", "seq_aux_loss", "z_loss") for mode in MODES),
    Loss("seq_aux_loss", micro_batch_size=1),
    Loss("seq_aux_loss", micro_batch_size=4),
    Loss("aux_loss", padded=True, micro_batch_size=1),
    Loss("z_loss", padded=True, micro_batch_size=4),
]
GLOBAL_LOSSES = [Loss("global_aux_loss", *mode) for mode in MODES]


def upstream_factor(loss, layout):
    """What the installed release does, leaving DP aside. `None` is wrong but no multiple."""
    ranks = layout.tp * layout.cp
    if loss.kind == "z_loss":
        if loss.per_token:
            return 1 / ranks if BEFORE_0_19 else 1
        return None if loss.padded and ranks > 1 else 1
    if not loss.per_token or not BEFORE_0_20:
        return 1
    if not BEFORE_0_19:
        return ranks if loss.padded else 1
    sequences = loss.micro_batch_size if loss.kind == "seq_aux_loss" else 1
    return 1 / sequences / (1 if loss.padded else ranks)


def run(losses, layout, patches):
    return routers.run_several(layout, patches, {str(loss): loss for loss in losses})


@functools.cache
def unpatched(layout):
    return run([*LOCAL_LOSSES, *GLOBAL_LOSSES], layout, None)


def is_unchanged(name, after, before):
    ranks = zip(after.steps, before.steps, strict=True)
    return all(ours.grads[name].equal(theirs.grads[name]) for ours, theirs in ranks)


@pytest.mark.parametrize("layout", [spot(SP2), full(DP2), *OTHER_LAYOUTS], ids=str)
def test_aux_seq_aux_and_z_loss(layout):
    before, after = unpatched(layout), run(LOCAL_LOSSES, layout, {"strict": True})
    assert not after.wrong
    for loss in LOCAL_LOSSES:
        name, factor = str(loss), upstream_factor(loss, layout)
        assert name in (scaled_by(before, factor) if factor else before.wrong)
        assert is_unchanged(name, after, before) == (factor == 1), name


@pytest.mark.parametrize("layout", [SP2, spot(DP2), *OTHER_LAYOUTS], ids=str)
def test_global_aux_loss(layout):
    assert not run(GLOBAL_LOSSES, layout, {"strict": True}).wrong


@pytest.mark.parametrize(
    "layout", [spot(DP2), spot(Layout(2, True, dp=2)), full(Layout(cp=2, dp=2))], ids=str
)
def test_ranks_whose_batches_differ_in_length_and_in_having_a_mask(layout):
    kinds = ("aux_loss", "z_loss", "global_aux_loss")
    losses = [
        Loss(k, per_token, True, 1, ragged=True) for k in kinds for per_token in (True, False)
    ]
    assert not run(losses, layout, {"strict": True}).wrong


@pytest.mark.full
@pytest.mark.parametrize("layout", [SP2, DP2, *OTHER_LAYOUTS], ids=str)
def test_with_its_patch_skipped_global_aux_loss_loses_only_its_tp_and_cp_factor(layout):
    before = run(GLOBAL_LOSSES, layout, {"only": "global_aux_loss_sizes"})
    after = run(GLOBAL_LOSSES, layout, {"skip": GLOBAL})
    for loss in GLOBAL_LOSSES:
        name = str(loss)
        if loss.per_token and loss.padded and layout.dp > 1 and not BEFORE_0_20:
            assert name in before.wrong
            assert is_unchanged(name, after, before)
            continue
        dp_factor = 1 if loss.per_token and loss.padded else 1 / layout.dp
        assert name in scaled_by(before, dp_factor * upstream_factor(loss, layout))
        assert name in scaled_by(after, dp_factor)


def test_the_factor_that_was_removed_is_reported():
    result = routers.run(Layout(2, True), {}, "seq_aux_loss")
    expected = "1 parameter of routers: seq_aux_loss weighted by the micro-batch's tokens"
    found = result.status["moe_aux_loss_tokens"]
    assert found.changes == ((f"{expected} (removed /4)",) if BEFORE_0_19 else ())
    assert found.state == ("active" if BEFORE_0_20 else "not_needed")
