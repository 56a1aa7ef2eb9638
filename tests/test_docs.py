"""What the README and the docs say is held against the product."""

import re
import sys

import pytest

import mcore_gradfix
from tests.check.inputs import run_check
from tests.support import ROOT, run

RATIO = re.compile(r"(?<= )\d+\.\d{3}\b")


def test_the_readme_shows_what_the_demo_prints():
    printed = run(sys.executable, "-m", "benchmarks.demo").stdout
    shown = re.search(r"```text\n(Tiny .*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert RATIO.sub("x", printed) == RATIO.sub("x", shown)
    ratios = [[float(ratio) for ratio in RATIO.findall(text)] for text in (printed, shown)]
    assert ratios[0] == pytest.approx(ratios[1], abs=0.0015)  # the last digit may round either way


def test_the_readme_shows_what_check_prints(capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    block = r"```sh\nmcore-gradfix check (.*?)\n```\s+```text\n(.*?)```"
    arguments, shown = re.search(block, (ROOT / "README.md").read_text(), re.S).groups()
    code, printed, _ = run_check(capfd, *arguments.split())
    assert code == 0
    assert all(part in printed for part in shown.split("...\n"))


def test_the_example_of_a_builder_passes(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/check.md").read_text(), re.S)[1]
    (tmp_path / "test_ours.py").write_text(example)
    assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=tmp_path).stdout


def test_every_patch_is_documented():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert not [name for name in mcore_gradfix.status() if f"`{name}`" not in text]
