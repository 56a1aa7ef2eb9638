"""Whether all the functions in which a fix could be put are those that were measured."""

from collections.abc import Mapping

from mcore_gradfix.patching import Unsupported, is_as_measured, target

Measured = Mapping[str, str]
"""For each function, what `tools.fingerprints` prints for its releases, with spaces between."""


def first_changed(module: str, measured: Measured) -> str | None:
    for name, fingerprints in measured.items():
        if target(module, name) is None:
            if "absent" not in fingerprints:
                return name
        elif not is_as_measured(module, name, *fingerprints.split()):
            return name
    return None


def require(module: str, measured: Measured) -> None:
    if name := first_changed(module, measured):
        raise Unsupported(f"{name} is not the code in which the fault was measured")
