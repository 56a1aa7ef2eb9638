"""Released names, which live in `frameworks.megatron.sync`."""

from .frameworks.megatron.sync import Sync, set_sync, sync_of

__all__ = ["Sync", "set_sync", "sync_of"]
