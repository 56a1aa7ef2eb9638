"""Stores as launchers supply them, and as they fail."""

from collections import Counter


class NpuStore:
    """Answers as torch_npu's `ParallelStore` does, by its source. It counts its requests."""

    def __init__(self):
        self.keys, self.requests = {}, Counter()

    def set(self, key, value):
        self.requests["set"] += 1
        self.keys[key] = value.encode()

    def compare_set(self, key, expected, value):
        self.requests["compare_set"] += 1
        if self.keys.get(key, b"") == expected.encode():
            self.keys[key] = value.encode()
        return self.keys.get(key, b"")

    def add(self, key, amount):
        self.requests["add"] += 1
        self.keys[key] = b"%d" % (int(self.keys.get(key, 0)) + amount)
        return int(self.keys[key])

    def delete_key(self, key):
        self.requests["delete_key"] += 1
        return self.keys.pop(key, None) is not None

    def check(self, keys):
        raise RuntimeError("unsupported check operation.")


class Failing:
    """Another store, whose `methods` raise once it has answered `after` requests."""

    def __init__(self, store, methods=None, after=0, error=RuntimeError):
        self._store, self._methods, self._left, self._error = store, methods, after, error

    def __getattr__(self, name):
        self._left -= 1
        if self._left < 0 and (self._methods is None or name in self._methods):
            raise self._error(f"unsupported {name} operation.")
        return getattr(self._store, name)
