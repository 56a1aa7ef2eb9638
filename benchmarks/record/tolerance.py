"""The fixed limits that the other tools' figures are held to, since they bring none."""

from mcore_gradfix.diff.tolerance import TOLERANCES, Tolerance

FIXED = {"fp32": TOLERANCES["fp32"], "bf16": Tolerance("bf16", 2**-4, 2**-3, 2**-6)}
