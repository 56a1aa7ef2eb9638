"""The value of each of the trainer's flags, read by ms-swift's own parser."""

import contextlib
import dataclasses
import io
import os
from typing import Any

from swift.megatron import arguments as classes
from swift.utils import parse_args

from ...disclosure import shown_command, without_withheld
from ...errors import CheckError
from ...inputs.swift_command import SwiftCommand, as_words

Flags = dict[str, Any]

CLASSES = {
    "sft": classes.MegatronSftArguments,
    "pt": classes.MegatronPretrainArguments,
    "rlhf": classes.MegatronRLHFArguments,
}
_CP_KINDS = "cp_comm_type"
# An `args.json` has these as the trainer rewrote them, which its parser or its checks refuse.
_DERIVED = (
    *("torch_dtype", "bnb_4bit_compute_dtype", "main_grads_dtype", "main_params_dtype"),
    *("exp_avg_dtype", "exp_avg_sq_dtype", "start_weight_decay", "end_weight_decay"),
    *("callbacks", "local_rank", "packing_length", "batch_p2p_comm", "generation_batch_size"),
)


def read_flags(command: SwiftCommand) -> Flags:
    """With the defaults, and before the trainer has derived anything or looked at any file."""
    real = CLASSES[command.pipeline]
    # The parser takes its real type, `str | list[str]`, only in one order, which imports decide.
    retyped = [(_CP_KINDS, list[str], None)] * hasattr(real, _CP_KINDS)
    parsed_only: Any = dataclasses.make_dataclass(
        "Parsed", retyped, bases=(real,), namespace={"__post_init__": lambda _: None}
    )
    names = [each.name for each in dataclasses.fields(parsed_only) if each.init]
    saved = command.saved.values if command.saved else {}
    kept = (
        name for name in names if name not in _DERIVED and saved.get(name) not in (None, [], {})
    )
    words = [*as_words({name: saved[name] for name in kept}), *command.words]
    os.environ.pop("RAY_SWIFT_ARGS", None)  # it would replace the words
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            parsed, unknown = parse_args(parsed_only, words)
    except SystemExit:
        cause = complaint.getvalue().rpartition("error: ")[2].strip() or "it trains nothing"
        raise CheckError(
            f"ms-swift refuses the command: {without_withheld(cause, words):.400}"
        ) from None
    if parsed.use_ray:
        raise CheckError("the command runs on Ray, which a check never starts; drop --use_ray")
    if unknown and not parsed.ignore_args_error:
        raise CheckError(f"ms-swift does not know {' '.join(shown_command(unknown))!r:.200}")
    flags = {name: getattr(parsed, name) for name in names}
    if len(flags.get(_CP_KINDS) or ()) == 1:
        (flags[_CP_KINDS],) = flags[_CP_KINDS]
    return flags
