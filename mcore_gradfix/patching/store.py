"""torch's key-value store, through the four requests that every launcher's store answers at once.

`torch_npu_run` supplies a store whose `check` raises, and `get` and `wait` block on any store.
"""

import contextlib
import json
from typing import Any

_PREFIX = "mcore_gradfix/"
_NO_VALUE = "?"  # not JSON


class StoreError(Exception):
    """A request failed, for whatever reason. Every caller goes on without the store."""


def default_store() -> Any:
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


class Store:
    """Values are JSON, and a key that is not there reads as `None`."""

    def __init__(self, store: Any = None) -> None:
        self._store = store

    def _request(self, method: str, key: str, *args: Any) -> Any:
        try:
            store = default_store() if self._store is None else self._store
            answer = getattr(store, method)(_PREFIX + key, *args)
            if method != "compare_set":
                return answer
            return json.loads(answer) if answer and answer != args[0].encode() else None
        except Exception as error:
            raise StoreError(f"torch's store failed with {error!r:.200}") from error

    def read(self, key: str) -> Any:
        """For a missing key, torch's stores send back what was expected; torch_npu's, nothing."""
        return self._request("compare_set", key, _NO_VALUE, _NO_VALUE)

    def write(self, key: str, value: Any) -> None:
        self._request("set", key, json.dumps(value))

    def replace(self, key: str, expected: Any, value: Any) -> Any:
        """Write only if the key holds `expected`, which `value` is not. Returns what it holds."""
        return self._request("compare_set", key, json.dumps(expected), json.dumps(value))

    def add(self, key: str, amount: int) -> int:
        return int(self._request("add", key, amount))

    def try_out(self, key: str) -> None:
        """So that every rank learns by itself of a request that this store lacks."""
        self.add(key, 0)
        self.read(key)
        self.discard(key)

    def discard(self, *keys: str) -> None:
        with contextlib.suppress(StoreError):
            for key in keys:
                self._request("delete_key", key)
