"""A folder of its own, because ms-swift puts a plugin's folder first on `sys.path`."""
