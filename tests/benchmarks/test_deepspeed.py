"""The saved table of DeepSpeed's releases passes its own verdict, which can fail."""

import copy

from benchmarks.deepspeed.saved import every_result, problems
from stacks.deepspeed_releases import RELEASES

ZERO_2 = "zero2 bf16 logits trainer"


def test_every_release_that_was_measured_passes():
    saved = every_result()
    assert {RELEASES[0], RELEASES[-1]} <= saved.keys()
    assert not [text for release, each in saved.items() for text in problems(release, each.figures)]


def test_a_wrong_step_a_changed_one_and_a_wrong_range_are_problems():
    wrong, changed = (copy.deepcopy(every_result()[r].figures) for r in ("0.18.2", "0.20.4"))
    wrong["settings"][ZERO_2]["on"] = wrong["settings"][ZERO_2]["off"]
    changed["settings"][ZERO_2]["identical"] = False
    assert "is wrong when patched" in next(problems("0.18.2", wrong))
    assert "the patches changed it" in next(problems("0.20.4", changed))
    assert any("zero2_running_sum declares" in each for each in problems("0.17.5", wrong))
