"""Declare an option of a check once, as a dataclass field.

Its keyword, its flag, its key in ms-swift's `args.json`, its entry in the report's settings and its
row in docs/check.md all follow.
"""

import dataclasses
import enum
import json
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..harness.accelerator import DEVICES
from ..patches import discover
from ..patching.options import parse_options
from .errors import CheckError

PATCH_ARGUMENTS = ("only", "skip", "enable", "average_in_collective", "sync")

Target = Literal["job", "ddp", "config"]


class _Unset(enum.Enum):
    UNSET = "unset"


UNSET: Any = _Unset.UNSET
"""No value was given. `None` would not do: it is a value of several fields of Megatron's."""


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str = ""
    default: Any = UNSET
    help: str
    flag: Mapping[str, Any] = field(default_factory=dict)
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


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"must be FIELD=VALUE, not {text!r}")
    try:
        word = {"True": "true", "False": "false", "None": "null"}.get(value, value)
        return name.replace("-", "_"), json.loads(word)
    except ValueError:
        return name.replace("-", "_"), value


SET = Option(
    name="set",
    help="Set any field of the Megatron or DeepSpeed config",
    flag={"action": "append", "type": _assignment, "metavar": "FIELD=VALUE"},
    parse=dict,
)


def option(default: Any, help: str, **more: Any) -> Any:
    """`more` holds fields of `Option`. What is left of it goes to argparse, such as `type`."""
    own = {
        each.name: more.pop(each.name) for each in dataclasses.fields(Option) if each.name in more
    }
    declaration = Option(default=default, help=help, flag=more, **own)
    return field(default=default, metadata={"option": declaration})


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
    values = {name: getattr(options, name) for name in shown}
    return {name: None if value is UNSET else value for name, value in values.items()}


def of_the_check(default: Any, help: str, **flag: Any) -> Any:
    return option(default, help, is_setting=False, **flag)


@dataclass(frozen=True, kw_only=True)
class BaseOptions:
    """For every check."""

    unpatched: bool = of_the_check(False, "Judge the unpatched run", action="store_true")
    gradients_only: bool = of_the_check(
        False, "Leave out the job's optimizer, its loader and a resume", action="store_true"
    )
    patches: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for `apply()` in the patched runs."""
    timeout: float = of_the_check(120.0, "The limit for each run", type=float, metavar="SECONDS")
    device: str = of_the_check(
        "cpu", "Run each rank on a real cuda or npu device, with the real kernels", choices=DEVICES
    )
    verbose: bool = of_the_check(False, "Show logs and tracebacks", action="store_true")

    def validate(self) -> None:
        if not 0 < self.timeout < float("inf"):
            raise CheckError(f"the timeout must be a number of seconds above 0, not {self.timeout}")
        if self.device not in DEVICES:
            raise CheckError(f"device must be one of {', '.join(DEVICES)}, not {self.device!r}")
        if unknown := ", ".join(sorted(self.patches.keys() - PATCH_ARGUMENTS)):
            raise CheckError(f"patches takes {', '.join(PATCH_ARGUMENTS)}, not {unknown}")
        arguments: dict[str, Any] = {name: self.patches.get(name) for name in PATCH_ARGUMENTS}
        try:
            parse_options({patch.name: patch for patch in discover()}, strict=False, **arguments)
        except (ValueError, TypeError) as error:
            raise CheckError(str(error)) from error


@dataclass(frozen=True, kw_only=True)
class ScriptOptions(BaseOptions):
    """For a command, whose own flags describe the job."""

    bf16: bool = option(
        False, "Run in bf16. fp32 shows errors hundreds of times smaller", from_args=False
    )


@dataclass(frozen=True, kw_only=True)
class CommandOptions(ScriptOptions):
    """For a trainer that is given a model's name."""

    trust_remote_code: bool = of_the_check(
        False, "Run the model's Python files", action="store_true"
    )
