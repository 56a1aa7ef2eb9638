"""The saved outcomes, for the docs. It imports no framework."""

import re

from .. import results
from ..markdown import table

_NEEDS_MORE = re.compile(
    r"No module named|ImportError|PackageNotFound|on the Hub|snapshot folder|Undefined dataset"
    r"|couldn't connect|there is no script|syntax error"
)
"""It needs a server, a package or a download, or is a template or names a file that is gone."""
_BROKEN_AS_PUBLISHED = {
    "examples/gpt3/train_gpt3_175b_distributed.sh": "It splits the value of a flag into words",
    "examples/post_training/modelopt/train.sh": "Its dataset refuses its flags",
    **dict.fromkeys(
        (f"examples/extras/{each}/llama3_full_sft.yaml" for each in ("apollo", "galore")),
        "It refuses transformers' default optimizer from torch 2.8 on",
    ),
}
STACKS = {
    "megatron-core": "megatron-bridge-0.6.2+nvidia-training",
    "ms-swift": "swift-4.6.0-mcore-0.19.2",
    "trl": "examples-trl-1.9.0",
    "llamafactory": "llamafactory-0.9.5",
}


def name_of(project: str) -> str:
    return f"examples/{project}"


def _offline(project: str) -> dict[str, dict[str, str]]:
    figures = results.load(name_of(project)).figures
    return {path: each for path, each in figures.items() if _can_start(path, each["why"])}


def _can_start(path: str, why: str) -> bool:
    return not (_NEEDS_MORE.search(why) or (why and path in _BROKEN_AS_PUBLISHED))


def summary() -> str:
    def row(project: str) -> tuple[str, ...]:
        saved, offline = results.load(name_of(project)), [*_offline(project).values()]
        judged = [each for each in offline if each["verdict"] != "not_judged"]
        return (
            f"{project} {saved.versions[project]}",
            *map(str, (len(saved.figures), len(offline))),
            f"{len(judged)} ({len(judged) / len(offline):.0%})",
            str(sum(each["unpatched"] != "matches" for each in judged)),
            str(sum(each["verdict"] == "differs" for each in judged)),
        )

    header = "Project", "Examples", "Count", "Get a verdict", "Differ unpatched"
    return table((*header, "Differ patched"), map(row, STACKS))
