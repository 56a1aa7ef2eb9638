"""What every patch promises, whatever its fault.

Each test runs the patch's first row of the catalogue, on real ranks. Only what happens around
`apply()` differs.
"""

import contextlib
import functools
import json
import sys

import pytest

from mcore_gradfix import apply, revert
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.patching import target
from mcore_gradfix.rigs.catalogue import cases_of, first_case
from mcore_gradfix.rigs.rewriting import replace
from mcore_gradfix.rigs.runner import ALL_ON, all_but, outcome
from tests import two_devices
from tests.support import run

from .host_syncs import counting_syncs
from .regression import assert_has_its_fault
from .rows import PATCHES, Rows, import_targets, is_right, outcome_after


def plain(inner):
    """As a profiler wraps. Its own code has the words by which a fix might be guessed at."""

    def wrapper(*args, **kwargs):
        for _ in (
            "all_reduce",
            "size",
            "clone",
            "cp_group",
            "tuple",
            "dp_world_size",
            "sequence_parallel_size",
        ):
            pass
        return inner(*args, **kwargs)

    return wrapper


def with_wraps(inner):
    return functools.wraps(inner)(plain(inner))


def both_kinds(inner):
    return plain(with_wraps(inner))


_WRAPPERS = [(both_kinds, both_kinds), (plain, with_wraps), (with_wraps, plain)]


def unknown(*args):
    raise NotImplementedError


def targets(case):
    hooked = [(hook.module, hook.attribute) for hook in PATCHES[case.patch].hooks]
    return {each: found for each in (*hooked, *case.reads) if (found := target(*each))}


def wrap_targets(case, wrap):
    for each, function in targets(case).items():
        replace(*each, wrap(function))


def status_under(case, wrap):
    def work():
        import_targets(case)
        if case.prepare:
            case.prepare()
        wrap_targets(case, wrap)
        return apply(only=case.patch, enable=ALL_ON["enable"] & {case.patch})[case.patch]

    case.suite.load()
    return run_patched(work, 1, None)[0]


@functools.cache
def applied_first(suites, stack, *options):
    """For each patch: its state before the import, and whether it works. They share a process."""
    rows = (case for case in cases_of(*suites) if case is first_case(case.patch))
    patches = [case.patch for case in rows if case.faulty_stack == stack]
    done = run(sys.executable, "-m", "tests.patches.applied_first", *options, *patches, timeout=600)
    return json.loads(done.stdout.splitlines()[-1])


class Contract(Rows):
    @pytest.mark.parametrize("options", [(), pytest.param(("--rows",), marks=pytest.mark.full)])
    def test_applied_before_the_import(self, cold, options):
        found = applied_first(self.suites, cold.faulty_stack, *options)
        assert found[cold.patch] == ["waiting", True]

    @pytest.mark.full  # `tests/patching` applies twice too
    def test_applied_twice_after_the_import(self, first):
        assert is_right(outcome_after(first, lambda: (apply(**ALL_ON), apply(**ALL_ON))))

    @pytest.mark.full  # `tests/patching` reverts too, and the engine does it alike for all
    def test_reverted(self, first):
        def patching():
            before = targets(first)
            apply(**ALL_ON)
            revert()
            assert targets(first) == before
            apply(**all_but(first.patch))

        assert_has_its_fault(first, outcome_after(first, patching, state="off"))

    def test_other_peoples_wrappers_do_not_hide_the_code(self, first):
        assert status_under(first, both_kinds).state == "active"

    @pytest.mark.full
    @pytest.mark.parametrize(("under", "over"), _WRAPPERS)
    def test_between_other_peoples_wrappers(self, first, under, over):
        def patching():
            wrap_targets(first, under)
            apply(**ALL_ON)
            wrap_targets(first, over)
            theirs = targets(first)
            apply(**ALL_ON)
            assert targets(first) == theirs

        assert is_right(outcome_after(first, patching))

    @pytest.mark.full  # slow, and `test_host_syncs.py` has the patches that come nearest to one
    def test_it_does_not_make_the_host_wait(self, first, monkeypatch):
        two_devices.emulate(monkeypatch.setattr)

        def refuse(found):
            assert not any(module.endswith(f".{first.patch}") for module, _ in found), found

        def patching():
            apply(**ALL_ON)  # which holds the trials, on the host
            counting.enter_context(counting_syncs(refuse))

        counting = contextlib.ExitStack()
        assert is_right(outcome_after(first, patching))

    @pytest.mark.full  # `tests/selftest` runs a few rows in this way
    def test_with_the_host_and_the_device_apart(self, case, monkeypatch):
        two_devices.emulate(monkeypatch.setattr)
        assert is_right(outcome(case, ALL_ON))

    def test_on_code_that_it_does_not_know(self, first):
        found = status_under(first, lambda _: unknown)
        assert found.state == "unsupported"
        assert "not applied, so the fault may be there" in found.warnings[0]
