import pytest

import mcore_gradfix
from mcore_gradfix.rigs.ulysses import LR

STRICT = {"strict": True}


def parametrize(spot=(), **jobs):
    """`spot` names the jobs that run on every release."""
    params = [
        pytest.param(job, id=name, marks=[pytest.mark.spot] * (name in spot))
        for name, job in jobs.items()
    ]
    return pytest.mark.parametrize("job", params)


def run_applied_late(job):
    """`apply()` comes after the engine is built."""

    def build():
        engine = job.engine(LR)
        mcore_gradfix.apply(**STRICT)
        return engine

    return job.run(build=build)
