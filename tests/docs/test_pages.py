"""The pages are in step with the declarations, the saved results and each other."""

import dataclasses
import re

import pytest

from mcore_gradfix.patches import discover
from tests.support import ROOT
from tools import patch_index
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
    monkeypatch.setattr(patch_index, "discover", lambda: [changed, *others])
    text = (ROOT / "docs" / "patches.md").read_text("utf-8")
    assert "Somebody else" in filled(text) != text


def test_a_patch_that_no_page_describes_is_refused():
    with pytest.raises(LookupError, match="`brand_new`"):
        patch_index.described_at("brand_new")


def test_every_patch_has_advice_for_a_run_that_was_trained_without_it():
    text = prose(ROOT / "docs" / "already-trained.md")
    assert not [patch.name for patch in discover() if f"`{patch.name}`" not in text]


@each_page
def test_links_lead_somewhere(page):
    for target, section in links(page):
        assert target.exists()
        if section:
            assert section in map(anchor, re.findall(r"^#+ (.+)", prose(target), re.M)), target


def test_every_page_is_linked_from_another():
    linked = {target for page in pages() for target, _ in links(page) if target != page}
    assert set(pages()) - linked == {ROOT / "README.md"}
