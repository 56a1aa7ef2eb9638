"""The command that would settle what could not be judged."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..record.file import DTYPES, NOISE_FLOOR, WAKING_STEPS, rank_files
from .gaps import ZERO
from .judge import BETWEEN, ROUTING, SHARDS_OR_REPLICAS
from .reading import Recording

ON_ONE_RANK = "both may be wrong alike, so record the job on one rank, and compare with that"
IN_FP32 = "record both runs again in fp32 and without TF32, where rounding is far smaller"


def to_settle(why: str, runs: Sequence[Recording], is_drowned: bool) -> str:
    side = max((0, 1), key=lambda each: DTYPES.index(runs[each].dtype))
    coarsest = runs[side]
    if why in (BETWEEN, ROUTING) and not rank_files(Path(coarsest.name, NOISE_FLOOR)):
        command = record_command(coarsest, coarsest.name, "--noise-floor")
        return f"measure the rounding, with the COMMAND that run {'AB'[side]} had: {command}"
    if why in (BETWEEN, ROUTING) or is_drowned:
        return IN_FP32 if coarsest.dtype != "fp32" else "record both again from an earlier step"
    if why == ZERO:
        steps = max(WAKING_STEPS, len(runs[0].steps) + 2)
        command = record_command(runs[0], "OUT", steps=steps)
        return f"record both again, until the weights that start at zero have moved: {command}"
    if why == SHARDS_OR_REPLICAS:
        return ON_ONE_RANK
    if "not finite" in why:
        return "find what makes these gradients overflow, and record both again"
    return "turn off the feature that hides these gradients, and record both again"


def record_command(run: Recording, folder: str, *flags: str, steps: int | None = None) -> str:
    """A recording does not keep its command, which may hold a secret."""
    header, steps = run.headers[0], steps or run.asked
    words = ["mcore-gradfix", "record", f"./{folder}" if folder[:1] == "-" else folder, *flags]
    words += ["--unpatched"] * (not header.patches) + ["--steps", str(steps)] * (steps > 1)
    words += ["--cpu"] * header.is_on_cpu
    words += ["--from-step", str(run.steps[0].number)] * bool(header.earlier_steps)
    return f"{shlex.join(words)} -- COMMAND"
