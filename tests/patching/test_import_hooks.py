"""Hooks on an import, beside those of wrapt, which tracers and the CPU stack use."""

import sys
from importlib.machinery import SourceFileLoader

import pytest
import wrapt

from mcore_gradfix.patching import import_hooks
from mcore_gradfix.patching.import_hooks import when_imported


def test_each_hook_runs_once_and_in_order_on_the_finished_module(toy):
    seen = []
    for number in (1, 2):
        when_imported(toy.module, lambda module, n=number: seen.append(module.gradient(n)))
    assert seen == []
    toy.load()
    when_imported(toy.module, lambda module: seen.append(module.gradient(3)))
    assert seen == [2, 4, 6]


def test_a_hook_waits_through_an_import_that_fails(toy):
    seen, source = [], (file := toy.folder / "leaf.py").read_text()
    when_imported(toy.module, seen.append)
    file.write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        toy.load()
    assert seen == []
    file.write_text(source)
    assert [toy.load()] == seen


@pytest.mark.parametrize("ours_is", ["first", "last"])
def test_beside_wrapt_both_run_and_the_module_keeps_its_own_loader(toy, monkeypatch, ours_is):
    seen = []
    when_imported(toy.module, lambda _: seen.append("ours"))
    wrapt.register_post_import_hook(lambda _: seen.append("theirs"), toy.module)
    rest = [each for each in sys.meta_path if each is not import_hooks._FINDER]
    at = 0 if ours_is == "first" else rest.index(next(filter(is_wrapts, rest))) + 1
    monkeypatch.setattr(sys, "meta_path", [*rest[:at], import_hooks._FINDER, *rest[at:]])
    module = toy.load()
    assert sorted(seen) == ["ours", "theirs"]
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


def is_wrapts(finder):
    return type(finder).__module__.startswith("wrapt")
