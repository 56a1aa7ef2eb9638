"""What the reports of `check`, `diff` and `selftest` share, as text and as JSON."""

import json
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_WIDTH, _INDENT = 100, 10
_NAMES_SHOWN = 4
EXIT_CODES = {"matches": 0, "differs": 1, "not_judged": 2}
TURN_ON = (
    "turn the patches on. Start your command with MCORE_GRADFIX=1, or your script with: "
    "import mcore_gradfix; mcore_gradfix.apply()"
)


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal or forge a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def paragraphs(each_as_lines: Iterable[Iterable[str]]) -> str:
    return "\n\n".join(filter(None, ("\n".join(map(printable, each)) for each in each_as_lines)))


def labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=label.ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def what_next(text: str) -> list[str]:
    """A command follows the first colon, and stays on one line, to be copied."""
    words, colon, command = text.partition(": ")
    lines = labelled("Next", words + colon.strip())
    return [*lines, f"{' ' * _INDENT}{printable(command)}"] if command else lines


def as_json(document: Mapping[str, Any]) -> str:
    return json.dumps(_finite(document), indent=2, allow_nan=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
