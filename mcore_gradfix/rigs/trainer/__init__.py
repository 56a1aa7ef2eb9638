"""One step of transformers' real `Trainer`, against one process that takes the whole batch."""

from .jobs import adapter_for_images, balanced, model
from .on_trl import gkd, online_dpo, sft

__all__ = ["adapter_for_images", "balanced", "gkd", "model", "online_dpo", "sft"]
