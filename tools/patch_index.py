"""The tables of `docs/patches.md`, from the patches' declarations."""

import itertools
import re

from benchmarks.markdown import table
from mcore_gradfix.patches import discover
from mcore_gradfix.patching import Patch

from .docs import ROOT, anchor

_DOCS = ROOT / "docs"
_FIRST = ("mcore-bridge", "megatron-core")
_HEADER = ("Patch", "What goes wrong", "Who is hit", "Releases", "Upstream")


def tables() -> str:
    patches = sorted(discover(), key=lambda p: (p.package not in _FIRST, p.package, p.name))
    return "\n\n".join(
        f"## {package}\n\n{table(_HEADER, map(_row, group))}"
        for package, group in itertools.groupby(patches, lambda patch: patch.package)
    )


def _row(patch: Patch) -> tuple[str, ...]:
    return (
        f"[`{patch.name}`]({described_at(patch.name)}){', opt-in' if patch.opt_in else ''}",
        _with_code(patch.fault),
        _with_code(patch.trigger),
        " to ".join(dict.fromkeys((patch.affected.first, patch.affected.last))),
        ", ".join(f"[#{url.rpartition('/')[2]}]({url})" for url in patch.upstream),
    )


def _with_code(text: str) -> str:
    return re.sub(r"\w+\(\w+=\.\.\.\)|\w+_\w+", r"`\g<0>`", text)


def described_at(name: str) -> str:
    """The section that the patch heads, or else the one with a table row for it."""
    for start in (f"# `{name}`\n", f"\n| `{name}` |"):
        for page in sorted((_DOCS / "patches").glob("*.md")):
            before, found, _ = page.read_text("utf-8").partition(start)
            if found:
                heading = re.findall(r"^#+ (.+)", before + found, re.M)[-1]
                return f"{page.relative_to(_DOCS)}#{anchor(heading)}"
    raise LookupError(f"no page in docs/patches has a heading or a table row for `{name}`")
