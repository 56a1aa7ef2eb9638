"""The guard on DeepSpeed's real engine. Each fault is a release's own, with the patches off."""

import pytest

import mcore_gradfix
from mcore_gradfix import GuardError, Verdict
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs import accumulation
from stacks.deepspeed_releases import PATCHES

pytestmark = pytest.mark.stack("deepspeed-0.17.6")

UNPATCHED = {"only": (), "guard": "warn"}
PATCHED = {"only": [name for name, each in PATCHES.items() if not each.opt_in], "guard": "warn"}


def train(words, drive=None):
    from mcore_gradfix.harness.deepspeed import steps

    return steps.train(accumulation.job_of(words), accumulation.reference_of(words), drive)


def reports(jobs, patches, drive=None):
    """For each job, what it added to the report, which is the same on both ranks."""

    def work():
        found, before = {}, mcore_gradfix.guard_report()
        for words in jobs:
            train(words, drive)
            now = mcore_gradfix.guard_report()
            assert now.steps == (1, 2, 3)
            found[words] = (
                now.findings[len(before.findings) :],
                now.unjudged[len(before.unjudged) :],
            )
            before = now
        return found

    for words in jobs:
        accumulation.reference_of(words)
    first, second = run_patched(work, 2, patches, idle=10)
    assert first == second
    return first


def test_it_names_each_kind_of_fault():
    expected = {
        "zero2 bf16": (Verdict.MICRO_BATCHES, 1, "as 0, 0, 0, 1"),
        "zero2 offload": (Verdict.MICRO_BATCHES, 1, "as 1, 0, 0, 1"),
        "zero3 unused": (Verdict.MICRO_BATCHES, 2, "no multiple"),
        "bf16": (Verdict.MICRO_BATCHES, 2, "no multiple"),
        "moe": (Verdict.WRONG_NORM, 3, "clipped by 0."),
        "fp16 moe": (Verdict.WRONG_NORM, 1, "clipped by 0."),
    }
    for words, (findings, _) in reports(expected, UNPATCHED).items():
        verdict, step, evidence = expected[words]
        assert {each.verdict for each in findings} == {verdict}, words
        assert findings[0].step == step, words
        assert evidence in findings[0].evidence, words


def test_it_finds_the_norms_that_autotp_never_sums():
    (((finding,), _),) = reports(["zero1 autotp"], UNPATCHED).values()
    assert finding.verdict is Verdict.REPLICAS_DIFFER
    assert {name.split(".")[-2] for name in finding.parameters} == {"q_norm", "k_norm"}


SOUND = [
    *("zero0", "bf16 unused", "fp16 fused moe", "moe several", "zero1 bf16 fp32sum uneven"),
    *("zero1 overlap unused no_sync", "zero2 offload fp16 unused", "zero2 moe"),
    *("zero3 offload bf16 unused twice", "zero3 fp16 growing", "zero2 bf16 qwen3"),
    "zero2 round_robin unused",
    "zero2 autocast",  # last, since it stays on
]


@pytest.mark.parametrize(
    "jobs",
    [
        SOUND,
        *(pytest.param([each], marks=pytest.mark.full) for each in ("pipeline", "zero1 autotp")),
    ],
    ids=lambda jobs: jobs[0],
)
def test_patched_it_judges_everything_and_finds_nothing(jobs):
    assert reports(jobs, PATCHED) == dict.fromkeys(jobs, ((), ()))


def test_an_optimizer_that_works_in_the_gradients_memory_is_not_taken_for_clipping():
    """As Muon does."""
    import torch

    class Overwriting(torch.optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.mul_(0.3)

    def drive(training):
        from mcore_gradfix.harness.deepspeed.drivers import DRIVERS

        training.optimizer_class = Overwriting
        DRIVERS["loop"](training)

    assert reports(["zero0"], PATCHED, drive) == {"zero0": ((), ())}


def test_it_changes_no_bit():
    jobs = ["zero3 bf16 qwen3"]
    guarded, plain = (
        accumulation.run_together(jobs, {"only": (), "guard": g}) for g in ("warn", None)
    )
    assert guarded[jobs[0]].is_identical_to(plain[jobs[0]], norm=True)


def test_it_finds_weights_that_differ_and_ignores_a_gradient_that_is_only_looked_at():
    import torch

    def drive(training):
        engine = training.engine(1)
        training.model.first.weight.data += training.replica
        for places in training.steps(engine):
            torch.autograd.grad(training.loss(engine, places[1]), training.model.last.weight)
            engine.backward(training.loss(engine, places[0]))
            engine.step()

    (((finding,), _),) = reports(["zero0"], UNPATCHED, drive).values()
    assert (finding.verdict, finding.parameters) == (Verdict.REPLICAS_DIFFER, ("first.weight",))


def test_under_raise_every_rank_stops_before_the_update():
    def work():
        from mcore_gradfix.harness.deepspeed.drivers import DRIVERS
        from mcore_gradfix.harness.deepspeed.training import Training

        training = Training(accumulation.job_of("zero2"), 0.0)
        with pytest.raises(GuardError, match="micro-batches do not count once each"):
            DRIVERS["loop"](training)
        return any(each.any() for each in training.model.parameters())

    assert run_patched(work, 2, {"only": (), "guard": "raise"}) == [False, False]


def test_turned_on_in_the_middle_of_a_step_it_raises_no_false_alarm():
    def drive(training):
        engine = training.engine(training.job.micro_batches)
        for places in training.steps(engine):
            for place in places:
                engine.backward(training.loss(engine, place))
                mcore_gradfix.apply(**UNPATCHED)
                engine.step()

    assert reports(["zero3"], None, drive) == {"zero3": ((), ())}


def test_an_error_of_its_own_on_one_rank_neither_ends_nor_hangs_the_job():
    from mcore_gradfix.frameworks import deepspeed
    from mcore_gradfix.harness.deepspeed.drivers import DRIVERS

    def drive(training):
        if training.replica:
            vars(deepspeed.FRAMEWORK.data_parallel)["share_of_the_norm"] = lambda *_: 1 / 0
        DRIVERS["loop"](training)

    ((findings, (unjudged,)),) = reports(["zero3"], UNPATCHED, drive).values()
    assert not findings
    assert "ZeroDivisionError" in unjudged.why
