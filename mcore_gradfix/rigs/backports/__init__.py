"""Releases that do not exist yet: each function puts one fix into the installed code of a rank."""
