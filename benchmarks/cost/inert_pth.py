"""An interpreter's start with our `.pth` file over one without, while MCORE_GRADFIX is unset.

The environments are otherwise empty, which gives the file its largest share.
"""

import functools
import os
import subprocess
import tempfile
import time
import venv
from pathlib import Path

from benchmarks.results import ROOT, save, spread

from .options import repeats
from .pairs import against_control, in_turns

PTH = ROOT / "mcore_gradfix" / "launch" / "mcore_gradfix.pth"
_LEAST = "import os\n"  # what any file that runs code costs


def start_seconds(environment: Path) -> float:
    unset = {name: value for name, value in os.environ.items() if name != "MCORE_GRADFIX"}
    start = time.perf_counter()
    # With a timeout, `subprocess` would poll at steps longer than the difference.
    subprocess.run([environment / "bin" / "python", "-c", ""], env=unset, check=True)
    return time.perf_counter() - start


def main() -> None:
    rounds = repeats(__doc__, usual=480, quick=120)
    with tempfile.TemporaryDirectory() as folder:
        arms = ("without", "with", "control", "least")
        environments = {arm: Path(folder, str(number)) for number, arm in enumerate(arms)}
        for each in environments.values():
            venv.create(each, symlinks=True)
        for arm, line in (("with", PTH.read_text()), ("least", _LEAST)):
            (site_packages,) = environments[arm].glob("lib/python*/site-packages")
            (site_packages / PTH.name).write_text(line)
        starts = {arm: functools.partial(start_seconds, at) for arm, at in environments.items()}
        seconds = in_turns(starts, rounds)
    figures = {"rounds": rounds, "seconds": spread(seconds["without"])}
    save("cost/inert_pth", figures | against_control(seconds, "without"), ())


if __name__ == "__main__":
    main()
