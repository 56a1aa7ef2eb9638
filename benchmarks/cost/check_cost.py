"""What a two-rank `mcore-gradfix check` costs, against importing the training stack.

Each check is timed between two imports, all in fresh processes. Memory is the peak of the
proportional set sizes of the command and its ranks, added up, in a run of its own.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.results import save, spread
from mcore_gradfix.rigs.architectures import Config, full_size_config

from .options import repeats

IMPORT = [
    sys.executable,
    "-c",
    "from mcore_gradfix import cpu, harness; cpu.preload(*harness.STACK)",
]
TEN_TIMES = {"num_hidden_layers": 610, "hidden_size": 71680, "n_routed_experts": 2560}
CASES: dict[str, Config] = {
    "Qwen3": full_size_config("qwen3"),
    "DeepSeek-V3": full_size_config("deepseek_v3"),
    "DeepSeek-V3, ten times the layers, width and experts": full_size_config("deepseek_v3")
    | TEN_TIMES,
    "Qwen4-Exp": full_size_config("qwen4_exp"),
}
_TIMEOUT = 300


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=_TIMEOUT)
    return time.perf_counter() - start


def against_the_import(command: list[str], importing: list[str], count: int) -> dict[str, object]:
    times, ratios, before = [], [], seconds(importing)
    for _ in range(count):
        times.append(seconds(command))
        after = seconds(importing)
        ratios.append(2 * times[-1] / (before + after))
        before = after
    return {"over_import": spread(ratios), "seconds": spread(times)}


def _bytes_in_use(pid: int) -> int:
    with contextlib.suppress(OSError):  # a rank may end at any moment
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = re.search(r"^Pss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        return (int(own[1]) * 1024 if own else 0) + sum(_bytes_in_use(int(c)) for c in children)
    return 0


def peak_bytes(command: list[str]) -> int:
    peak, deadline = 0, time.monotonic() + _TIMEOUT
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and time.monotonic() < deadline:
            peak = max(peak, _bytes_in_use(process.pid))
            time.sleep(0.02)
        process.kill()
    if process.returncode:
        raise RuntimeError(f"the check ended with code {process.returncode}")
    return peak


def main() -> None:
    count = repeats(__doc__, usual=3, quick=1)
    import_bytes, rows = peak_bytes(IMPORT), []  # which also fills the caches
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mcore_gradfix", "check", folder, "--tp", "2", "--sp"]
        for name, config in CASES.items():
            Path(folder, "config.json").write_text(json.dumps(config))
            found = against_the_import(command, IMPORT, count)
            rows.append({"config": name, **found, "peak_bytes": peak_bytes(command)})
    save("cost/check_cost", {"repeats": count, "import_bytes": import_bytes, "rows": rows})


if __name__ == "__main__":
    main()
