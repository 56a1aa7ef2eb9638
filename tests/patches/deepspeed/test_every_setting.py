"""With all the patches on, each micro-batch counts once however the engine is driven."""

import importlib.metadata

import pytest

from mcore_gradfix.cpu.deepspeed import hide_what_needs_a_gpu
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.patching import Releases
from mcore_gradfix.rigs import accumulation
from stacks.deepspeed_releases import PATCHES
from tests.patches.rows import is_right

ON = {"only": [name for name, patch in PATCHES.items() if not patch.opt_in], "strict": True}
_SINCE = {"no_sync": "0.16.0", "direct": "0.18.3", "autotp": "0.16.4", "autocast": "0.17.2"}
# This release builds its fp16 optimizer for these settings, and then refuses `loss.backward()`.
_REFUSED = {("0.18.3", "zero1 direct bf16 fp32sum")}


def assert_all_are_right(jobs):
    release = importlib.metadata.version("deepspeed")
    absent = {word for word, first in _SINCE.items() if release not in Releases(first, "99")}
    jobs = [job for job in jobs if (release, job) not in _REFUSED]
    runs = accumulation.run_together([job for job in jobs if not absent & {*job.split()}], ON)
    assert runs
    found = {job: run if isinstance(run, str) else is_right(run) for job, run in runs.items()}
    assert found == dict.fromkeys(runs, True)


@pytest.mark.stack("deepspeed-0.18.5")
def test_every_pair_of_settings_on_the_release_with_most_faults():
    assert_all_are_right(accumulation.pairwise())


@pytest.mark.full
def test_every_pair_of_settings():
    assert_all_are_right(accumulation.pairwise())


@pytest.mark.full
def test_settings_that_no_pair_has():
    assert_all_are_right(
        [
            *("zero1 overlap pipeline", "zero1 offload pipeline", "zero1 bf16 pipeline"),
            *("zero2 scattered overlap several unused", "zero3 scattered twice"),
            *("bf16 fused", "fp16 fused moe", "fp16 growing", "zero1 bf16 fp32sum immediate"),
            *("zero0 autocast", "zero2 offload autocast", "zero3 offload autocast"),
            *("zero0 autotp", "zero2 offload autotp several", "zero1 overlap autotp no_sync"),
        ]
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("job", "layout"),
    [
        ("moe several", Layout(dp=4, ep=2)),
        ("fp16 moe", Layout(dp=4, ep=2)),
        ("zero1 pipeline", Layout(dp=2, pp=2)),
        ("zero1 overlap pipeline", Layout(dp=2, pp=2)),
    ],
    ids=str,
)
def test_with_replicas_of_experts_and_stages(job, layout):
    assert is_right(accumulation.run(layout, ON, job))


@pytest.mark.stack("deepspeed-0.17.6")
def test_a_real_model_under_trainer_and_accelerate_is_wrong_until_patched():
    hide_what_needs_a_gpu()
    from transformers import Qwen3ForCausalLM, Trainer  # noqa: F401  (once, not in each rank)

    jobs = ["zero2 qwen3 trainer", "zero1 qwen3 accelerate"]
    assert not any(map(is_right, accumulation.run_together(jobs, None).values()))
    assert_all_are_right(jobs)


@pytest.mark.stack("deepspeed-0.20.4")
@pytest.mark.full
def test_a_sound_release_computes_the_same_bits_with_a_real_model():
    jobs = [f"{each} qwen3" for each in ("zero1 bf16", "zero2 offload bf16", "zero3 fp16")]
    before, after = (accumulation.run_together(jobs, patches) for patches in (None, ON))
    assert all(after[job].is_identical_to(before[job], norm=True) for job in jobs)
