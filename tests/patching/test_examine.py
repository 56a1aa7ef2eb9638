"""What the engine does with a patch's answer: faulty, fixed or unknown."""

from unittest import mock

import pytest

from mcore_gradfix import GradfixError
from mcore_gradfix.patching import Trial, faulty, fixed, unknown
from mcore_gradfix.patching.trial import trial_of

CANNOT_TELL = {
    "unknown": lambda: unknown("never seen"),
    "unknown, with no words": lambda: unknown(""),
    "an error": lambda: 1 / 0,
    "no answer": lambda: None,
    "a bare truth": lambda: True,
}
each_way_of_not_knowing = pytest.mark.parametrize("examine", CANNOT_TELL.values(), ids=CANNOT_TELL)


def test_faulty_code_is_mended(toy):
    toy.declare(examine=lambda: faulty("it doubles"))
    toy.apply(strict=True)
    assert (toy.load().gradient(3), toy.status.state) == (3, "active")


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("evidence", ["it has the fix", ""])
def test_fixed_code_is_left_alone(toy, idempotent, evidence):
    toy.declare(examine=lambda: fixed(evidence), idempotent=idempotent)
    toy.apply(strict=True)
    assert (toy.load().gradient(3), toy.status.changes) == (6, ())
    assert (toy.status.state, toy.status.why) == ("not_needed", evidence)


@each_way_of_not_knowing
@pytest.mark.parametrize("is_imported", [False, True])
def test_unknown_code_is_left_alone_with_one_warning(toy, capsys, examine, is_imported):
    toy.declare(examine=examine, catch_up=(catch_up := mock.Mock()))
    if is_imported:
        toy.load()
    toy.apply()
    assert [toy.load().gradient(3) for _ in range(3)] == [6] * 3
    toy.apply()
    assert (toy.status.state, toy.status.changes, catch_up.called) == ("unsupported", (), False)
    assert capsys.readouterr().err.count("not applied, so the fault may be there") == 1


def test_under_strict_unknown_code_raises(toy):
    toy.declare(examine=CANNOT_TELL["unknown"])
    toy.apply(strict=True)
    with pytest.raises(GradfixError, match="never seen"):
        toy.load().gradient(3)


@each_way_of_not_knowing
def test_an_idempotent_patch_acts_on_unknown_code_and_asks_once(toy, examine):
    toy.declare(examine=(asked := mock.Mock(side_effect=examine)), idempotent=True)
    toy.apply(strict=True)
    assert [toy.load().gradient(3) for _ in range(3)] == [3] * 3
    assert (toy.status.state, toy.status.warnings, asked.call_count) == ("active", (), 1)


def test_a_trial_is_held_once_and_again_when_the_function_is_replaced(toy):
    held = []

    @trial_of(toy.module, "Base.gradient")
    def examine(gradient):
        with Trial("gradient") as trial:
            held.append(trial.copy(gradient)(None, 1))
        return faulty("it doubles") if held[-1] == 2 else fixed("it does not")

    toy.declare(examine=examine)
    toy.apply(strict=True)
    leaf = toy.load()
    assert (leaf.gradient(3), leaf.gradient(3), held) == (3, 3, [2])
    leaf.Base.gradient = lambda _, x: x
    assert (leaf.gradient(3), toy.status.state, held) == (6, "not_needed", [2, 1])
