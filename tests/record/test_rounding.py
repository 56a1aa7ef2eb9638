"""In bf16: a known gradient, with noise of a known size, and with faults beside that noise."""

import functools
import json

import pytest
import torch
from torch import nn

from mcore_gradfix.diff import CannotJudge, diff

from .support import record, unjudged, wrong

LAYERS, KINDS = 8, ("attention", "mlp")
NOISY, QUIET = 0.05, 0.005


def job(seed, noise, everywhere=1.0, kinds=KINDS, **changes):
    """`noise` times its norm is added to each gradient. `changes` has a factor and a noise for a
    kind, or for one tensor, as in `mlp_3`."""
    torch.manual_seed(0)
    layers = (nn.ParameterDict({k: torch.randn(4096) for k in kinds}) for _ in range(LAYERS))
    model = nn.ModuleDict({"layers": nn.ModuleList(layers)}).bfloat16()
    grads = {name: torch.randn(4096) for name, _ in model.named_parameters()}
    torch.manual_seed(seed)
    model.forward = lambda: torch.zeros(())
    model()
    for name, grad in grads.items():
        _, layer, kind = name.split(".")
        factor, turn = changes.get(f"{kind}_{layer}", changes.get(kind, (1, noise)))
        noisy = everywhere * factor * (grad + turn * torch.randn(4096))
        model.get_parameter(name).grad = noisy.bfloat16()
    torch.optim.SGD(model.parameters(), 0.1).step()


def as_a_floor(folder, noise, **options):
    """This job has no layer to disturb, so a run with other noise stands in."""
    (path,) = record(folder / "noise-floor", lambda: job(2, noise, **options)).iterdir()
    path.write_text(path.read_text().replace('"disturbed_in":null', '"disturbed_in":"bf16"'))


@pytest.fixture
def compare(tmp_path):
    def compare(noise, floor=None, kinds=KINDS, **changes):
        record(tmp_path / "a", lambda: job(0, 0, kinds=kinds))
        if floor:
            as_a_floor(tmp_path / "a", floor, kinds=kinds)
        other = functools.partial(job, 1, noise, kinds=kinds, **changes)
        return diff(tmp_path / "a", record(tmp_path / "b", other))

    return compare


@pytest.mark.parametrize(
    ("noise", "floor", "changes", "verdict"),
    [
        (QUIET, None, {}, "matches"),
        (NOISY, None, {}, "not_judged"),
        (NOISY, NOISY, {}, "matches"),
        (NOISY, QUIET, {}, "differs"),
        (0.3, None, {}, "differs"),
        (0.3, 0.3, {}, "not_judged"),
        (QUIET, None, {"everywhere": 1.02}, "differs"),
        (NOISY, None, {"everywhere": 1.05}, "differs"),
        (NOISY, NOISY, {"everywhere": 1.03}, "differs"),
        (NOISY, NOISY, {"mlp": (1.1, NOISY)}, "differs"),
        (QUIET, None, {"mlp_3": (1, 0.07)}, "not_judged"),
        (QUIET, None, {"mlp_3": (1, 0.3)}, "differs"),
        (NOISY, None, {"mlp_3": (1.6, 0.5)}, "not_judged"),
        (NOISY, NOISY, {"mlp_3": (1, 0.3)}, "not_judged"),
        (NOISY, None, {"mlp_3": (-1, NOISY)}, "differs"),
        (NOISY, None, {"mlp_3": (0, 0)}, "differs"),
    ],
    ids=str,
)
def test_the_verdict(noise, floor, changes, verdict, compare):
    report = compare(noise, floor, **changes)
    assert report.verdict == verdict, str(report)
    if "mlp_3" in changes and noise == QUIET:
        assert [*wrong(report), *unjudged(report)] == ["layers.3.mlp"]


def test_what_lies_between_gets_the_command_that_measures_the_rounding(compare, tmp_path):
    report = compare(NOISY)
    command = f"mcore-gradfix record {tmp_path / 'a'} --noise-floor --unpatched -- COMMAND"
    assert str(report).splitlines()[-1].strip() == command
    assert json.loads(report.to_json())["next_step"].endswith(command)


def test_a_factor_that_a_match_rules_out_does_not_match(compare, tmp_path):
    report = compare(NOISY, NOISY)
    assert 1 < report.bounds.whole_loss < 1.03
    assert "which rules out a factor of 1.0" in str(report)
    for number, factor in enumerate((report.bounds.whole_loss, 1 / report.bounds.whole_loss)):
        other = record(tmp_path / str(number), functools.partial(job, 1, NOISY, factor))
        assert not diff(tmp_path / "a", other)


def test_an_expert_that_routing_can_explain_is_not_blamed(compare):
    report = compare(QUIET, kinds=("attention", "experts"), experts_3=(1, 0.3))
    assert report.verdict == "not_judged"
    assert "another expert" in unjudged(report)["layers.3.experts"]


def test_a_floor_from_a_run_that_was_not_disturbed_is_refused(tmp_path):
    first = record(tmp_path / "a", lambda: job(0, 0), floor=True)
    with pytest.raises(CannotJudge, match="no layer's output could be disturbed"):
        diff(first, record(tmp_path / "b", lambda: job(1, QUIET)))
