"""From our flags, and any saved run beneath them, to a model, a layout and options."""

from collections.abc import Mapping
from typing import Any

from ....harness.layout import Layout
from ...errors import CheckError
from ...inputs.layout import AXES, EDGE_STAGES, MAX_RANKS, edge_stages, least_dp
from ...inputs.saved_run import saved_run_among
from ...options import SET, Option, declared
from .from_args import sizes_and_options
from .options import ModelOptions

_NUMBER = {"type": int, "metavar": "N"}
OF_THE_LAYOUT = (
    *(
        Option(name=a, alias=n, help=f"or --{n.replace('_', '-')}", flag=_NUMBER)
        for a, n in AXES.items()
    ),
    *(Option(name=name, help="For an uneven pipeline", flag=_NUMBER) for name in EDGE_STAGES),
    Option(name="sp", alias="sequence_parallel", help="Sequence parallelism"),
)
_SAVED = "Start from an args.json that ms-swift saved"
FLAGS = (*OF_THE_LAYOUT, Option(name="from_args", help=_SAVED, flag={"metavar": "FILE"}), SET)


def interpret(given: Mapping[str, Any]) -> tuple[str, Layout, dict[str, Any]]:
    saved, flags = saved_run_among(given)
    sizes, options = sizes_and_options(saved, declared(ModelOptions)) if saved else ({}, {})
    if (model := flags.get("model", saved and saved.model)) is None:
        lora = ",".join(flags.get("lora", ()))
        raise CheckError(
            "check needs a MODEL" + f"; --lora took {lora!r} for its targets" * bool(lora)
        )

    options |= {
        each.name: flags[each.name] for each in declared(ModelOptions) if each.name in flags
    }
    options["config"] = options.get("config", {}) | flags.get("set", {})
    if edges := edge_stages(flags):
        options["edge_stages"] = edges
    elif "pp" in flags:
        options["edge_stages"] = None if options.get("edge_stages", ()) != () else ()
    layout = _layout(sizes, flags)
    if "dp" not in flags and (real := sizes.get("dp", 1)) > layout.dp:
        options["left_out"] = [*options["left_out"], f"DP={real}, which ran as DP={layout.dp}"]
    return model, layout, options


def _layout(saved: dict[str, Any], flags: dict[str, Any]) -> Layout:
    sizes = saved | {name: flags[name] for name in (*AXES, "sp") if name in flags}
    if "sp" not in flags and sizes.get("tp", 1) == 1:
        sizes["sp"] = False
    if "vpp" not in flags and sizes.get("pp", 1) == 1:
        sizes["vpp"] = 1
    asked = Layout(**sizes)
    if "dp" in flags or min(asked.axes.values()) < 1:
        return asked
    # Two replicas run the same code as any number, if there is room for them.
    has_room = 2 * asked.tp * asked.cp * asked.pp <= MAX_RANKS
    return Layout(**{**sizes, "dp": max(least_dp(asked), min(asked.dp, 2 if has_room else 1))})
