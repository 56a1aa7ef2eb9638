"""Short patterns for a remedy, which match the faulty parameters and no sound one."""

import fnmatch
import functools
import glob
import re
from collections.abc import Sequence

from .causes import Note

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def in_any_layer(name: str) -> str:
    return _LAYER_NUMBER.sub("*", name)


def with_patterns(notes: Sequence[Note], names: Sequence[str]) -> list[Note]:
    @functools.cache
    def is_exact(pattern: str, cause: str) -> bool:
        faulty = {note.name for note in notes if note.cause == cause}
        return faulty.issuperset(fnmatch.filter(names, pattern))

    def with_pattern(note: Note) -> Note:
        literal = glob.escape(note.name)
        folded = in_any_layer(literal)
        return note._replace(pattern=folded if is_exact(folded, note.cause) else literal)

    return [with_pattern(note) if "{patterns" in note.wording.remedy else note for note in notes]
