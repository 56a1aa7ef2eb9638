"""Install what a stack needs into `.venv`, unless it is there.

There is an environment for each Python, which has the base stack. Any other stack is a folder with
the releases that it pins, to be put ahead on the path.
"""

import contextlib
import fcntl
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from . import BASE, ROOT, VENV, folder_of, needs_python_3_12, pinned_in, python_of

_PTH = ROOT / "mcore_gradfix" / "launch" / "mcore_gradfix.pth"
_BASE_PINS = ROOT / "stacks" / f"{BASE}.txt"
_ENVIRONMENT_SOURCES = (ROOT / "setup.py", _PTH, ROOT / "stacks" / "common.txt", _BASE_PINS)
_FOR_A_NEWER_LIBC = "nvidia-resiliency-ext"  # we never load its compiled part
_NEVER_IMPORTED = r"/tests/|/modelscope/models/|/modular_\w+\.py$"


class InstallError(Exception):
    pass


def install(stack: str) -> None:
    _install_environment(BASE)  # it has uv
    _install_environment(stack)
    for layer in stack.split("+"):
        pins = dict(pinned_in(layer).items() - pinned_in(BASE).items())
        install_pins(folder_of(layer), pins, stack=layer)


def install_pins(folder: Path, pins: Mapping[str, str], stack: str = BASE) -> None:
    """For the Python of `stack`."""
    with _alone_at(folder):
        wanted = {canonicalize_name(package): version for package, version in pins.items()}
        if not folder.is_dir() or releases_in(folder) != wanted:
            fill(folder, [*map("==".join, pins.items())], stack)


def releases_in(folder: Path) -> dict[str, str]:
    found = importlib.metadata.distributions(path=[str(folder)])
    return {canonicalize_name(each.name): each.version for each in found}


def fill(folder: Path, requirements: Sequence[str], stack: str) -> None:
    """Replace the folder by one with these packages, and none that they depend on."""
    python, partial = python_of(stack), folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    if requirements:
        print(f"installing {folder.name}", flush=True)
        with_our_torch = "--no-build-isolation-package=deepspeed"
        options = "--no-deps", with_our_torch, "--target", partial
        if others := [each for each in requirements if not each.startswith(_FOR_A_NEWER_LIBC)]:
            _uv(python, *options, *others)
        for each in {*requirements} - {*others}:
            _uv(python, *options, f"--python-platform={platform.machine()}-manylinux_2_39", each)
        _compile(python, partial)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def compile_checkout(stack: str) -> None:
    """Or each new interpreter in a test would compile our own package too."""
    with _alone_at(python_of(stack).parents[1] / "checkout"):
        _compile(python_of(stack), ROOT / "mcore_gradfix", ROOT / "patches", workers=1)


def _install_environment(stack: str) -> None:
    python = python_of(stack)
    folder = python.parents[1]
    ready, compiled = folder / ".ready", folder / ".compiled"
    with _alone_at(ready):
        if _is_older(ready, *_ENVIRONMENT_SOURCES):
            print(f"installing {folder.relative_to(ROOT)}", flush=True)
            if needs_python_3_12(stack):
                interpreter = shlex.split(os.environ.get("PYTHON_3_12", "python3.12"))
                # The variable lets pyenv find it, and means nothing elsewhere.
                _run("env", "PYENV_VERSION=3.12", *interpreter, "-m", "venv", folder)
                # It may get PyPI's torch, with gigabytes of CUDA, which uv unpacks faster.
                packages = [".[cpu]", "hypothesis", "matplotlib", "pytest"]
            else:
                # pip takes torch, from wherever it is set up to find a CPU build.
                pip = python, "-m", "pip", "install", "--quiet", "--no-compile"
                _run(*pip, "--constraint", _BASE_PINS, "torch", "uv")
                packages = [".[cpu,dev]"]
            _uv(python, "--constraint", _BASE_PINS, "--editable", *packages)
            shutil.copy(_PTH, _site_packages(folder))
            ready.touch()
        if _is_older(compiled, ready):
            _compile(python, _site_packages(folder))
            compiled.touch()


def _site_packages(environment: Path) -> Path:
    (found,) = environment.glob("lib/python*/site-packages")
    return found


def _is_older(stamp: Path, *sources: Path) -> bool:
    return not stamp.exists() or any(stamp.stat().st_mtime < s.stat().st_mtime for s in sources)


def _uv(python: Path, *arguments: str | Path) -> None:
    _run(VENV / "bin" / "uv", "pip", "install", "--quiet", "--python", python, *arguments)


def _compile(python: Path, *folders: Path, workers: int = 2) -> None:
    """The CPU stack writes no bytecode, so each process would compile all that it imports."""
    options = "-qq", f"-j{workers}", "-x", _NEVER_IMPORTED
    # Some packages ship files for another Python, which cannot be compiled and are not imported.
    subprocess.run([python, "-Wignore", "-m", "compileall", *options, *folders], check=False)


def _run(*command: str | Path) -> None:
    variables = {**os.environ, "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(
        command, cwd=ROOT, env=variables, text=True, capture_output=True, check=False
    )
    if done.returncode:
        raise InstallError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


@contextlib.contextmanager
def _alone_at(path: Path) -> Iterator[None]:
    """Two suites, or two commands, may want the same thing at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name.lstrip('.')}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


if __name__ == "__main__":
    try:
        for name in sys.argv[1:] or [BASE]:
            install(name)
    except InstallError as error:
        sys.exit(str(error))
