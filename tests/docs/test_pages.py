"""The pages are in step with the declarations, the saved results and each other."""

import dataclasses
import re

import pytest
from mcore_gradfix.patches.mcore_bridge import gdn_tp_average

from mcore_gradfix.patches import discover
from tests.support import ROOT
from tools import already_trained, patch_index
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


def test_a_patch_that_no_page_describes_gets_an_entry_from_its_module_and_its_row(monkeypatch):
    monkeypatch.setattr(patch_index, "described_at", lambda name: None)
    text = patch_index.tables()
    for patch in discover():
        assert f"[`{patch.name}`](#{anchor(f'`{patch.name}`')})" in text
        assert text.count(f"### `{patch.name}`\n") == 1
    entry = text.partition("### `gdn_tp_average`")[2].partition("###")[0]
    assert gdn_tp_average.__doc__.strip() in entry
    assert "the gradients of `*.in_proj.layer_norm_weight` are multiplied by 2" in entry


def test_every_patch_has_advice_for_a_run_that_was_trained_without_it():
    text = already_trained.table()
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
