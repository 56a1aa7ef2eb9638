"""What a job trains, on DeepSpeed's ranks and in plain torch alike."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from .job import Job, Place


class Subject(Protocol):
    def build(self, replica: int | None) -> nn.Module:
        """This data-parallel rank's model, in fp32. `None` is the whole, without DeepSpeed."""

    def loss(self, call: Callable[..., Any], model: Any, place: Place) -> Tensor:
        """`call` is the engine, or the model again."""

    def name_in_whole(self, name: str, replica: int) -> str: ...


def subject_of(job: Job) -> Subject:
    if job.architecture is None:
        from .linear_model import Linear

        return Linear(job)
    from .language_model import LanguageModel

    return LanguageModel(job.architecture)
