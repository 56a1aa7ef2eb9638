"""Declare an option of a check once, as a dataclass field.

Its keyword, its flag, its key in ms-swift's `args.json`, its entry in the report's settings and its
row in docs/check.md all follow.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Target = Literal["job", "ddp", "config"]


class _Unset(enum.Enum):
    UNSET = "unset"


UNSET: Any = _Unset.UNSET
"""No value was given. `None` would not do: it is a value of several fields of Megatron's."""


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str = ""
    default: Any
    help: str
    flag: Mapping[str, Any]
    """For argparse's `add_argument`. Without any, the flag is a switch that has a `--no-` form."""
    parse: Callable[[Any], Any] = lambda value: value
    """From what argparse read to the keyword's value."""
    alias: str | None = None
    """Megatron's or ms-swift's name, if it differs. The flag can be spelled so too."""
    from_args: bool | Callable[[Any, "Option"], Any] = True
    """Whether `args.json` gives it, under the alias or the name; or a function that reads it."""
    goes_to: Target | None = None
    """It is the field of that name of the `Job`, the DDP config or the Megatron config."""
    fallback: Any = UNSET
    """What the Megatron config gets if the option is `UNSET`."""
    needs: str | None = None
    """The fallback is only for a model that has this field of the Megatron config."""
    is_setting: bool = True
    """It describes the job. Otherwise it is in neither `args.json` nor the report's settings."""

    @property
    def key(self) -> str:
        return self.alias or self.name

    @property
    def default_in_words(self) -> str:
        value = self.fallback if self.default is UNSET else self.default
        if isinstance(value, bool):
            return "on" if value else "off"
        return "unset" if value in (UNSET, None) else "none" if value == () else str(value)


def option(default: Any, help: str, **more: Any) -> Any:
    """`more` holds fields of `Option`. What is left of it goes to argparse, such as `type`."""
    own = {
        each.name: more.pop(each.name) for each in dataclasses.fields(Option) if each.name in more
    }
    declaration = Option(default=default, help=help, flag=more, **own)
    return dataclasses.field(default=default, metadata={"option": declaration})


def declared(options: Any) -> list[Option]:
    """Of a dataclass or an instance of one."""
    fields = (each for each in dataclasses.fields(options) if each.metadata)
    return [dataclasses.replace(each.metadata["option"], name=each.name) for each in fields]


def given_for(target: Target, options: Any) -> dict[str, Any]:
    values = {o.name: getattr(options, o.name) for o in declared(options) if o.goes_to == target}
    return {name: value for name, value in values.items() if value is not UNSET}


def fallbacks(options: Any, model: Mapping[str, Any]) -> dict[str, Any]:
    """For a model with these fields of the Megatron config."""
    wanted = (each for each in declared(options) if not each.needs or model.get(each.needs))
    return {each.name: each.fallback for each in wanted if each.fallback is not UNSET}


def settings(options: Any) -> dict[str, Any]:
    """Fields of the Megatron config are not among them: a report has those under `config`."""
    shown = (
        each.name for each in declared(options) if each.is_setting and each.goes_to != "config"
    )
    values = {name: getattr(options, name) for name in (*shown, "patches")}
    return {name: None if value is UNSET else value for name, value in values.items()}
