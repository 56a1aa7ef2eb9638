"""The question that every patch asks: is the installed code faulty, fixed or unknown?"""

import enum
from typing import NamedTuple


class Answer(enum.Enum):
    FAULTY = "faulty"
    FIXED = "fixed"
    """Or the fault cannot happen in this process."""
    UNKNOWN = "unknown"


class Examination(NamedTuple):
    answer: Answer
    evidence: str
    """What was seen, in words for `status()`."""


def faulty(evidence: str) -> Examination:
    return Examination(Answer.FAULTY, evidence)


def fixed(evidence: str) -> Examination:
    return Examination(Answer.FIXED, evidence)


def unknown(why: str) -> Examination:
    return Examination(Answer.UNKNOWN, why)
