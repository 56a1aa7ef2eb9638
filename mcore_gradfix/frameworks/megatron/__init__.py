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
    packages=("megatron-core", "mcore-bridge", "megatron-bridge"),
    updates=UPDATES,
    synchronize=models.synchronize,
)
