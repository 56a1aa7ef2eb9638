"""The tables of `docs/patches.md`, and an entry for each patch that no other page describes."""

import itertools
import re
import sys
from collections.abc import Iterator

from benchmarks.markdown import table
from mcore_gradfix.patches import discover
from mcore_gradfix.patching import Patch
from mcore_gradfix.rigs.cases import Crash, Gradients, Norm, Values
from mcore_gradfix.rigs.catalogue import first_case

from .docs import ROOT, anchor

_DOCS = ROOT / "docs"
_FIRST = ("mcore-bridge", "megatron-core")
_HEADER = ("Patch", "What goes wrong", "Who is hit", "Releases", "Upstream")


def tables() -> str:
    return "\n\n".join(_sections())


def _sections() -> Iterator[str]:
    patches = sorted(discover(), key=lambda p: (p.package not in _FIRST, p.package, p.name))
    for package, (*group,) in itertools.groupby(patches, lambda patch: patch.package):
        yield f"## {package}\n\n{table(_HEADER, map(_row, group))}"
        yield from (_entry(patch) for patch in group if not described_at(patch.name))


def _row(patch: Patch) -> tuple[str, ...]:
    return (
        link_to(patch),
        with_code(patch.fault),
        with_code(patch.trigger),
        releases_of(patch),
        ", ".join(f"[#{url.rpartition('/')[2]}]({url})" for url in patch.upstream),
    )


def link_to(patch: Patch, page: str = "") -> str:
    link = described_at(patch.name) or f"{page}#{patch.name}"
    return f"[`{patch.name}`]({link}){', opt-in' if patch.opt_in else ''}"


def releases_of(patch: Patch) -> str:
    return " to ".join(dict.fromkeys((patch.affected.first, patch.affected.last)))


def _entry(patch: Patch) -> str:
    (docstring,) = (
        module.__doc__ or ""
        for name, module in sys.modules.items()
        if name.startswith("mcore_gradfix.patches.")
        and getattr(vars(module).get("PATCH"), "name", None) == patch.name
    )
    case = first_case(patch.name)
    harms = ", or ".join(
        f"{harm.kind.lower()} {when}".strip() for harm, when in patch.harms.items()
    )
    return (
        f"### `{patch.name}`\n\n**The fault:** {with_code(patch.fault)}."
        f"{'' if patch.upstream else ' We know of no upstream report.'}\n\n"
        f"**The patch:** {docstring.strip()}\n\n"
        f"**The test case:** {case.title.rstrip('†‡')}. Without the patch, {_symptom(case.wrong)}. "
        f"If you trained without it, see [Already trained](already-trained.md) under: {harms}."
    )


def _symptom(wrong: Gradients | Norm | Crash) -> str:
    if isinstance(wrong, Crash):
        return f"it fails with `{wrong.error}`"
    if isinstance(wrong, Norm):
        return "the gradient norm is wrong"
    if isinstance(wrong, Values):
        return f"{wrong.what} are wrong"
    which = ", ".join(f"`{pattern}`" for pattern in wrong.patterns)
    how = f"multiplied by {wrong.factor:g}" if wrong.factor else "wrong"
    return f"the gradients of {which} are {how}"


def with_code(text: str) -> str:
    return re.sub(r"\w+\(\w+=\.\.\.\)|\w+_\w+", r"`\g<0>`", text)


def described_at(name: str) -> str | None:
    """The section that the patch heads, or else the one with a table row for it."""
    for start in (f"# `{name}`\n", f"\n| `{name}` |"):
        for page in sorted((_DOCS / "patches").glob("*.md")):
            before, found, _ = page.read_text("utf-8").partition(start)
            if found:
                heading = re.findall(r"^#+ (.+)", before + found, re.M)[-1]
                return f"{page.relative_to(_DOCS)}#{anchor(heading)}"
    return None
