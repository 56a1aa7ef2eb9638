"""Off, on and no harm, for each row of the catalogue."""

import fnmatch
import importlib.metadata

import pytest

from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.diff import diff
from mcore_gradfix.rigs.cases import Crash, Norm
from mcore_gradfix.rigs.runner import recorded_reference
from tests.record.support import replayed, wrong

from .rows import PATCHES, Rows, is_right, off, on, recording, with_the_fix
from .three_steps import wrong_in_three_steps


def assert_has_its_fault(case, run):
    expected = case.wrong
    assert isinstance(run, Crash) == isinstance(expected, Crash)
    if isinstance(expected, Crash):
        return  # `outcome` raises any that the row does not foresee
    if isinstance(expected, Norm):
        assert not run.wrong
        assert run.comparison.grad_norm.is_off
        return
    # An expert that gets no token has no gradient to be wrong.
    trained = [name for name, grad in run.reference.grads.items() if grad.any()]
    matches = [
        [each] if each == "loss" else fnmatch.filter(trained, each) for each in expected.patterns
    ]
    assert all(matches)
    assert set(run.wrong) == {name for names in matches for name in names}
    for name, found in run.wrong.items() if expected.factor else ():
        assert found.ratio == pytest.approx(expected.factor, rel=TOLERANCE), name
        assert found.is_a_multiple, name


class Regression(Rows):
    def test_off_exactly_what_the_row_says_is_wrong(self, case):
        assert_has_its_fault(case, off(case))

    def test_on_nothing_is_wrong_and_the_patch_says_that_it_acted(self, case):
        assert is_right(on(case))
        statuses = [each[case.patch] for each in on(case).statuses]
        assert all(each.state == "active" for each in statuses)
        assert any(each.changes or each.notes for each in statuses)

    @pytest.mark.full
    def test_on_three_steps_are_those_of_one_rank(self, whole_model):
        assert not wrong_in_three_steps(whole_model)

    def test_diff_gives_these_verdicts_tensor_by_tensor(self, case):
        live = recorded_reference(case)
        for is_on, run in ((False, off(case)), (True, on(case))):
            if isinstance(run, Crash):
                continue
            report = diff(live, recording(case, is_on)) if live else diff(*replayed(run))
            assert wrong(report).keys() == run.comparison.wrong_grads.keys(), str(report)
            assert {*report.zero} == {
                name for name, grad in run.reference.grads.items() if not grad.any()
            }
            is_unseen = isinstance(case.wrong, Norm) and not live  # a replay has no norm
            assert report.ok == (is_on or is_unseen), str(report)
            if live:
                assert any(case.patch in row.patches for row in report.rows) != is_on

    def test_where_the_fix_is_it_does_no_harm(self, fixed):
        before, after = with_the_fix(fixed, False), with_the_fix(fixed, True)
        assert is_right(before)
        assert is_right(after)
        assert after.is_identical_to(before, norm=True)

    def test_the_fault_shows_on_the_releases_that_the_patch_declares(self, on_stack):
        patch = PATCHES[on_stack[0].patch]
        # A release that cannot run a case crashes alike with the patch and without.
        can_run = [c for c in on_stack if not (c.refused_with and isinstance(off(c), Crash))]
        for run in map(on, can_run):
            assert run.asks_for_an_upgrade if isinstance(run, Crash) else is_right(run)
        shows = any(not is_right(off(case)) for case in can_run)
        is_declared = importlib.metadata.version(patch.package) in patch.affected
        assert shows == (is_declared and bool(can_run))
