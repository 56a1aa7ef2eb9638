"""What a patch is written with. Nothing here imports a framework."""

from .context import Context, GradfixError
from .declaration import Hook, Patch, Symptom, Unsupported
from .finding import Finding, faulty, fixed, unknown
from .fingerprint import is_as_measured
from .harms import Harm
from .introspection import (
    arguments,
    call_with,
    defined,
    live_instances,
    parameter_names,
    target,
)
from .releases import Releases
from .status import PatchStatus, State
from .trial import Trial
from .wrapping import overridden

__all__ = [
    "Context",
    "Finding",
    "GradfixError",
    "Harm",
    "Hook",
    "Patch",
    "PatchStatus",
    "Releases",
    "State",
    "Symptom",
    "Trial",
    "Unsupported",
    "arguments",
    "call_with",
    "defined",
    "faulty",
    "fixed",
    "is_as_measured",
    "live_instances",
    "overridden",
    "parameter_names",
    "target",
    "unknown",
]
