"""The syntax of a running function, if its file still says what the function does."""

import ast
import functools
import linecache
import os
import time
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

from .layers import nested_code


def syntax_of(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of upstream's invalid escapes, which may be errors
        node, text = _statement_at(lines, code)
        if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            return None
        # Compiling a whole file is slow, so it is left for one that is in doubt.
        is_plain = _is_older_than_the_process(code) and all(n in text for n in code.co_names)
        is_same = is_plain or _compiles_to(lines, code)
    return node if is_same and _has_its_defaults(function, node) else None


def _statement_at(lines: list[str], code: CodeType) -> tuple[ast.stmt | None, str]:
    lines = lines[code.co_firstlineno - 1 :]
    for end in _possible_ends(lines, code):
        text = "".join(lines[:end])
        try:
            (statement,) = ast.parse(f"if True:\n{text}" if text[0].isspace() else text).body
        except (SyntaxError, ValueError):  # that line is inside a string or brackets
            continue
        return statement.body[0] if isinstance(statement, ast.If) else statement, text
    return None, ""


def _possible_ends(lines: list[str], code: CodeType) -> Iterator[int]:
    """`inspect.getblock` would take longer than all the rest."""
    if not lines:
        return
    numbers = (line for each in nested_code(code) for *_, line in each.co_lines() if line)
    depth = len(lines[0]) - len(lines[0].lstrip())
    for end in range(max(max(numbers, default=0) - code.co_firstlineno + 1, 1), len(lines)):
        text = lines[end].lstrip()
        if text and text[0] != "#" and len(lines[end]) - len(text) <= depth:
            yield end
    yield len(lines)


def _is_older_than_the_process(code: CodeType) -> bool:
    try:
        return os.stat(code.co_filename).st_ctime < _STARTED
    except OSError:
        return False


def _start_of_the_process() -> float:
    """A little early, since both clocks are coarse. 0 where the system does not tell."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError, LookupError, ValueError):
        return 0.0
    return time.time() - age - 2


_STARTED = _start_of_the_process()  # now, since a forked rank is younger than its imports


def _compiles_to(lines: list[str], code: CodeType) -> bool:
    return any(each == code for each in _all_code_in("".join(lines)))


@functools.lru_cache(maxsize=4)
def _all_code_in(text: str) -> list[CodeType]:
    try:
        return [*nested_code(compile(text, "", "exec", dont_inherit=True))]
    except (SyntaxError, ValueError):
        return []


def _has_its_defaults(function: FunctionType, node: ast.FunctionDef) -> bool:
    """They are not in its code, and a library may have set others."""
    written = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return len(written) == len(held) and all(
        type(value) is type(each.value) and value == each.value
        for each, value in zip(written, held, strict=True)
        if isinstance(each, ast.Constant)
    )
