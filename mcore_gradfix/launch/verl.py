"""The `verl.plugins` entry point. verl loads it in every job, so it acts only if asked to."""

from .switch import apply_or_exit

apply_or_exit(if_unset=False)
