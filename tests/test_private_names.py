"""No folder imports another's private names. import-linter sees modules, and not names."""

import ast
from pathlib import Path

import pytest

from tests.support import ROOT

FOLDERS = ("mcore_gradfix", "patches", "stacks", "benchmarks", "tools", "tests")


def folder_of(name):
    """The innermost package among the leading parts of a dotted name."""
    first = int(name[:2] == ("mcore_gradfix", "patches"))  # those lie at the top of the checkout
    lengths = range(len(name), 0, -1)
    return next(name[:n] for n in lengths if ROOT.joinpath(*name[first:n]).is_dir())


def private_imports(path, source):
    """A private name or module belongs to the folder that it lies in, and to its tests."""
    here = ("mcore_gradfix",) * (path.parts[0] == "patches") + path.parts[:-1]
    tested = ("mcore_gradfix", *here[1:]) if here[0] == "tests" else here
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            start = here[: len(here) + 1 - node.level] if node.level else ()
            module = (*start, *filter(None, (node.module or "").split(".")))
            names = [(*module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [tuple(alias.name.split(".")) for alias in node.names]
        else:
            continue
        for name in names:
            is_private = any(part.startswith("_") and not part.endswith("__") for part in name)
            if name[0] in FOLDERS and is_private and folder_of(name) not in (here, tested):
                yield ".".join(name)


@pytest.mark.parametrize(
    ("source", "is_refused"),
    [
        ("from ._zigzag import places", False),
        ("from . import _zigzag", False),
        ("from torch import _C", False),
        ("from ..megatron_core import _router", True),
        ("from ..megatron_core._router import rescale", True),
        ("from mcore_gradfix.patching.engine import _choices", True),
        ("import mcore_gradfix.patches.megatron_core._router", True),
    ],
)
def test_what_counts_as_private(source, is_refused):
    assert any(private_imports(Path("patches/mcore_bridge/new.py"), source)) == is_refused


def test_no_folder_imports_the_private_names_of_another():
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    found = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in paths
        for name in private_imports(path.relative_to(ROOT), path.read_text("utf-8"))
    ]
    assert found == []
