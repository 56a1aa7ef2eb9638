"""A training command as people write it, whatever its trainer."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from ..errors import CheckError

MAX_WORDS = 10_000
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_TORCHRUN_SIZES = re.compile(r"--(nproc[-_]per[-_]node|nnodes)[= ](\S+)")
_SHELL_OPERATOR = re.compile(r"[12&]?>.*|\|\|?|&&?|;")


def words_of(command: str | Sequence[str]) -> list[str]:
    words = [command] if isinstance(command, str) else [*map(os.fspath, command)]
    if len(words) == 1 and not os.path.exists(words[0]):
        words = _split(words[0])
    if len(words) > MAX_WORDS:
        raise CheckError(f"the command has over {MAX_WORDS} words")
    return [word for word in words if word.strip() != "\\"]  # of a line break, pasted with a blank


def _split(text: str) -> list[str]:
    """No shell reads it, so nothing in it is expanded or run."""
    lines = re.sub(r"\\[ \t]*(\r?\n|\Z)", " ", text).splitlines()
    try:
        words = shlex.split("\n".join(x for x in lines if not x.lstrip().startswith("#")))
    except ValueError as error:
        raise CheckError(f"cannot split the command into words: {error}") from error
    return [*itertools.takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), words)]


def variables_set_by(start: Sequence[str]) -> dict[str, str]:
    """`start` is what comes before the trainer. torchrun's sizes count as variables too."""
    variables = {found[1]: found[2] for found in filter(None, map(ASSIGNMENT.fullmatch, start))}
    sizes = _TORCHRUN_SIZES.findall(" ".join(start))
    return variables | {name.replace("-", "_").upper(): size for name, size in sizes}


def ranks_of_the_job(variables: Mapping[str, str]) -> int | None:
    """`None` if the command leaves it open, or leaves it to torchrun, as `auto` does."""
    per_node = variables.get("NPROC_PER_NODE", "").strip()
    nodes = variables.get("NNODES", "").strip().rpartition(":")[2] or "1"
    return int(per_node) * int(nodes) if per_node.isdecimal() and nodes.isdecimal() else None
