"""A module for each suite, with a function for each of its cases.

A function takes the arguments of `apply()`, and a TP size if its case grows. It returns `Measured`.
"""
