"""Wrappers that hide their target, and targets that a patch does not know."""

import functools
import types

import pytest

from mcore_gradfix import GradfixError
from mcore_gradfix.patching import Hook, Trial, Unsupported, arguments, call_with, defined

from .toys import halve


def log(message, level=0):
    return message, level


def in_a_closure(inner):
    def wrapper(*args, **kwargs):
        log("called")
        return inner(*args, **kwargs)

    return wrapper


def in_a_global(inner):
    scope = {"_original": inner, "log": log}
    exec("def gradient(*args, **kwargs): log(1); return _original(*args, **kwargs)", scope)
    return scope["gradient"]


def in_a_registry(inner):
    state = types.SimpleNamespace(saved={"gradient": inner})
    return lambda *args, **kwargs: state.saved["gradient"](*args, **kwargs)


class InAnObject:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def in_a_bound_method(inner):
    return InAnObject(inner).__call__


def twice(inner):
    hidden = in_a_closure(inner)
    return functools.wraps(hidden)(in_a_registry(hidden))


each_wrapper = pytest.mark.parametrize(
    "wrap", [in_a_closure, in_a_global, in_a_registry, InAnObject, in_a_bound_method, twice]
)


def halve_the_argument(context, wrapped, *args, **kwargs):
    return call_with(wrapped, {"x": arguments(wrapped, *args, **kwargs)["x"] / 2}, *args, **kwargs)


@each_wrapper
@pytest.mark.parametrize("theirs_is", ["inside", "outside"])
def test_a_hook_reads_arguments_by_name_through_any_wrapper(toy, wrap, theirs_is):
    toy.declare(hooks=(Hook(toy.module, "gradient", halve_the_argument, takes=("x",)),))
    leaf = toy.load()
    original = leaf.gradient
    if theirs_is == "outside":
        toy.apply(strict=True)
    leaf.gradient = wrap(leaf.gradient)
    toy.apply(strict=True)
    assert (leaf.gradient(3), leaf.gradient(x=3), toy.status.state) == (3, 3, "active")
    assert defined(toy.module, "gradient") is original


@each_wrapper
def test_a_function_that_takes_any_arguments_is_not_mistaken_for_its_helper(toy, wrap):
    source = "def scale(x, by): return x * by\ndef gradient(*args): return scale(*args, 2)"
    (toy.folder / "leaf.py").write_text(source)
    leaf = toy.load()
    original, leaf.gradient = leaf.gradient, wrap(leaf.gradient)
    assert defined(toy.module, "gradient") is original


def test_arguments_are_named_with_no_hook_to_help():
    def target(first, second=2):
        pass

    assert arguments(in_a_closure(target), 1, second=3) == {"first": 1, "second": 3}
    assert arguments(target, 1, for_a_wrapper=3) == {"first": 1, "for_a_wrapper": 3}


def test_a_target_whose_parameters_cannot_be_found_is_unsupported(toy):
    toy.declare(hooks=(Hook(toy.module, "gradient", halve_the_argument, takes=("x",)),))
    toy.load().gradient = lambda *args: 2 * args[0]
    toy.apply()
    assert (toy.load().gradient(3), toy.status.state) == (6, "unsupported")
    assert "does not take x" in toy.status.warnings[0]


@pytest.mark.parametrize("where", ["probe", "examine"])
def test_an_error_while_looking_at_the_code_means_unsupported(toy, where):
    toy.declare(**{where: lambda: toy.load().Renamed})
    toy.apply()
    assert (toy.load().gradient(3), toy.status.state) == (6, "unsupported")
    assert "Renamed" in toy.status.warnings[0]
    with pytest.raises(GradfixError, match="Renamed"):
        toy.apply(strict=True)


def test_a_hook_that_gives_up_says_so_in_its_state(toy):
    def hook(context, wrapped, x):
        return halve(context, wrapped, x) if x > 0 else context.give_up("x is negative")

    toy.declare(hooks=(Hook(toy.module, "gradient", hook),))
    toy.apply()
    assert (toy.load().gradient(3), toy.status.state) == (3, "active")
    toy.load().gradient(-3)
    assert (toy.status.state, toy.status.why) == ("unsupported", "x is negative")


UPSTREAM = """
import torch
def helper(x):
    torch.distributed.all_reduce(x)
    return scale(x)
def scale(x):
    return 2 * x
def outer(x):
    return helper(x)
"""


def test_a_trial_reaches_helpers_and_leaves_the_real_code_alone():
    exec(UPSTREAM, scope := {"__name__": "upstream"})
    before, reduced = dict(scope), []
    with Trial("outer", {"all_reduce": reduced.append}, scale=lambda x: 3 * x) as trial:
        assert (trial.copy(scope["outer"])(1), reduced) == (3, [1])
    assert scope == before


def test_a_trial_reaches_no_real_collective():
    exec(UPSTREAM, scope := {"__name__": "upstream"})
    with (
        pytest.raises(Unsupported, match=r"outer is not code.*all_reduce"),
        Trial("outer") as trial,
    ):
        trial.copy(scope["outer"])(1)
