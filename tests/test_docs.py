"""What the README and the docs say is held against the product."""

import re
import sys

import pytest

import mcore_gradfix
from tests.support import ROOT, run

RATIO = re.compile(r"(?<= )\d+\.\d{3}\b")


def test_the_readme_shows_what_the_demo_prints():
    printed = run(sys.executable, "benchmarks/demo.py").stdout
    shown = re.search(r"```text\n(Tiny .*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert RATIO.sub("x", printed) == RATIO.sub("x", shown)
    ratios = [[float(ratio) for ratio in RATIO.findall(text)] for text in (printed, shown)]
    assert ratios[0] == pytest.approx(ratios[1], abs=0.0015)  # the last digit may round either way


def test_every_patch_is_documented():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert not [name for name in mcore_gradfix.status() if f"`{name}`" not in text]
