"""Print a function's fingerprints in some releases, for `is_as_measured`.

    python -m tools.fingerprints MODULE Class.method FOLDER_OR_WHEEL...

Each place holds one release: a folder that could be on the path, or a wheel. Nothing is imported.
"""

import ast
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mcore_gradfix.patching.fingerprint import fingerprint


def fingerprints_in(release: Path, module: str, attribute: str) -> list[str]:
    """One for each definition of that name."""
    root = release if release.is_dir() else zipfile.Path(release)
    stem = module.replace(".", "/")
    files = [file for file in (root / f"{stem}.py", root / stem / "__init__.py") if file.exists()]
    found: list[ast.AST] = [ast.parse(file.read_bytes()) for file in files[-1:]]
    for name in attribute.split("."):
        within = (node for outer in found for node in _definitions_in(outer))
        found = [node for node in within if getattr(node, "name", None) == name]
    return [fingerprint(node) for node in found if isinstance(node, ast.FunctionDef)]


def _definitions_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Those under an `if` or a `try` too."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node
        else:
            yield from _definitions_in(node)


def main(module: str, attribute: str, *releases: str) -> None:
    having = defaultdict(list)
    for release in map(Path, releases):
        for found in fingerprints_in(release, module, attribute) or ["absent"]:
            having[found].append(release.name)
    for found, names in having.items():
        print(found, *names)


if __name__ == "__main__":
    main(*sys.argv[1:])
