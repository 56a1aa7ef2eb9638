"""A few generated jobs, with what each once found. `make bench-generated` runs hundreds."""

import pytest

from benchmarks.generated.plan import job_on
from benchmarks.generated.verdict import verdict_of
from stacks import BASE

OLDEST = "deepspeed-0.14.2"


def seed(stack, number, *values, id):
    return pytest.param(stack, number, *values, marks=pytest.mark.stack(stack), id=id)


@pytest.mark.full
@pytest.mark.parametrize(
    ("stack", "number", "kind"),
    [
        seed(BASE, 0, "matches", id="a layer that drops the padding mask"),
        seed(BASE, 9, "matches", id="equal tokens on both TP ranks"),
        seed(OLDEST, 17, "matches", id="ZeRO-3, a weight sits out a step"),
        seed(OLDEST, 22, "matches", id="ZeRO-1, ranks use other weights"),
        seed(OLDEST, 23, "stops", id="ZeRO-2, ranks use other weights"),
    ],
)
def test_the_property_holds(stack, number, kind):
    assert verdict_of(job_on(stack, number)).kind == kind


@pytest.mark.full
@pytest.mark.parametrize(
    ("stack", "number", "patch"),
    [
        seed(BASE, 0, "moe_packed_padding", id="Megatron"),
        seed(OLDEST, 17, "zero3_running_sum", id="DeepSpeed"),
    ],
)
def test_it_fails_without_the_patch_that_the_job_needs(stack, number, patch):
    assert verdict_of(job_on(stack, number), skip=patch).kind == "wrong"
