"""The benchmark's verdict and tables, on its saved figures and on spoiled copies of them."""

from dataclasses import replace

import pytest

from benchmarks.correctness import catalogue, measure, saved, show, verdict
from benchmarks.correctness.catalogue import BRIDGE, Case
from benchmarks.correctness.saved import Run
from mcore_gradfix.cpu import run_ranks
from rigs.stacks import require
from tests.support import run_python

RIGHT = {"ratio": 1.0, "error": 1e-7}
SPOILED = {
    "a multiple": {"gradient": {"ratio": 2.0, "error": 1.0}, "norm": RIGHT},
    "hidden by the ratio": {"gradient": {"ratio": 1.0, "error": 2e-4}, "norm": RIGHT},
    "NaN": {"gradient": {"ratio": "nan", "error": "nan"}, "norm": RIGHT},
    "the norm": {"gradient": RIGHT, "norm": {"ratio": 0.9, "error": 0.1}},
    "the loss": {"gradient": RIGHT, "norm": RIGHT, "loss": {"ratio": 0.9, "error": 0.1}},
    "a crash": {"crash": "GEMM not possible"},
}


@pytest.fixture
def ple():
    """One case on each of its stacks."""
    return [p for p in saved.every_pair(BRIDGE) if p.case.name == "ple_tp_average" and not p.tp]


def test_the_saved_figures_pass_and_cover_every_patch():
    assert verdict.problems() == []


def test_a_patch_without_a_case_or_a_reason_fails(monkeypatch):
    monkeypatch.delitem(catalogue.NOT_MEASURED, "xtuner_fp32_reduce")
    (problem,) = verdict.problems()
    assert problem.startswith("xtuner_fp32_reduce has neither")


@pytest.mark.parametrize("figures", SPOILED.values(), ids=SPOILED)
def test_a_wrong_patched_result_fails_and_gets_a_flagged_row_of_its_own(figures, ple):
    assert "WRONG" not in str([*show.case_rows(BRIDGE, ple)])
    ple[0] = replace(ple[0], on=Run(figures, ple[0].on.tolerance))
    assert len([*verdict.wrong_when_on(ple)]) == 1
    (flagged,) = (row for row in show.case_rows(BRIDGE, ple) if "WRONG" in str(row))
    assert flagged[0] == "1.6.3/0.16.1"


def test_the_error_is_shown_only_where_the_ratio_hides_it(ple):
    def cell(ratio, error):
        off = Run({"gradient": {"ratio": ratio, "error": error}, "norm": RIGHT}, 1e-4)
        return next(show.case_rows(BRIDGE, [replace(ple[0], off=off)]))[1]

    assert cell(0.5, 0.5) == "**0.500**"
    assert cell(0.5, 0.7) == "**0.500** (error 0.7)"
    assert cell(1.0002, 0.0002) == "**1.000** (error 0.0002)"


def test_a_declaration_must_agree_with_the_figures(ple):
    (sound,) = verdict.misdeclared([replace(ple[0], off=ple[0].on)])
    assert "no case shows its fault" in sound
    (faulty,) = verdict.misdeclared([replace(ple[0], versions={"mcore-bridge": "9.0"})])
    assert "a case shows its fault" in faulty


def test_only_the_expected_crash_counts_as_a_fault():
    def crashing(patches):
        return run_ranks(lambda: 1 / 0, 1)

    case = Case("ple_tp_average", "", crash="division by zero")
    assert measure.off_and_on(case, crashing)["off"] == {"crash": "division by zero"}
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        measure.off_and_on(replace(case, crash="another error"), crashing)


def test_a_stack_that_is_not_on_the_path_is_refused():
    with pytest.raises(LookupError, match=r"megatron-core .* is on the path, not 0\.1"):
        require({"megatron-core": "0.1"})


def test_the_tables_need_no_framework():
    code = "import sys; from benchmarks.correctness import show; show.core(); print(*sys.modules)"
    assert "torch" not in run_python(code).stdout.split()
