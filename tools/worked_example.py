"""The listings of `docs/development.md`, from the files that CI runs."""

import ast
import textwrap

from .docs import ROOT

_PATCH = "gdn_tp_average"


def patch() -> str:
    return _listing(_read(f"patches/mcore_bridge/{_PATCH}.py"))


def row() -> str:
    return _listing(
        f"{_excerpt('mcore_gradfix/rigs/catalogue/mcore_bridge.py', f'Case({_PATCH!r}')},"
    )


def option() -> str:
    return _listing(
        _excerpt("mcore_gradfix/check/trainers/own_step/options.py", "overlap_grad_reduce:")
    )


def _excerpt(path: str, start: str) -> str:
    source = _read(path)
    (found,) = (node for node in ast.walk(ast.parse(source)) if ast.unparse(node).startswith(start))
    return textwrap.dedent(ast.get_source_segment(source, found, padded=True) or "")


def _read(path: str) -> str:
    return (ROOT / path).read_text("utf-8")


def _listing(source: str) -> str:
    return f"```python\n{source.strip()}\n```"
