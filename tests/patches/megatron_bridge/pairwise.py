"""Few jobs that between them have every possible pair of values of two settings."""

import itertools
import random


def covering(settings, is_possible, draws=30_000):
    """The same on every call. A pair counts as possible if some job that was drawn has it."""
    chance = random.Random(0)
    drawn = ({name: chance.choice(each) for name, each in settings.items()} for _ in range(draws))
    jobs = [(job, {*itertools.combinations(job.items(), 2)}) for job in filter(is_possible, drawn)]
    missing = set().union(*(pairs for _, pairs in jobs))
    while missing:
        job, pairs = max(jobs, key=lambda each: len(each[1] & missing))
        missing -= pairs
        yield job
