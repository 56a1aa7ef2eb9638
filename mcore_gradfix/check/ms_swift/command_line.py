"""Read a `megatron` or `swift` command as people write it."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..configs.source import MAX_BYTES, read_bytes, read_json
from ..configs.swift_args import is_saved_run, saved_run_file
from ..disclosure import shown_command
from ..errors import CheckError, first_line

PIPELINES = ("sft", "pt", "rlhf")
MAX_WORDS = 10_000
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_SCRIPT = re.compile(rf"(?:.*[/.])?(_megatron|swift[/.]cli)[/.]({'|'.join(PIPELINES)})(?:\.py)?")
_TORCHRUN_SIZES = re.compile(r"--(nproc[-_]per[-_]node|nnodes)[= ](\S+)")
_SHELL_OPERATOR = re.compile(r"[12&]?>.*|\|\|?|&&?|;")


@dataclass(frozen=True)
class Command:
    pipeline: str
    words: Sequence[str] = ()
    """The trainer's flags."""
    variables: Mapping[str, str] = field(default_factory=dict)
    saved: Mapping[str, Any] = field(default_factory=dict)
    """An `args.json`. The words hold over it."""
    saved_in: str | None = None
    program: str = "megatron"
    """Or "swift", which trains with transformers' `Trainer`."""


def words_of(command: str | Sequence[str]) -> list[str]:
    words = [command] if isinstance(command, str) else [*map(os.fspath, command)]
    if len(words) == 1 and not os.path.exists(words[0]):
        words = _split(words[0])
    return [word for word in words if word.strip() != "\\"]  # of a line break, pasted with a blank


def read_command(command: str | Sequence[str]) -> Command:
    if not (words := words_of(command)):
        raise CheckError("check needs a command after --, as in: megatron sft --model MODEL ...")
    if len(words) > MAX_WORDS:
        raise CheckError(f"the command has over {MAX_WORDS} words")
    if words[0].endswith(".json") or os.path.isdir(words[0]):
        return _saved_run(saved_run_file(words[0]), words[1:], {})

    program, pipeline, before, after = _around_the_trainer(words)
    assignments = filter(None, map(_ASSIGNMENT.fullmatch, before))
    variables = {found[1]: found[2] for found in assignments}
    for name, size in _TORCHRUN_SIZES.findall(" ".join(before)):
        variables[name.replace("-", "_").upper()] = size
    if not (after and after[0].endswith((".yaml", ".yml", ".json"))):
        return Command(pipeline, after, variables, program=program)

    path, after = Path(after[0]).expanduser(), after[1:]
    config = read_json(path) if path.suffix == ".json" else read_yaml(path)
    if is_saved_run(config):
        return _saved_run(path, after, variables)
    if not isinstance(defaults := config.pop("ENV", None) or {}, dict):
        raise CheckError(f"ENV in {str(path)!r} must map names to values")
    unset = {str(name): str(value) for name, value in defaults.items() if name not in os.environ}
    return Command(pipeline, [*as_words(config), *after], unset | variables, program=program)


def as_words(config: Mapping[str, Any]) -> list[str]:
    """As ms-swift turns a config into flags."""

    def spelled(value: Any) -> list[str]:
        if isinstance(value, list | tuple):
            return [*map(str, value)]
        return [json.dumps(value, default=str) if isinstance(value, dict) else str(value)]

    return [word for key, value in config.items() for word in (f"--{key}", *spelled(value))]


def _split(text: str) -> list[str]:
    """No shell reads it, so nothing in it is expanded or run."""
    lines = re.sub(r"\\[ \t]*(\r?\n|\Z)", " ", text).splitlines()
    try:
        words = shlex.split("\n".join(x for x in lines if not x.lstrip().startswith("#")))
    except ValueError as error:
        raise CheckError(f"cannot split the command into words: {error}") from error
    return [*itertools.takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), words)]


def _around_the_trainer(words: list[str]) -> tuple[str, str, list[str], list[str]]:
    """Whatever comes before it, such as `env`, `nohup` or `torchrun`, only starts it."""
    for place, word in enumerate(words):
        if script := _SCRIPT.fullmatch(word):
            program = "megatron" if script[1] == "_megatron" else "swift"
            return program, script[2], words[:place], words[place + 1 :]
        program, pipeline = os.path.basename(word), "".join(words[place + 1 : place + 2])
        # "swift" is also a common name for an environment, as in `conda run -n swift megatron`.
        is_swift = program == "swift" and pipeline in PIPELINES
        if (program == "megatron" or is_swift) and not _ASSIGNMENT.fullmatch(word):
            if pipeline not in PIPELINES:
                raise CheckError(f"check takes megatron sft, pt and rlhf, not {pipeline!r:.60}")
            return program, pipeline, words[:place], words[place + 2 :]
    raise CheckError(
        "check takes the commands megatron sft, pt and rlhf, the same of swift with --deepspeed, "
        "or a run's args.json, and "
        f"{shlex.join(shown_command(words)[:4])!r:.80} is none of them. To compare two runs of "
        "any script without a GPU, use `mcore-gradfix record --cpu` and `diff`"
    )


def _saved_run(path: Path, words: Sequence[str], variables: Mapping[str, str]) -> Command:
    saved = read_json(path)
    program = "swift" if saved.get("deepspeed") else "megatron"
    if program == "megatron" and "tensor_model_parallel_size" not in saved:
        raise CheckError(f"{str(path)!r} is not the args.json of a Megatron run or a DeepSpeed one")
    pipeline = "rlhf" if saved.get("rlhf_type") else "sft"
    return Command(pipeline, words, variables, saved, str(path), program)


def read_yaml(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    import yaml  # ms-swift and accelerate require it

    try:
        content = read_bytes(path, max_bytes)
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content)):
            _refuse_if_vast(yaml.safe_load(content), path)
        config = yaml.safe_load(content)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{error.problem} on line {mark.line + 1}" if mark else first_line(error)  # type: ignore[union-attr]
        raise CheckError(f"{str(path)!r} is not valid YAML: {cause}") from error
    if not isinstance(config, dict):
        raise CheckError(f"{str(path)!r} must map the trainer's flags to values")
    return config


def _refuse_if_vast(config: Any, path: Path) -> None:
    """Aliases of aliases let a small file stand for billions of values."""
    pending = [config]
    for _ in range(MAX_WORDS):
        if not pending:
            return
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise CheckError(f"{str(path)!r} has over {MAX_WORDS} values")
