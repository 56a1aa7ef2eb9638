"""The benchmark's figures, verdict and tables, on a live case and on spoiled copies of it."""

from dataclasses import replace

import pytest

from benchmarks.correctness import measure, saved, show, verdict
from benchmarks.correctness.saved import Pair, Run
from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.cpu import RankError
from mcore_gradfix.rigs import catalogue
from mcore_gradfix.rigs.cases import Crash
from mcore_gradfix.rigs.suites import ENGINE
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


def test_a_row_gives_its_line(pair):
    (line,) = show.case_rows(ENGINE, [pair])
    assert line == ["All", "**2.000**", "1.000", "1.000", "1.000", ""]
    assert pair.off.figures["worst"].endswith(".softmax_offset")
    assert not [*verdict.wrong_when_on([pair]), *verdict.misdeclared([pair])]


def test_a_row_without_saved_figures_gets_a_line_that_says_so(monkeypatch):
    before = saved.every_pair()
    monkeypatch.setattr(catalogue, "CASES", (*catalogue.CASES, replace(CASE, patch="brand_new")))
    assert f"| `brand_new` | {CASE.title} | Not measured yet |" in show.engine()
    assert saved.every_pair() == before


@pytest.mark.parametrize("figures", SPOILED.values(), ids=SPOILED)
def test_a_wrong_patched_result_fails_and_gets_a_flagged_row_of_its_own(figures, pair):
    spoiled = replace(pair, versions={"transformer-engine": "2.9"}, on=Run(figures, TOLERANCE))
    assert len([*verdict.wrong_when_on([pair, spoiled])]) == 1
    (flagged,) = (row for row in show.case_rows(ENGINE, [pair, spoiled]) if "WRONG" in str(row))
    assert flagged[0] == "2.9"


def test_the_error_is_shown_only_where_the_ratio_hides_it(pair):
    def cell(ratio, error):
        off = Run({"gradient": {"ratio": ratio, "error": error}, "norm": RIGHT}, TOLERANCE)
        return next(show.case_rows(ENGINE, [replace(pair, off=off)]))[1]

    assert cell(0.5, 0.5) == "**0.500**"
    assert cell(0.5, 0.7) == "**0.500** (error 0.7)"
    assert cell(1.0002, 0.0002) == "**1.000** (error 0.0002)"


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
    code = "import sys; from benchmarks.correctness import show; show.core(); print(*sys.modules)"
    assert "torch" not in run_python(code).stdout.split()
