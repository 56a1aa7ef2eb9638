"""What a patch is written with. Nothing here imports a framework."""

from .context import Context, GradfixError
from .declaration import Hook, Patch, Symptom, Unsupported
from .examination import Examination, faulty, fixed, unknown
from .fingerprint import first_changed, is_as_measured, require_as_measured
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
    "Examination",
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
    "first_changed",
    "fixed",
    "is_as_measured",
    "live_instances",
    "overridden",
    "parameter_names",
    "require_as_measured",
    "target",
    "unknown",
]
