"""transformers' `Trainer`. What the engine calls its model is the trainer itself."""

import weakref
from typing import Any

from ...patching import Context, Hook, Patch, Releases, arguments
from ...patching.declaration import service
from ...patching.framework import Framework, Lifecycle
from . import guarded
from .trainer import MODULE, ends_the_step, groups, reduced_gradients, synchronize


def _lifecycle(stages: Lifecycle) -> Patch:
    trained: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_init(_: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        stages.before_building()
        wrapped(trainer, *args, **kwargs)
        stages.when_ready(trainer)

    def on_batches(_: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if trainer.model not in trained:  # `train` may have built it anew, with `model_init`
            trained.add(trainer.model)
            stages.when_ready(trainer)
        stages.before_forward(trainer, lambda: groups(trainer).values())
        return wrapped(trainer, *args, **kwargs)

    def on_step(_: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = wrapped(trainer, *args, **kwargs)
        if ends_the_step(trainer):
            stages.in_step([trainer])
            guarded.before_clipping(trainer)
        return loss

    def on_log(_: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        guarded.norms[trainer] = arguments(wrapped, trainer, *args, **kwargs).get("grad_norm")
        return wrapped(trainer, *args, **kwargs)

    hooks = (
        Hook(MODULE, "Trainer.__init__", on_init),
        Hook(MODULE, "Trainer.get_batch_samples", on_batches, releases=Releases("4.46", "5.27.1")),
        Hook(MODULE, "Trainer.training_step", on_step),
        Hook(*guarded.AFTER_UPDATE, on_log),
    )
    return service("all patches", "transformers", hooks=hooks)


FRAMEWORK = Framework(
    name="transformers",
    model=(MODULE, "Trainer"),
    lifecycle=_lifecycle,
    end_of_step=("transformers.trainer_callback", "CallbackHandler.on_step_end"),
    groups=groups,
    gradients=reduced_gradients,
    packages={"transformers": "transformers"},
    synchronize=synchronize,
    data_parallel=guarded.DATA_PARALLEL,
    is_often_only_imported=True,
    related_packages={"trl": "trl"},
    step_counts={MODULE: "self.state.global_step"},
)
