"""What a patch is written with. Nothing here imports a framework."""

from .context import Context, GradfixError
from .declaration import Hook, Patch, Unsupported
from .introspection import arguments, live_instances, mentions, parameter_names
from .releases import Releases
from .status import PatchStatus, State
from .wrapping import overridden

__all__ = [
    "Context",
    "GradfixError",
    "Hook",
    "Patch",
    "PatchStatus",
    "Releases",
    "State",
    "Unsupported",
    "arguments",
    "live_instances",
    "mentions",
    "overridden",
    "parameter_names",
]
