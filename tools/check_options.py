"""The table of options in docs/check.md, from their declarations."""

from benchmarks import markdown
from mcore_gradfix.check.declaration import Option, declared
from mcore_gradfix.check.options import Options


def table() -> str:
    return markdown.table(("Flag", "Keyword", "Default", "Meaning"), map(_row, declared(Options)))


def _row(option: Option) -> tuple[str, ...]:
    value = option.flag.get("metavar") or ",".join(option.flag.get("choices", ()))
    value = f"[{value}]" if option.flag.get("nargs") == "?" else value
    flag = f"--{option.name.replace('_', '-')} {value}".strip()
    return f"`{flag}`", f"`{option.name}`", option.default_in_words, option.help
