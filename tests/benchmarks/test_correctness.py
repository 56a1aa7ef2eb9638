"""The benchmark's figures, verdict and tables, on a live case and on spoiled copies of it."""

from dataclasses import replace

import pytest

from benchmarks.correctness import measure, verdict
from benchmarks.correctness.saved import Pair, Run
from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.cpu import RankError
from mcore_gradfix.rigs import catalogue
from mcore_gradfix.rigs.cases import Crash
from stacks import BASE, require
from tests.support import run_python

CASE = catalogue.first_case("sink_cp_grad")
RIGHT = {"ratio": 1.0, "error": 1e-7}
SPOILED = {
    "a multiple": {"gradient": {"ratio": 2.0, "error": 1.0}, "norm": RIGHT},
    "hidden by the ratio": {"gradient": {"ratio": 1.0, "error": 2e-4}, "norm": RIGHT},
    "NaN": {"gradient": {"ratio": "nan", "error": "nan"}, "norm": RIGHT},
    "the norm": {"gradient": RIGHT, "norm": {"ratio": 0.9, "error": 0.1}},
    "the loss": {"gradient": RIGHT, "norm": RIGHT, "loss": {"ratio": 0.9, "error": 0.1}},
    "a crash": {"crash": "GEMM not possible"},
}


@pytest.fixture(scope="module")
def pair():
    off, on = (Run(figures, TOLERANCE) for figures in measure.off_and_on(CASE).values())
    return Pair(CASE, BASE, {"transformer-engine": "2.17.1"}, off, on)


def test_a_case_gives_its_figures(pair):
    assert pair.off.ratio("gradient") == pytest.approx(2) and pair.on.is_right
    assert pair.off.figures["worst"].endswith(".softmax_offset")
    assert not [*verdict.wrong_when_on([pair]), *verdict.misdeclared([pair])]


@pytest.mark.parametrize("figures", SPOILED.values(), ids=SPOILED)
def test_a_wrong_patched_result_fails_the_benchmark(figures, pair):
    spoiled = replace(pair, versions={"transformer-engine": "2.9"}, on=Run(figures, TOLERANCE))
    assert len([*verdict.wrong_when_on([pair, spoiled])]) == 1


def test_a_declaration_must_agree_with_the_figures(pair):
    (sound,) = verdict.misdeclared([replace(pair, off=pair.on)])
    assert "no case shows its fault" in sound
    (faulty,) = verdict.misdeclared([replace(pair, versions={"transformer-engine": "9.0"})])
    assert "a case shows its fault" in faulty


def test_only_the_crash_that_the_row_foresees_counts_as_a_fault():
    crashing = replace(CASE, prepare=lambda: 1 / 0, wrong=Crash("division by zero"))
    assert measure.off_and_on(crashing)["off"] == {"crash": "division by zero"}
    with pytest.raises(RankError, match="division by zero"):
        measure.off_and_on(replace(crashing, wrong=Crash("another error")))


def test_a_stack_that_is_not_on_the_path_is_refused():
    with pytest.raises(LookupError, match=r"megatron-core .* is on the path, not 0\.1"):
        require({"megatron-core": "0.1"})


def test_the_tables_need_no_framework():
    code = "import sys, benchmarks.correctness.show as s; s.summary(); print(*sys.modules)"
    assert "torch" not in run_python(code).stdout.split()
