"""The training command that a shell script ends in. `dry_run.bash` runs the script to learn it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import CheckError
from .command_line import ASSIGNMENT

MAX_SECONDS = 60
_DRY_RUN = Path(__file__).with_name("dry_run.bash")
_SHELLS = ("bash", "sh", "sbatch")
_SHEBANG = re.compile(rb"(\xef\xbb\xbf)?#!.*\b(ba)?sh\b")
_OF_THE_SHELL = re.compile(r"_|__\w+|SHLVL|(OLD)?PWD|PATH|LD_\w+|BASH_FUNC_.*")
_TRAINS_NOTHING = re.compile(
    r"(swift|megatron|trl|llamafactory-cli|lmf) (?!(sft|pt|rlhf|train|dpo|grpo|kto|reward|rloo)\b)"
    r"|accelerate (?!launch)"
)
_ONE_PROCESS = re.compile(r"python[\d.]* (?!.*(torch\.distributed|accelerate\.commands))")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    """They begin with the variables that the script has set."""
    directory: str


def runs_a_shell(words: Sequence[str]) -> bool:
    for word in words:
        if ASSIGNMENT.fullmatch(word) or word in ("env", "nohup"):
            continue
        if os.path.basename(word) in _SHELLS or word.endswith(".sh"):
            return True
        with contextlib.suppress(OSError, ValueError), open(word, "rb") as file:
            return bool(_SHEBANG.match(file.readline(200)))
        break
    return False


def command_of(words: Sequence[str], scratch: Path) -> Command:
    """The files that the script writes go under `scratch`, where the command then finds them."""
    (launches := scratch / "launches").mkdir()
    code = _dry_run(words, scratch)
    if (refusal := scratch / "refusal").exists():
        raise CheckError(refusal.read_text(errors="replace").strip())
    found = [_read(path) for path in sorted(launches.iterdir(), key=lambda each: int(each.name))]
    # A script may convert a checkpoint first, and export, infer or plot its losses afterwards.
    found = [each for each in found if not _TRAINS_NOTHING.match(" ".join(each[1]))]
    of_many_ranks = [each for each in found if not _ONE_PROCESS.match(" ".join(each[1]))]
    if not (of_many_ranks or (found and code == 0)):
        said = (scratch / "said").read_text(errors="replace").strip()
        ending = f"ran for over {MAX_SECONDS} s" if code is None else f"ended with code {code}"
        last = f": {' '.join(said.splitlines()[-2:])[-300:]}" if said else ""
        raise CheckError(f"the shell script {ending}, and started no training{last}", said)
    directory, command, variables = (of_many_ranks or found)[-1]
    return Command([*variables, *_as_written(command, directory, scratch / "files")], directory)


def _dry_run(words: Sequence[str], scratch: Path) -> int | None:
    """`None` if it does not end."""
    if (bash := shutil.which("bash")) is None:
        raise CheckError("check reads a shell script with bash, which is not installed")
    ours = {"__scratch": str(scratch), "__python": sys.executable, "__dry_run": str(_DRY_RUN)}
    with (scratch / "said").open("wb") as said:
        process = subprocess.Popen(
            [bash, "--norc", "-c", '. "$__dry_run"; __start env "$@"', "bash", *words],
            env={name: v for name, v in os.environ.items() if name != "BASH_ENV"} | ours,
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
    try:
        return process.wait(MAX_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read(path: Path) -> tuple[str, list[str], list[str]]:
    directory, count, *rest = os.fsdecode(path.read_bytes()).removesuffix("\0").split("\0")
    command, variables = rest[: int(count)], map(ASSIGNMENT.fullmatch, rest[int(count) :])
    new = (each for each in variables if each and os.environ.get(each[1]) != each[2])
    return directory, command, [each[0] for each in new if not _OF_THE_SHELL.fullmatch(each[1])]


def _as_written(command: Sequence[str], directory: str, files: Path) -> Iterator[str]:
    for word in command:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        written = f"{files}{os.path.realpath(os.path.join(directory, value))}"
        yield f"{flag}{equals}{written}" if os.path.isfile(written) else word
