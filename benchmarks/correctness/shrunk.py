import contextlib
from typing import Any

from rigs import bridge_jobs


def shrunk_job(*args: Any, **kwargs: Any) -> Any:
    return contextlib.nullcontext(bridge_jobs.shrunk_job(*args, **kwargs))
