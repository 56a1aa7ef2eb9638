"""Print a function's fingerprints in some releases, for `is_as_measured`.

    python -m tools.fingerprints MODULE Class.method FOLDER_OR_WHEEL...

Each place holds one release: a folder that could be on the path, or a wheel. Nothing is imported.
"""

import ast
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

from mcore_gradfix.patching.fingerprint import fingerprint


def fingerprint_in(release: Path, module: str, attribute: str) -> str | None:
    root = release if release.is_dir() else zipfile.Path(release)
    stem = module.replace(".", "/")
    files = [file for file in (root / f"{stem}.py", root / stem / "__init__.py") if file.exists()]
    found: list[ast.AST] = [ast.parse(file.read_bytes()) for file in files]
    for name in attribute.split("."):
        within = (node for outer in found[-1:] for node in ast.iter_child_nodes(outer))
        found = [node for node in within if getattr(node, "name", None) == name]
    return fingerprint(found[-1]) if found and isinstance(found[-1], ast.FunctionDef) else None


def main(module: str, attribute: str, *releases: str) -> None:
    having = defaultdict(list)
    for release in map(Path, releases):
        having[fingerprint_in(release, module, attribute) or "absent"].append(release.name)
    for found, names in having.items():
        print(found, *names)


if __name__ == "__main__":
    main(*sys.argv[1:])
