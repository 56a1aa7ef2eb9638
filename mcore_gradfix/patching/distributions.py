"""Which release of a package is installed.

Importing `importlib.metadata` takes as long as loading every patch, so it is left for the installs
that are not a `.dist-info` folder on the path.
"""

import functools
import os
import re
import sys


class _Unusual(Exception):
    pass


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return _in_a_dist_info(_normalised(distribution))
    except (_Unusual, OSError, ValueError):
        import importlib.metadata

        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            return None


def _in_a_dist_info(name: str) -> str | None:
    others = (each for each in sys.meta_path if hasattr(each, "find_distributions"))
    if any(getattr(each, "__name__", None) != "PathFinder" for each in others):
        raise _Unusual
    for folder in (os.path.abspath(each) for each in sys.path if os.path.exists(each or ".")):
        if folder.lower().endswith(".egg"):
            raise _Unusual
        if entry := _metadata_in(folder, os.stat(folder).st_mtime_ns).get(name):
            return _version_in(os.path.join(folder, entry, "METADATA"))
    return None


@functools.cache
def _metadata_in(folder: str, _changed_at: int) -> dict[str, str]:
    """By distribution. Of two, the one that `importlib.metadata` takes."""
    entries = (e for e in os.listdir(folder) if e.lower().endswith((".dist-info", ".egg-info")))
    return {_normalised(e.rpartition(".")[0].partition("-")[0]): e for e in reversed([*entries])}


def _version_in(path: str) -> str:
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("Version:"):
                return line.partition(":")[2].strip()
    raise _Unusual


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
