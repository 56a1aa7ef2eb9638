import importlib
from pathlib import Path

import stacks
from mcore_gradfix.patches import discover
from mcore_gradfix.rigs.catalogue import CASES, first_case


def test_every_patch_has_a_row_and_every_row_a_patch():
    assert {case.patch for case in CASES} == {patch.name for patch in discover()}


def test_every_patch_examines_the_code_or_is_idempotent():
    assert [patch.name for patch in discover() if not (patch.examine or patch.idempotent)] == []


def test_every_patch_is_tested_against_a_fix_that_is_not_its_own():
    firsts = (first_case(patch.name) for patch in discover())
    assert [case.name for case in firsts if not (case.fixed_on or case.backport)] == []


def test_every_row_is_tested_on_stacks_that_exist():
    """A test of a row that names another stack would be deselected everywhere."""
    folders = (path.parent.name for path in Path(__file__).parent.glob("*/test_catalogue.py"))
    modules = (importlib.import_module(f"{__package__}.{name}.test_catalogue") for name in folders)
    tested = [suite for module in modules for suite in module.TestCatalogue.suites]
    for case in CASES:
        assert case.suite in tested, case.name
        assert {case.faulty_stack, case.fixed_on} <= {*stacks.of(case.suite), None}, case.name


def test_no_two_rows_of_a_suite_share_a_name():
    assert len({(case.suite, case.name) for case in CASES}) == len(CASES)
