"""Helpers that tests of any layer use."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parent.parent


def older_than(package, version):
    return Version(importlib.metadata.version(package)) < Version(version)


def run(*command, cwd=ROOT, timeout=240, exit_code=0, **options):
    done = subprocess.run(
        command, cwd=cwd, timeout=timeout, capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done


def run_python(code, **options):
    return run(sys.executable, "-c", code, **options)
