"""What fails the benchmark. It imports no framework."""

from collections.abc import Iterable, Iterator

from mcore_gradfix.patches import discover

from .saved import Pair, every_pair


def problems() -> list[str]:
    saved = every_pair()
    return [*wrong_when_on(saved), *misdeclared(saved)]


def wrong_when_on(pairs: Iterable[Pair]) -> Iterator[str]:
    for pair in pairs:
        if not (pair.on.is_right or pair.cannot_run or pair.is_stopped):
            where = f"{pair.stack} at TP={pair.tp}" if pair.tp else pair.stack
            yield f"{pair.case.name} is wrong with its patch on, on {where}: {pair.on.figures}"


def misdeclared(pairs: Iterable[Pair]) -> Iterator[str]:
    """Some case must show the fault on each release that its patch lists, and on no other."""
    patches = {patch.name: patch for patch in discover()}
    shown: dict[tuple[str, str, str], bool] = {}
    for pair in (pair for pair in pairs if not pair.cannot_run):
        key = pair.case.patch, pair.stack, pair.versions[patches[pair.case.patch].package]
        shown[key] = shown.get(key, False) or pair.has_fault
    for (name, stack, version), has_fault in shown.items():
        patch = patches[name]
        if has_fault != (version in patch.affected):
            found = "a case shows its fault" if has_fault else "no case shows its fault"
            yield f"{name} declares {patch.package}{patch.affected}, but {found} on {stack}"
