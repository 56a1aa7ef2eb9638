"""transformers' `Trainer`. What the engine calls its model is the trainer itself."""

import weakref
from typing import Any

from ...patching import Context, Hook, Patch
from ...patching.declaration import service
from ...patching.framework import Framework, Lifecycle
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
        return loss

    methods = {"__init__": on_init, "get_batch_samples": on_batches, "training_step": on_step}
    hooks = tuple(Hook(MODULE, f"Trainer.{method}", hook) for method, hook in methods.items())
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
    related_packages={"accelerate": "accelerate", "trl": "trl"},
    step_counts={MODULE: "self.state.global_step"},
)
