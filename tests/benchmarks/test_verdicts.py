"""The benchmark of `diff`'s verdicts, on its tiny model, with the benchmark's own targets."""

import json
import sys

import pytest

from tests.support import ROOT, run

CODE = """
import json, pathlib, sys
from benchmarks.verdicts import jobs, measure
job, root = jobs.Job("tiny", True, "bf16", 20), pathlib.Path(sys.argv[1])
rows = measure.sound_pair(job, jobs.SPLIT, root), [*measure.mutated(job, True, root)]
(root / "rows.json").write_text(json.dumps(rows))
"""


@pytest.mark.full  # tests/record has each of these faults
def test_no_fault_past_its_bound_matches_and_the_sound_pair_does(tmp_path):
    run(sys.executable, "-c", CODE, tmp_path, cwd=ROOT)  # it keeps PEFT from importing Megatron
    sound, faults = json.loads((tmp_path / "rows.json").read_text())
    assert (sound["with_floor"], sound["loss_1.02"]) == ("matches", ["differs"] * 2)
    by_fault = {row["fault"]: row for row in faults}
    assert by_fault["none"]["matches"] == 1
    assert by_fault["sign"]["differs"] == by_fault["no sync"]["differs"] == 28
    assert not any(row.get("missed") for row in faults)
