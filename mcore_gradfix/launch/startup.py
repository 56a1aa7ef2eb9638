"""Imported by `mcore_gradfix.pth` at start-up, if one of our variables is set.

Our dependencies may be in a folder that `site` has not reached yet, so this waits for its last
step, which is to look for `sitecustomize`.
"""

import os
import sys

from ..patching.variables import is_on_cpu
from .switch import apply_or_exit, follow_the_job


def _start() -> None:
    apply_or_exit(if_unset=False)
    follow_the_job()
    if is_on_cpu():
        from ..cpu.script import install_when_needed

        install_when_needed()


class _AtTheEndOfSite:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "sitecustomize":
            return
        # A new list, because the import system is iterating over the present one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            _start()
        except SystemExit:
            os._exit(2)  # inside `site`, Python would report a fatal error of its own


if sys.flags.no_site or "sitecustomize" in sys.modules or hasattr(sys, "__interactivehook__"):
    _start()  # start-up is over: the file was read by `site.addsitedir`
else:
    sys.meta_path.insert(0, _AtTheEndOfSite())
