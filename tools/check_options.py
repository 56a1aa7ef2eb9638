"""The table of options in docs/check.md, from their declarations."""

from mcore_gradfix.check.declaration import Option, declared
from mcore_gradfix.check.options import Options


def table() -> str:
    head = ("| Flag | Keyword | Default | Meaning |", "|---|---|---|---|")
    return "\n".join((*head, *map(_row, declared(Options))))


def _row(option: Option) -> str:
    value = option.flag.get("metavar") or ",".join(option.flag.get("choices", ()))
    value = f"[{value}]" if option.flag.get("nargs") == "?" else value
    flag = f"--{option.name.replace('_', '-')} {value}".strip()
    return f"| `{flag}` | `{option.name}` | {option.default_in_words} | {option.help} |"
