"""The CPU time of `diff` against the number of ranks, on synthetic recordings.

A has TP=4 and a distributed optimizer, and B shards every tensor over all its ranks. Each verdict
must name only the planted fault.
"""

import functools
import gc
import tempfile
import time
from pathlib import Path
from typing import Any

from mcore_gradfix.diff import diff

from ..cost.options import repeats
from ..cost.pairs import in_turns
from ..results import save, spread
from .synthetic import MOST_RANKS, SCALED, TENSORS, UNREDUCED, Model

RANKS = (16, 128, MOST_RANKS)
# Whether run A and run B are faulty, and what `diff` then has to say.
CASES: dict[str, tuple[bool, bool, dict[str, str]]] = {
    "Sound": (False, False, {}),
    "A lacks a reduction": (True, False, {UNREDUCED: "never reduced across DP in A"}),
    "B doubles a shard": (False, True, {SCALED: "the shard of rank {last} is scaled wrongly"}),
}


def _seconds(root: Path, case: str, ranks: int) -> float:
    in_a, in_b, expected = CASES[case]
    gc.collect()
    start = time.process_time()
    report = diff(root / f"A {ranks} {in_a}", root / f"B {ranks} {in_b}")
    seconds = time.process_time() - start
    wrong = {each.tensor: each.diagnosis for each in report.tensors if not each.ok}
    expected = {name: text.format(last=ranks - 1) for name, text in expected.items()}
    if wrong != expected or len(report.tensors) != TENSORS:
        raise RuntimeError(f"{case}, on {ranks} ranks, got another verdict: {report}")
    return seconds


def _row(root: Path, case: str, count: int) -> dict[str, Any]:
    arms = {str(ranks): functools.partial(_seconds, root, case, ranks) for ranks in RANKS}
    seconds = in_turns(arms, count)
    return {"case": case, "seconds": {ranks: spread(each) for ranks, each in seconds.items()}}


def main() -> None:
    count = repeats(__doc__, usual=3, quick=1)
    model = Model()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for ranks in RANKS:
            for is_faulty in (False, True):
                model.write_with_tp(root / f"A {ranks} {is_faulty}", ranks, is_faulty)
                model.write_fully_sharded(root / f"B {ranks} {is_faulty}", ranks, is_faulty)
        _seconds(root, "Sound", RANKS[0])  # the first call imports the patches
        rows = [_row(root, case, count) for case in CASES]
    save("record/ranks", {"repeats": count, "tensors": TENSORS, "rows": rows}, ())


if __name__ == "__main__":
    main()
