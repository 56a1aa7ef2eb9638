"""What every patch promises, whatever its fault. A patch's class inherits it and names the patch.

Each test runs the patch's own case from the correctness benchmark, on real ranks. Only what
happens around `apply()` differs.
"""

import dataclasses
import functools
import importlib
import json
import re
import sys

import pytest

import mcore_gradfix
from benchmarks.correctness.catalogue import SUITES
from mcore_gradfix import apply, revert, status
from mcore_gradfix.cpu import RankError, run_ranks
from mcore_gradfix.frameworks import discover as frameworks
from mcore_gradfix.patches import discover
from mcore_gradfix.patching import target
from mcore_gradfix.patching.engine import Engine
from mcore_gradfix.patching.options import parse_options
from tests.support import run

from . import backports

PATCHES = {patch.name: patch for patch in discover()}
OPT_IN = {name for name, patch in PATCHES.items() if patch.opt_in}
ALL_ON = {"enable": OPT_IN}
REDUCTION = (
    "megatron.core.distributed.finalize_model_grads",
    "_allreduce_non_tensor_model_parallel_grads",
)


def plain(inner):
    """As a profiler wraps. Its own code has the words by which a fix might be guessed at."""

    def wrapper(*args, **kwargs):
        for _ in (
            "all_reduce",
            "size",
            "clone",
            "cp_group",
            "tuple",
            "dp_world_size",
            "sequence_parallel_size",
        ):
            pass
        return inner(*args, **kwargs)

    return wrapper


def with_wraps(inner):
    return functools.wraps(inner)(plain(inner))


def unknown(*args):
    raise NotImplementedError


class Contract:
    patch: str
    suite: str
    """Of the benchmark, which has the patch's case."""
    stack: str
    """Where the fault is, and the contract is tested."""
    fixed_on = None
    """A stack that has the fix. Without one, `backport` makes a release that has it."""
    reads = ()
    """What the patch looks at without wrapping it, as `(module, attribute)`."""
    state_with_the_fix = "active"

    def __init_subclass__(cls):
        if "patch" not in vars(cls):
            return
        for name in [name for name in dir(cls) if name.startswith("test_")]:
            test = functools.wraps(inherited := getattr(cls, name))(plain(inherited))
            test.pytestmark = [*getattr(inherited, "pytestmark", ())]
            stack = cls.fixed_on if cls.fixed_on and name.endswith("has_the_fix") else cls.stack
            setattr(cls, name, pytest.mark.stack(stack)(test))

    def is_right(self, options):
        """Run the case. It calls `mcore_gradfix.apply(**options)` on each rank."""
        suite, case = next(
            (s, c)
            for s in SUITES.values()
            for c in s.cases
            if c.patch == self.patch and s.name == self.suite
        )
        module = importlib.import_module(f"benchmarks.correctness.suites.{suite.name}")
        try:
            found = getattr(module, case.name)(options)
        except RankError as error:
            if case.crash and re.search(case.crash, str(error)):
                return False
            raise
        return not any(each.is_off for each in (*found.grads.values(), found.norm))

    def backport(self):
        """By default the fix is a second copy of the patch, which has set the right state."""
        engine = Engine(lambda: [dataclasses.replace(PATCHES[self.patch], after=())], frameworks())
        engine.apply(parse_options(engine.patches, self.patch, None, None, False, None))

    @property
    def targets(self):
        hooked = [(hook.module, hook.attribute) for hook in PATCHES[self.patch].hooks]
        return [each for each in (*hooked, *self.reads) if each[0] in sys.modules]

    def wrap_targets(self, wrap):
        for each in self.targets:
            backports.replace(*each, wrap(target(*each)))

    def holds(self, monkeypatch, around, state="active"):
        """Whether the case is right, with `around(apply)` in place of its call of `apply()`."""

        def instead(**options):
            if options != ALL_ON:
                return apply(**options)  # for a reference
            for module in PATCHES[self.patch].required_modules:
                importlib.import_module(module)
            self.prepare()
            around(functools.partial(apply, **options))
            found = status()[self.patch]
            assert found.state == state, found.why
            return None

        monkeypatch.setattr(mcore_gradfix, "apply", instead)
        return self.is_right(ALL_ON)

    def test_applied_before_the_import(self):
        assert applied_first(type(self).__module__, self.suite, self.stack)[self.patch] == [
            "waiting",
            True,
        ]

    def test_applied_twice_after_the_import(self, monkeypatch):
        assert self.holds(monkeypatch, lambda apply: (apply(), apply()))

    def test_reverted(self, monkeypatch):
        def around(apply_all):
            before = [target(*each) for each in self.targets]
            apply_all()
            revert()
            assert [target(*each) for each in self.targets] == before
            apply(skip=self.patch, enable=OPT_IN - {self.patch})

        assert not self.holds(monkeypatch, around, state="off")

    @pytest.mark.parametrize(("under", "over"), [(plain, with_wraps), (with_wraps, plain)])
    def test_between_other_peoples_wrappers(self, under, over, monkeypatch):
        def around(apply):
            self.wrap_targets(under)
            apply()
            self.wrap_targets(over)
            theirs = [target(*each) for each in self.targets]
            apply()
            assert [target(*each) for each in self.targets] == theirs

        assert self.holds(monkeypatch, around)

    def test_on_a_release_that_has_the_fix(self, monkeypatch):
        def around(apply):
            if not self.fixed_on:
                self.backport()
            apply()

        assert self.holds(monkeypatch, around, self.state_with_the_fix)

    def test_on_code_that_it_does_not_know(self):
        def work():
            for module in PATCHES[self.patch].required_modules:
                importlib.import_module(module)
            self.prepare()
            self.wrap_targets(lambda _: unknown)
            return apply(only=self.patch)[self.patch]

        (found,) = run_ranks(work, 1)
        assert found.state == "unsupported"
        assert "not applied, so the fault may be there" in found.warnings[0]

    def prepare(self):
        """Whatever else the fault needs of the process."""


def contracts_in(module):
    found = vars(importlib.import_module(module)).values()
    return [
        cls
        for cls in found
        if isinstance(cls, type) and issubclass(cls, Contract) and "patch" in vars(cls)
    ]


@functools.cache
def applied_first(module, suite, stack):
    """For each patch of a test module: its state before the import, and whether it works."""
    done = run(
        sys.executable, "-m", "tests.patches.applied_first", module, suite, stack, timeout=600
    )
    return json.loads(done.stdout.splitlines()[-1])
