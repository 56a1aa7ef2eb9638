"""The demo and the docs' examples run. The README's are in `tests/packaging`."""

import itertools
import re
import runpy
import shlex

import pytest

from benchmarks import demo
from mcore_gradfix import cpu, harness
from tests.forked import mcore_gradfix_command, run_forked
from tests.support import ROOT, run_python
from tools.docs import pages

from .blocks import code_blocks, shows

DOCS = ROOT / "docs"


@pytest.fixture(scope="module", autouse=True)
def the_stack_is_imported():
    cpu.preload(*harness.STACK)


def examples(page, language):
    return [code for kind, code in code_blocks(page) if kind == language]


@pytest.mark.full  # CI runs the demo itself, which fails if a patched gradient is off
def test_the_demo_shows_the_faults_and_their_end():
    printed = run_forked(demo.main)
    counts = re.findall(r"gradients that are off, of \d+ +(\d+) +(\d+)", printed)
    assert counts == [("6", "0"), ("19", "0")]
    assert re.search(r"ple\.key_proj +2\.000 ! +1\.000\n", printed)


def test_the_example_of_a_builder_passes(tmp_path):
    (example,) = examples(DOCS / "check.md", "python")
    file = tmp_path / "test_ours.py"
    file.write_text(example)
    run_forked(lambda: runpy.run_path(file)["test_our_model"]())


def test_the_example_of_the_cpu_stack_prints_what_its_comment_says():
    (example,) = examples(DOCS / "stacks.md", "python")
    assert run_forked(lambda: exec(example, {})).endswith(example.rpartition("# ")[2])


def test_every_call_of_apply_is_accepted():
    found = (code for page in pages() for code in examples(page, "python"))
    calls = [code for code in found if code.startswith("mcore_gradfix.apply(")]
    assert len(calls) >= 4
    run_python("\n".join(("import mcore_gradfix", *calls)))


@pytest.mark.parametrize(("number", "exit_code"), [(0, 1), (1, 0)], ids=["fault", "remedy"])
def test_the_worked_example_prints_what_it_shows(number, exit_code):
    page = DOCS / "development.md"
    command, excerpt = (examples(page, language)[number] for language in ("sh", "text"))
    words = shlex.split(command.replace("\\\n", ""))
    variables = dict(w.split("=", 1) for w in itertools.takewhile(lambda w: "=" in w, words))
    program, *arguments = words[len(variables) :]
    assert program == "mcore-gradfix"
    printed = mcore_gradfix_command(*arguments, variables=variables, exit_code=exit_code)
    assert shows(printed, excerpt)


def test_the_manuals_report_is_what_check_prints():
    blocks = code_blocks(DOCS / "check.md")
    (command, excerpt), *_ = (
        (a, b) for (_, a), (kind, b) in itertools.pairwise(blocks) if kind == "text"
    )
    assert shows(mcore_gradfix_command(*command.split()[1:]), excerpt)
