"""A folder of its own, because `run` puts it on `PYTHONPATH`."""
