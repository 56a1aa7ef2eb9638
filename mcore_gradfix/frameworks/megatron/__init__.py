"""megatron-core: its models, their groups and gradients, and its tags for reducing over TP."""

from ...patching.framework import Framework
from . import models
from .gradients import reduced_gradients
from .updates import UPDATES

FRAMEWORK = Framework(
    name="megatron",
    model=(models.WRAPPER_MODULE, models.WRAPPER),
    lifecycle=models.lifecycle,
    end_of_step=(models.REDUCTION_MODULE, models.AFTER_REDUCTIONS),
    groups=models.groups,
    gradients=reduced_gradients,
    packages={
        "megatron-core": "megatron.core",
        "mcore-bridge": "mcore_bridge",
        "megatron-bridge": "megatron.bridge",
    },
    updates=UPDATES,
    synchronize=models.synchronize,
    related_packages={
        "verl": "verl",
        "transformer-engine": "transformer_engine",
        "ms-swift": "swift",
    },
    step_counts={
        "swift.megatron.trainers.base": "self.state.iteration",
        "megatron.training.training": "args.curr_iteration",
        "megatron.bridge.training.train": "global_state.train_state.step",
    },
)
