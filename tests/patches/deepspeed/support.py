import pytest

STRICT = {"strict": True}


def parametrize(**jobs):
    return pytest.mark.parametrize("job", jobs.values(), ids=jobs.keys())
