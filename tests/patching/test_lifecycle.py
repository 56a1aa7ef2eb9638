"""Every order of import, apply and revert, and living with other people's wrappers."""

import copy
import functools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcore_gradfix import GradfixError
from mcore_gradfix.patching import Hook

from .toys import Toy, halve


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from(["load", "apply", "skip", "revert"]), max_size=7))
def test_the_last_call_decides_in_any_order_and_never_corrects_twice(steps):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(folder)
        toy, on = Toy(Path(folder)), False
        actions = {
            "load": toy.load,
            "apply": toy.apply,
            "skip": lambda: toy.apply(skip="halve"),
            "revert": toy.engine.revert,
        }
        for step in steps:
            actions[step]()
            on = on if step == "load" else step == "apply"
        assert toy.is_loaded == ("load" in steps)
        assert toy.status.state == (("active" if toy.is_loaded else "waiting") if on else "off")
        assert toy.load().gradient(3) == (3 if on else 6)
        toy.engine.announce()
        toy.engine.revert()


def test_revert_puts_back_the_very_function(toy):
    original = toy.load().gradient
    toy.apply()
    toy.engine.revert()
    assert toy.load().gradient is original


def test_an_inherited_method_is_wrapped_on_the_subclass_alone(toy):
    toy.declare(hooks=(Hook(toy.module, "Layer.gradient", halve),))
    toy.apply()
    leaf = toy.load()
    assert (copy.deepcopy(leaf.Layer()).gradient(3), leaf.Base().gradient(3)) == (3, 6)
    toy.engine.revert()
    assert "gradient" not in vars(leaf.Layer)


def with_wraps(inner):
    return functools.wraps(inner)(lambda x: inner(x) + 100)


def with_a_closure(inner):
    return lambda x: inner(x) + 100


def with_partial(inner):
    return functools.partial(lambda x, function: function(x) + 100, function=inner)


@pytest.mark.parametrize("wrap", [with_wraps, with_a_closure, with_partial])
@pytest.mark.parametrize(("theirs_is", "patched"), [("inside", 53), ("outside", 103)])
def test_someone_elses_wrapper_survives_apply_and_revert(toy, wrap, theirs_is, patched):
    leaf = toy.load()
    if theirs_is == "outside":
        toy.apply()
    leaf.gradient = theirs = wrap(leaf.gradient)
    toy.apply()
    assert (leaf.gradient(3), toy.status.state) == (patched, "active")
    toy.engine.revert()
    assert leaf.gradient is theirs
    assert leaf.gradient(3) == 106


def test_under_a_wrapper_that_hides_ours_the_correction_is_still_made_once(toy):
    toy.apply()
    leaf = toy.load()
    hidden = [leaf.gradient]
    leaf.gradient = lambda x: hidden[0](x)
    toy.apply()
    assert leaf.gradient(3) == 3


def test_a_displaced_patch_is_seen_and_restored_by_another_apply(toy):
    leaf = toy.load()
    original = leaf.gradient
    toy.apply()
    leaf.gradient = original
    assert toy.status.state == "displaced"
    assert f"{toy.module}.gradient" in toy.status.why
    toy.apply()
    assert (leaf.gradient(3), toy.status.state) == (3, "active")


def test_revert_leaves_whatever_displaced_us(toy):
    toy.apply()
    toy.load().gradient = abs
    toy.engine.revert()
    assert toy.load().gradient is abs


def test_a_patch_with_a_missing_target_changes_nothing_and_says_so(toy, capsys):
    toy.declare(hooks=(Hook(toy.module, "gradient", halve), Hook(toy.module, "gone", halve)))
    toy.apply()
    assert toy.load().gradient(3) == 6
    assert toy.status.state == "unsupported"
    assert capsys.readouterr().err.count("gone does not exist") == 1


def test_strict_raises_and_still_applies_the_other_patches(toy):
    toy.declare(toy.patch(name="broken", hooks=(Hook(toy.module, "gone", halve),)))
    leaf = toy.load()
    with pytest.raises(GradfixError, match=r"broken: .*gone does not exist"):
        toy.apply(strict=True)
    assert leaf.gradient(3) == 3


def test_strict_raises_from_the_import_that_shows_the_trouble(toy):
    toy.declare(hooks=(Hook(toy.module, "gone", halve),))
    toy.apply(strict=True)
    with pytest.raises(GradfixError, match="gone does not exist"):
        toy.load()


@pytest.mark.parametrize(
    ("version", "state", "known_affected"),
    [
        ("0.9", "not_needed", False),
        ("1.2.dev3+fork", "unsupported", True),
        ("2", "unsupported", False),
    ],
)
def test_a_missing_module_is_fine_only_in_a_release_older_than_the_fault(
    toy, version, state, known_affected
):
    toy.install_as(version)
    (toy.folder / "leaf.py").unlink()
    toy.apply()
    found = toy.status
    assert (found.state, found.version, found.known_affected) == (state, version, known_affected)
    assert bool(found.warnings) == (state == "unsupported")
    assert not toy.is_loaded


def test_a_release_older_than_the_patch_supports_is_left_alone_with_a_warning(toy):
    toy.declare(oldest="1.0")
    toy.install_as("0.9")
    toy.apply()
    assert (toy.load().gradient(3), toy.status.state) == (6, "unsupported")
    assert "0.9 is older than 1.0" in toy.status.warnings[0]


def test_a_missing_module_is_fine_where_the_version_says_nothing(toy):
    toy.declare(found_by_feature=True)
    toy.install_as("1.1")
    (toy.folder / "leaf.py").unlink()
    toy.apply(strict=True)
    assert toy.status.state == "not_needed"


def test_an_opt_in_patch_has_to_be_named(toy):
    toy.declare(opt_in=True)
    toy.apply(skip="halve")
    assert (toy.load().gradient(3), toy.status.notes) == (6, ())
    toy.apply()
    assert (toy.load().gradient(3), toy.status.state) == (6, "off")
    assert toy.status.notes == ("affected",)
    toy.apply(enable=["halve"])
    assert toy.load().gradient(3) == 3


@pytest.mark.parametrize(("rank", "lines"), [("0", 1), ("1", 0)])
def test_changes_are_added_up_into_one_line_on_rank_0(toy, rank, lines, capsys, monkeypatch):
    monkeypatch.setenv("RANK", rank)
    toy.apply()
    for _ in range(3):
        toy.load().gradient(1)
    toy.engine.announce()
    toy.engine.announce()
    assert capsys.readouterr().err == "[mcore_gradfix] halve: 3 parameters halved\n" * lines
    assert toy.status.changes == ("3 parameters halved",)
