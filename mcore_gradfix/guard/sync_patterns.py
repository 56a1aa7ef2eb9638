"""Short patterns for a remedy, which match the faulty parameters and no sound one."""

import fnmatch
import functools
import glob
import re
from collections.abc import Sequence

from .diagnoses import Observation

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def in_any_layer(name: str) -> str:
    return _LAYER_NUMBER.sub("*", name)


def with_patterns(observed: Sequence[Observation], names: Sequence[str]) -> list[Observation]:
    @functools.cache
    def is_exact(pattern: str, diagnosis: str) -> bool:
        faulty = {each.name for each in observed if each.diagnosis == diagnosis}
        return faulty.issuperset(fnmatch.filter(names, pattern))

    def with_pattern(fault: Observation) -> Observation:
        literal = glob.escape(fault.name)
        folded = in_any_layer(literal)
        return fault._replace(pattern=folded if is_exact(folded, fault.diagnosis) else literal)

    return [with_pattern(each) if "{patterns" in each.message.remedy else each for each in observed]
