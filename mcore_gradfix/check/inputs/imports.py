"""Which packages a script trains with, from the imports in its own files. Nothing is run."""

import ast
import contextlib
import importlib.util
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .launchers import Launch

_MAX_FILES = 500


def first_imported(launch: Launch, wanted: Sequence[str]) -> str | None:
    """Of these modules or their parts, the one that is fewest imports away from the script."""
    files, roots = _start(launch)
    for file in itertools.islice(files, _MAX_FILES):  # the list grows
        names = [*_imports_in(file)]
        for module in wanted:
            if any(f"{name}.".startswith(f"{module}.") for name in names):
                return module
        for name in names:
            files += [each for each in _files_of(name, file, roots) if each not in files]
    return None


def search_path(launch: Launch) -> list[str]:
    """Of the script, even if a launcher has yet to say which word that is."""
    return [*map(str, _start(launch)[1][: 1 + len(launch.python_path)])]


def _start(launch: Launch) -> tuple[list[Path], list[Path]]:
    """The script's files, and the folders whose modules count as its own."""
    roots = [*map(Path, launch.python_path)]
    is_module = launch.program == "module"
    for word in launch.arguments:
        if is_module and word.replace(".", "_").isidentifier():
            roots = [Path.cwd(), *roots, *_folder_with(word.partition(".")[0])]
            return _files_of(f"{word}.__main__", Path(), roots), roots
        if (launch.program == "script" or word.endswith(".py")) and os.path.isfile(word):
            return [Path(word)], [Path(word).resolve().parent, *roots, Path.cwd()]
        is_module = is_module or word in ("-m", "--module")
    return [], []


def _folder_with(package: str) -> list[Path]:
    """An installed one, alone among the packages beside it."""
    spec = importlib.util.find_spec(package)
    return [Path(each) / ".." for each in (spec and spec.submodule_search_locations) or ()]


def _imports_in(file: Path) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # the run will say what is wrong
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = "." * node.level + (f"{node.module}." if node.module else "")
                yield from (start + each.name for each in node.names)


def _files_of(name: str, importer: Path, roots: Sequence[Path]) -> list[Path]:
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        roots = importer.resolve().parents[level - 1 : level]
    own = (root for root in roots if root.name != ".." or root.parent.name == parts[0])
    stems = (root.joinpath(*parts[:end]) for root in own for end in range(1, len(parts) + 1))
    files = (each for stem in stems for each in (Path(f"{stem}.py"), stem / "__init__.py"))
    return [*filter(os.path.isfile, files)]
