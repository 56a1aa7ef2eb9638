"""The other ways to ask Transformer Engine's layers for their norm's gathered output."""

import importlib

import pytest

from mcore_gradfix import apply
from mcore_gradfix.check import Layout
from mcore_gradfix.rigs.fused_norms import with_its_norm

from .runs import full

NAME = "gathered_norm_grad"
SP = Layout(2, sp=True)


@pytest.mark.parametrize(
    ("layout", "layer"),
    [
        (Layout(), {}),
        full(SP, {"split": False}),
    ],
    ids=["one_rank", "linear_on_own_tokens"],
)
def test_it_is_mended_where_nothing_is_gathered_too(layout, layer):
    assert with_its_norm(layout, None, **layer).wrong.keys() == {"input", "norm"}
    assert not with_its_norm(layout, {"only": NAME}, **layer).wrong


@pytest.mark.parametrize("layout", [SP, full(Layout())], ids=str)
def test_an_mlp_that_keeps_the_gradient_is_left_alone(layout):
    before, after = (with_its_norm(layout, each, mlp=True) for each in (None, {"only": NAME}))
    assert not before.wrong
    assert after.is_identical_to(before)
    assert not after.status[NAME].notes


def test_the_way_round_an_mlp_that_overlaps_gives_the_right_gradient():
    """The overlap itself needs GPUs."""

    def as_if_it_overlapped():
        apply(only=NAME)
        patch = importlib.import_module(f"mcore_gradfix.patches.transformer_engine.{NAME}")
        patch._overlaps = lambda _: True

    run = with_its_norm(SP, as_if_it_overlapped, mlp=True)
    assert not run.wrong
    assert run.status[NAME].notes
