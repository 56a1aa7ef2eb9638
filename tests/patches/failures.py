"""Expect a rank to fail. It imports no framework."""

import re

import pytest

from mcore_gradfix.cpu import RankError


def raises_on_a_rank(pattern):
    """`pattern` is sought in "Type: message". A traceback would also quote the source."""

    def matches(error):
        return error.kind == "raised" and bool(re.search(pattern, str(error.raised)))

    return pytest.raises(RankError, check=matches)


def hangs_in(function):
    def matches(error):
        frames = (frame for stack in error.stacks.values() for frame in stack)
        return error.kind == "hung" and any(frame.function == function for frame in frames)

    return pytest.raises(RankError, check=matches)


def stops_with(patch, words):
    """The message has the cause, and the way out."""
    return raises_on_a_rank(rf"GradfixError: (?s:.*){patch}: .*{words}.*MCORE_GRADFIX_SKIP={patch}")
