"""What a sweep keeps of a check."""

import re
from collections.abc import Callable
from typing import Any

from mcore_gradfix.check import CheckError, Report

_FOLDER_OF_A_FILE = re.compile(r"(?<![\w/:])(/[\w.+-]+)+/")


def without_folders(message: str) -> str:
    return _FOLDER_OF_A_FILE.sub("", message)[:240]


def verdict_of(check: Callable[[], Report]) -> dict[str, Any]:
    try:
        report = check()
    except CheckError as error:
        return {"error": without_folders(str(error))}
    patches = {fix.patch for row in report.rows for fix in row.fixes}
    patches.update(report.crash.fixed_by if report.crash else ())
    return {
        "affected": bool(report.crash or report.wrong_rows("unpatched")),
        "fixed_by": sorted(patches),
        "still_wrong": [row.name for row in report.wrong_rows("patched")],
    }
