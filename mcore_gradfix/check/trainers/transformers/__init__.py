"""Any script that trains with transformers' `Trainer`, run as it is on a shrunk model."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....cpu.transformers import preload_transformers
from ....patching.introspection import installed_version, module_exists
from ...errors import CheckError
from ...inputs.launchers import launch_in
from ...options import ScriptOptions, declared
from ...trainer_spec import Order, TrainerSpec, refuse_others

_OFTEN_USED = ("datasets", "peft")


def _read(words: Sequence[str] | None, given: Mapping[str, Any]) -> Order | None:
    if words is None or (launch := launch_in(words)) is None:
        return None
    refuse_others(given, SPEC.flags, "cannot go with a command, whose own flags describe the job")
    options = ScriptOptions(**given)
    for package in (each for each in ("transformers", "accelerate") if not installed_version(each)):
        raise CheckError(f"check follows a script into Trainer, and {package} is not installed")
    stack = ("transformers.trainer", *filter(module_exists, _OFTEN_USED))
    plan = f"{__name__}.plan"
    return Order(
        plan,
        (launch,),
        options,
        stack,
        preload_transformers,
        launch.variables,
        path=launch.python_path,
    )


SPEC: TrainerSpec = TrainerSpec(
    "a script that uses transformers' Trainer",
    [
        "-- {python,torchrun,accelerate launch,deepspeed} SCRIPT ...",
        "-- {trl,llamafactory-cli,swift} ...",
    ],
    declared(ScriptOptions),
    _read,
)
