"""What builds the model of a check. Each module here imports its framework; this one does not."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ...harness import MEGATRON_BRIDGE, STACK
from ...patching.introspection import installed_version
from ..errors import CheckError

if TYPE_CHECKING:
    from ...harness.batches import Batches
    from ...harness.layout import Layout
    from ...harness.trainer import Job
    from ..configs.architecture import Architecture
    from ..configs.fields import Fields
    from ..options import Options

STACKS = {"mcore-bridge": STACK, "megatron-bridge": MEGATRON_BRIDGE}
"""By the distribution's name. Where both are installed, the first is the default."""


def chosen(asked: str | None) -> str:
    installed = [name for name in STACKS if installed_version(name)]
    if asked is None:
        return (installed or [*STACKS])[0]
    if asked not in STACKS:
        raise CheckError(f"backend must be {' or '.join(STACKS)}, not {asked!r}")
    if asked not in installed:
        raise CheckError(f"the backend {asked} is not installed")
    return asked


class Backend(Protocol):
    """A module of this folder."""

    def architecture(
        self, model: str, file: "Fields", layout: "Layout", options: "Options", folder: Path
    ) -> "Architecture":
        """Shrunk. `folder` is an empty one that outlives the check."""

    def megatron_fields(self, hf_config: Any) -> dict[str, Any]:
        """What it makes of the config."""

    def settable(self, hf_config: Any, given: Mapping[str, Any]) -> set[str]:
        """The names that `config` may have."""

    def job(
        self, hf_config: Any, options: "Options | None", batches: "Batches", **overrides: Any
    ) -> "Job":
        """Without `options`, it is full fine-tuning of the plain loss."""

    def load_weights(self, chunks: list[Any], folder: Path) -> None:
        """From a checkpoint that transformers saved."""
