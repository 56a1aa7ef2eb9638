import re

from mcore_gradfix.patches import discover
from tests.support import ROOT


def test_every_patch_has_one():
    """By text, since the contracts of different stacks cannot be imported together."""
    text = "".join(path.read_text() for path in ROOT.glob("tests/patches/*/test_contract.py"))
    named = {
        name
        for line in re.findall(r"^    .*\bpatch\b.* = (.*)", text, re.M)
        for name in re.findall(r'"(\w+)"', line)
    }
    assert [patch.name for patch in discover() if patch.name not in named] == []
