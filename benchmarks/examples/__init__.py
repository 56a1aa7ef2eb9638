"""How many of a project's own examples get a verdict from `check`."""
