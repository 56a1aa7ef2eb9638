"""The table of options in docs/check.md, from their declarations."""

from benchmarks import markdown
from mcore_gradfix.check.options import Option, declared
from mcore_gradfix.check.trainers.own_step.options import ModelOptions


def table() -> str:
    return markdown.table(
        ("Flag", "Keyword", "Default", "Meaning"), map(_row, declared(ModelOptions))
    )


def _row(option: Option) -> tuple[str, ...]:
    value = option.flag.get("metavar") or ",".join(option.flag.get("choices", ()))
    value = f"[{value}]" if option.flag.get("nargs") == "?" else value
    flag = f"--{option.name.replace('_', '-')} {value}".strip()
    return f"`{flag}`", f"`{option.name}`", option.default_in_words, option.help
