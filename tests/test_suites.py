"""The table of suites leaves no test out, and its runner loses no failure."""

import fcntl
import re
import signal

import pytest
from packaging.version import Version

import stacks
from mcore_gradfix.rigs.suites import BASE, SUITES
from stacks import install
from tests.support import ROOT
from tools.suites import plan, pool
from tools.suites.__main__ import run_all
from tools.suites.passed import Passed

SELECTIONS = [each for suite in SUITES.values() for each in suite.selections]
TEST_FILES = {*ROOT.glob("tests/**/test_*.py")}


def files_of(selection):
    def under(patterns):
        named = [ROOT / path for path in plan.paths(patterns)]
        return {file for file in TEST_FILES if any(map(file.is_relative_to, named))}

    return under(selection.tests) - under(selection.without)


def test_every_test_file_belongs_to_a_suite():
    assert TEST_FILES - {file for each in SELECTIONS for file in files_of(each)} == set()


def test_every_path_and_stack_in_the_table_exists():
    for each in SELECTIONS:
        for path in plan.paths(f"{each.tests} {each.without}"):
            assert (ROOT / path).exists(), path
        for pattern in (*each.whole, *each.spot, *each.matrix):
            assert stacks.matching(pattern), pattern
    for suite in SUITES.values():
        assert not suite.latest or suite.latest in stacks.of(suite), suite.name


def test_a_file_runs_on_the_stacks_that_its_markers_name():
    """Or the marked test would be deselected everywhere."""
    runs = {
        (file, stack.removeprefix(f"{BASE}+"))
        for suite in SUITES.values()
        for stack, selection in stacks.selections_of(suite).items()
        for file in files_of(selection)
    }
    marked = {
        (file, stack)
        for file in TEST_FILES
        for arguments in re.findall(r"mark\.stack\((.*?)\)", file.read_text())
        for stack in re.findall(r'"([\w.+-]+)"', arguments)
    }
    assert marked and marked - runs == set()


def test_a_stack_with_a_recent_megatron_core_is_on_python_3_12():
    for stack in stacks.matching("*"):
        if Version(stacks.pinned_in(stack).get("megatron-core", "0")) >= Version("0.17"):
            assert stacks.needs_python_3_12(stack), stack
    assert not stacks.needs_python_3_12(BASE)


def test_the_matrix_has_every_suite_and_repeats_nothing_that_has_passed():
    whole = {task.name: task for task in plan.for_matrix(())}
    assert plan.by_name().keys() - whole.keys() == {"xtuner@xtuner"}
    assert all(whole[name] == task for name, task in plan.by_name().items() if name in whole)

    spot = next(task for task in plan.for_ci() if "--spot" in task.arguments)
    left = {task.name: task for task in plan.for_matrix({spot.label, "verl@verl-0.9.1"})}
    assert whole.keys() - left.keys() == {"verl@verl-0.9.1"}
    assert left[spot.name].arguments == (*spot.arguments, "--rest")


def test_the_matrix_starts_with_releases_that_ci_lacks():
    in_ci = {task.stack for task in plan.for_ci()}
    first = [task.stack for task in plan.for_matrix(())[:10]]
    assert len({*first} - in_ci) == 10


@pytest.fixture
def runner(tmp_path, monkeypatch):
    """Runs a piece of Python for each name, and keeps the record of a checkout with one file."""
    monkeypatch.setattr(pool, "install", stacks.pinned_in)
    monkeypatch.setattr(pool, "compile_checkout", lambda _: None)
    (tmp_path / "source.py").write_text("")

    def run(stack=BASE, **code):
        tasks = [plan.Task(name, stack, ("-c", each)) for name, each in code.items()]
        return run_all(tasks, Passed(tmp_path, tmp_path / ".logs"), tmp_path / ".logs")

    run.passed = lambda: Passed(tmp_path, tmp_path / ".logs").labels()
    return run


def test_it_goes_on_after_a_failure_and_fails(runner, capsys):
    assert runner(a="1 / 0", b="exit(5)", c="print('3 passed')") == 1
    printed = capsys.readouterr().out
    assert "ZeroDivisionError" in printed and "1 passed, 2 failed, 0 not run" in printed
    assert re.search(r"passed +\d+ s  c: 3 passed", printed)
    assert runner.passed() == {"c"}
    assert (runner(a="0"), runner(c="exit(1)"), runner.passed()) == (0, 1, {"a"})


def test_a_stack_that_cannot_be_installed_fails_its_suites(runner):
    assert runner("no-such-stack", a="0", b="0", c="0") == 1


def test_a_pass_counts_only_for_the_very_files_that_were_tested(runner, tmp_path):
    source = tmp_path / "source.py"
    runner(a="0")
    assert runner(b=f"open({str(source)!r}, 'w').write('edited')") == 0
    assert runner.passed() == set()
    source.write_text("")
    assert runner.passed() == {"a"}


def test_an_interruption_ends_what_runs_and_starts_no_more(runner, tmp_path):
    lock = tmp_path / ".running"
    interrupt = "import fcntl, os, signal, time\n"
    interrupt += f"fcntl.flock(held := open({str(lock)!r}, 'w'), fcntl.LOCK_EX)\n"
    interrupt += "os.kill(os.getppid(), signal.SIGUSR1); time.sleep(600)"
    late = f"open({str(tmp_path / '.late')!r}, 'w')"
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        assert runner(a=interrupt, b="import time; time.sleep(600)", c=late) == 130
    finally:
        signal.signal(signal.SIGUSR1, before)
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # free once that process has ended
    assert runner.passed() == set() and not (tmp_path / ".late").exists()


def test_a_folder_is_installed_again_only_if_its_releases_differ(tmp_path, monkeypatch):
    filled = []
    monkeypatch.setattr(install, "fill", lambda folder, pins, stack: filled.append(pins))
    metadata = tmp_path / "stack" / "ms_swift-4.6.0.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: ms_swift\nVersion: 4.6.0\n")
    for version in ("4.6.0", "4.5.2"):
        install.install_pins(tmp_path / "stack", {"ms-swift": version})
    assert filled == [["ms-swift==4.5.2"]]
