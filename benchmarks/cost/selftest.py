"""The time of `mcore-gradfix selftest`, on the stack that is on the path."""

import json
import subprocess
import sys
import time
from collections import Counter

from benchmarks.results import save

from .options import repeats


def main() -> None:
    repeats(__doc__, usual=1, quick=1)
    command = [sys.executable, "-m", "mcore_gradfix", "selftest", "--device", "cpu", "--json"]
    start = time.monotonic()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    figures = {
        "seconds": time.monotonic() - start,
        "suites": sorted({case["suite"] for case in report["cases"]}),
        "verdicts": dict(Counter(case["verdict"] for case in report["cases"])),
    }
    save("cost/selftest", figures, [name for name in report["versions"] if name != "mcore-gradfix"])


if __name__ == "__main__":
    main()
