"""ms-swift's `megatron` and `swift` commands, with their config files."""

import argparse
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import CheckError
from .command_line import ASSIGNMENT, variables_set_by
from .files import is_settings, read_settings
from .saved_run import SavedRun, is_saved_run, saved_run_among

PIPELINES = ("sft", "pt", "rlhf")
_SCRIPT = re.compile(rf"(?:.*[/.])?(_megatron|swift[/.]cli)[/.]({'|'.join(PIPELINES)})(?:\.py)?")


@dataclass(frozen=True)
class SwiftCommand:
    program: str
    """Either "megatron", or "swift", which trains with transformers' `Trainer`."""
    pipeline: str
    words: Sequence[str] = ()
    """The trainer's flags. They hold over the saved run's."""
    variables: Mapping[str, str] = field(default_factory=dict)
    saved: SavedRun | None = None

    def values_of(self, *names: str) -> dict[str, Any]:
        """Of a few flags, without importing ms-swift. One that has no value is `True`."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name in names:
            spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
            parser.add_argument(*spellings, nargs="?", const=True)
        given = vars(parser.parse_known_args(self.words)[0])
        saved = self.saved.values if self.saved else {}
        return {name: saved.get(name) if value is None else value for name, value in given.items()}


def swift_command_in(
    words: Sequence[str] | None, flags: Mapping[str, Any]
) -> tuple[SwiftCommand | None, dict[str, Any]]:
    """In a command, or else in a saved run that our flags name; and the flags that are left."""
    if words is not None:
        return read_swift_command(words), {**flags}
    saved, others = saved_run_among(flags)
    return _again(saved, (), {}) if saved else None, others


def read_swift_command(words: Sequence[str]) -> SwiftCommand | None:
    """`None` for another trainer's."""
    if words[0].lower().endswith(".json") or os.path.isdir(words[0]):
        return _again(SavedRun.read(words[0]), words[1:], {})
    if not (found := _around_the_trainer(words)):
        return None
    program, pipeline, before, after = found
    variables = variables_set_by(before)
    if not (after and is_settings(after[0])):
        return SwiftCommand(program, pipeline, after, variables)

    path, after = Path(after[0]).expanduser(), after[1:]
    if is_saved_run(config := read_settings(path)):
        return _again(SavedRun.read(path), after, variables)
    if not isinstance(defaults := config.pop("ENV", None) or {}, dict):
        raise CheckError(f"ENV in {str(path)!r} must map names to values")
    unset = {str(name): str(value) for name, value in defaults.items() if name not in os.environ}
    return SwiftCommand(program, pipeline, [*as_words(config), *after], unset | variables)


def as_words(config: Mapping[str, Any]) -> list[str]:
    """As ms-swift turns a config into flags."""

    def spelled(value: Any) -> list[str]:
        if isinstance(value, list | tuple):
            return [*map(str, value)]
        return [json.dumps(value, default=str) if isinstance(value, dict) else str(value)]

    return [word for key, value in config.items() for word in (f"--{key}", *spelled(value))]


def _around_the_trainer(
    words: Sequence[str],
) -> tuple[str, str, Sequence[str], Sequence[str]] | None:
    """Whatever comes before it, such as `env`, `nohup` or `torchrun`, only starts it."""
    for place, word in enumerate(words):
        if script := _SCRIPT.fullmatch(word):
            program = "megatron" if script[1] == "_megatron" else "swift"
            return program, script[2], words[:place], words[place + 1 :]
        program, pipeline = os.path.basename(word), "".join(words[place + 1 : place + 2])
        # "swift" is also a common name for an environment, as in `conda run -n swift megatron`.
        is_swift = program == "swift" and pipeline in PIPELINES
        if (program == "megatron" or is_swift) and not ASSIGNMENT.fullmatch(word):
            if pipeline not in PIPELINES:
                raise CheckError(f"check takes megatron sft, pt and rlhf, not {pipeline!r:.60}")
            return program, pipeline, words[:place], words[place + 2 :]
    return None


def _again(saved: SavedRun, words: Sequence[str], variables: Mapping[str, str]) -> SwiftCommand:
    program = "swift" if saved.values.get("deepspeed") else "megatron"
    if program == "megatron" and not saved.is_of_megatron:
        shown = repr(str(saved.path))
        raise CheckError(f"{shown} is not the args.json of a Megatron run or a DeepSpeed one")
    pipeline = "rlhf" if saved.values.get("rlhf_type") else "sft"
    return SwiftCommand(program, pipeline, words, variables, saved)
