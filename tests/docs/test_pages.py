"""The pages are in step with the declarations, the saved results and each other."""

import dataclasses
import re

import pytest
from mcore_gradfix.patches.mcore_bridge import gdn_tp_average

from mcore_gradfix.patches import discover
from tests.support import ROOT
from tools import faults
from tools.docs import anchor, filled, pages

from .blocks import prose

each_page = pytest.mark.parametrize("page", [*pages()], ids=lambda p: str(p.relative_to(ROOT)))


def links(page):
    """The file and the section of each link within the repository."""
    for path, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, section


@each_page
def test_generated_text_is_not_stale(page):
    text = page.read_text("utf-8")
    assert filled(text) == text, "run `make docs`"


def test_a_changed_declaration_makes_the_list_of_patches_stale(monkeypatch):
    first, *others = discover()
    changed = dataclasses.replace(first, trigger="Somebody else")
    monkeypatch.setattr(faults, "discover", lambda: [changed, *others])
    text = (ROOT / "docs" / "faults.md").read_text("utf-8")
    assert "Somebody else" in filled(text) != text


def test_every_patch_has_one_entry_from_its_module_and_its_figures():
    text = faults.entries()
    assert {text.count(f"#### `{patch.name}`\n") for patch in discover()} == {1}
    entry = text.partition("#### `gdn_tp_average`")[2].partition("###")[0]
    assert gdn_tp_average.__doc__.strip() in entry
    assert "the worst gradient is 2 times its size" in entry
    assert all(each in entry for each in ("1.6.2 to 1.6.5", "keep the run", "no report"))


@each_page
def test_links_lead_somewhere(page):
    for target, section in links(page):
        assert target.exists()
        if section:
            assert section in map(anchor, re.findall(r"^#+ (.+)", prose(target), re.M)), target


def test_every_page_is_linked_from_another():
    linked = {target for page in pages() for target, _ in links(page) if target != page}
    assert set(pages()) - linked == {ROOT / "README.md"}
