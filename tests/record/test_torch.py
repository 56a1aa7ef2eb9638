"""Recordings of a plain torch script that has never heard of us, on real ranks."""

import functools
import itertools

import pytest
import torch
from torch import nn

from mcore_gradfix import apply
from mcore_gradfix.diff import CannotJudge, diff
from mcore_gradfix.harness.runs import run_patched

from .support import record, unjudged, wrong
from .train import Model, Script, sample

NOISE = {f"blocks.{n}.k.bias" for n in range(2)}  # softmax makes its true gradient zero


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run(parallel="none", ranks=1, **fields):
        # torch cannot clip plain tensors and DTensors together.
        script = Script(parallel, **{"clip": None} | fields if parallel in ("tp", "sp") else fields)
        return record(tmp_path_factory.mktemp("run"), script, ranks, script.steps)

    return run


@pytest.mark.parametrize(
    ("parallel", "ranks", "dtype"),
    [
        ("ddp", 2, "fp32"),
        ("hsdp", 4, "fp32"),
        ("tp", 2, "fp32"),
        ("sp", 2, "fp32"),
        ("fsdp", 2, "bf16"),
        ("tp", 2, "bf16"),
        ("fsdp", 2, "autocast"),
    ],
)
def test_a_sound_layout_matches_one_process(run, parallel, ranks, dtype):
    clip = None if parallel in ("tp", "sp") else 0.1
    report = diff(run(dtype=dtype, clip=clip), run(parallel, ranks, dtype=dtype, clip=clip))
    assert report.ok, str(report)
    assert {*report.zero} <= NOISE
    assert report.updates
    assert len(report.tensors) + len(report.zero) == len([*Model().parameters()])
    assert report.tolerance.dtype == ("fp32" if dtype == "fp32" else "bf16")
    assert (report.grad_norm is None) == (parallel in ("tp", "sp"))  # those do not clip
    assert not report.warnings


@pytest.mark.full
def test_two_layouts_match_each_other_and_fp32_matches_its_cast_to_bf16(run):
    assert diff(run("tp", 2), run("hsdp", 4, clip=None))
    assert diff(run(), run("fsdp", 2, dtype="bf16"))
    assert not diff(run(), run("fsdp", 2, dtype="bf16"), dtype="fp32")


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_factor_of_1_1_is_found_on_its_tensors_alone_in_spite_of_clipping(run, dtype):
    report = diff(run(dtype=dtype), run("fsdp", 2, dtype=dtype, fault="factor"))
    assert wrong(report) == dict.fromkeys(
        ["blocks.1.up.weight", "blocks.1.up.bias"], "scaled wrongly"
    )
    ratios = [each.ratio for each in report.tensors if not each.ok]
    assert ratios == pytest.approx([1.1, 1.1], abs=1e-4 if dtype == "fp32" else 1e-2)
    assert not any(row.patches for row in report.rows)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_missing_reduction_is_named_from_either_side(run, dtype):
    one, faulty = run(dtype=dtype), run("by hand", 2, dtype=dtype, fault="reduction")
    names = ["blocks.0.norm.weight", "blocks.0.norm.bias", "blocks.0.down.weight"]
    report = diff(one, faulty)
    assert wrong(report) == dict.fromkeys(names, "never reduced across ranks")
    assert {each.tensor for each in report.tensors if not each.replicas_agree} == {*names}
    assert wrong(diff(faulty, one)) == dict.fromkeys(names, "never reduced across ranks in A")


def test_two_runs_with_the_same_missing_reduction_differ(run):
    first, second = (run("by hand", 2, fault="reduction", clip=clip) for clip in (None, 1e9))
    names = ["blocks.0.norm.weight", "blocks.0.norm.bias", "blocks.0.down.weight"]
    assert wrong(diff(first, second)) == dict.fromkeys(names, "replicas disagree in both runs")


def test_a_wrong_backward_reaches_only_what_comes_before_it(run):
    report = diff(run(), run("ddp", 2, fault="backward"))
    names = (name for name, _ in Model().named_parameters())
    before = itertools.takewhile(lambda name: "down" not in name, names)
    assert wrong(report).keys() == {*before} - NOISE
    assert "wrong backward function" in report.cause


def test_one_wrong_shard_is_named_with_its_rank(run):
    assert wrong(diff(run(), run("tp", 2, fault="shard"))) == {
        "blocks.0.up.weight": "the shard of rank 1 is scaled wrongly"
    }


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_lost_micro_batch_is_a_fault_and_not_other_samples(run, dtype):
    report = diff(run(dtype=dtype), run("fsdp", 2, dtype=dtype, fault="micro-batch"))
    assert len(wrong(report)) == len(report.tensors)
    assert "a micro-batch is lost" in report.cause


def test_other_starting_weights_cannot_be_compared(run):
    with pytest.raises(CannotJudge, match=r"began from other weights, in embedding\.weight"):
        diff(run(), run("ddp", 2, seed=1))


def test_other_samples_cannot_be_compared_unless_they_are_trusted(run):
    other = run("ddp", 2, first_sample=1)  # seven of the eight are the same
    with pytest.raises(CannotJudge, match="other samples in step 1: their tokens differ"):
        diff(run(), other)
    report = diff(run(), other, trust_samples=True)
    assert not report.ok
    assert "other samples" in report.warnings[0]


@pytest.mark.full
def test_later_steps_match_although_the_weights_have_been_rounded_apart(run):
    report = diff(run(steps=4), run("fsdp", 2, steps=4))
    assert (report.ok, report.steps) == (True, 4)
    assert diff(run(), run("fsdp", 2, steps=4), steps=1).ok


def stepping(model, optimizer, loss=lambda model: model(*sample(0)), steps=1):
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def plain(steps=1):
    model = Model()
    stepping(model, torch.optim.SGD(model.parameters(), 0.1), steps=steps)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return record(tmp_path_factory.mktemp("plain"), functools.partial(plain, 2), steps=2)


def test_a_fault_that_starts_in_the_second_step(reference, tmp_path):
    def work():
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        stepping(model, optimizer)
        model.head.weight.register_hook(lambda grad: -grad)
        stepping(model, optimizer)

    report = diff(reference, record(tmp_path, work, steps=2))
    assert (report.steps, wrong(report)) == (2, {"head.weight": "has the opposite sign"})


def with_two_optimizers(model):
    groups = ([p for p in model.parameters() if (p.dim() == 1) == flat] for flat in (True, False))
    optimizers = [torch.optim.SGD(group, 0.1) for group in groups]
    for _ in range(3):
        model(*sample(0)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def with_a_closure(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step(closure=lambda: model(*sample(0)).backward())


def with_a_step_to_allocate_the_state(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    stepping(model, optimizer, steps=2)


def with_evaluation_and_recomputation(model):
    with torch.no_grad():
        model(*sample(5))
    blocks = model.blocks.forward
    model.blocks.forward = lambda x: torch.utils.checkpoint.checkpoint(
        blocks, x, use_reentrant=True
    )
    stepping(model, torch.optim.SGD(model.parameters(), 0.1), steps=2)


def with_a_loss_scale_in_a_fused_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    for scale in (float("inf"), 1, 1):  # the first update is skipped
        scaler.scale(scale * model(*sample(0))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def with_an_optimizer_in_another(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    stepping(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1), steps=2)


def with_other_names(model):
    renamed = nn.Module()
    renamed.net, renamed.forward = model, model.forward
    stepping(renamed, torch.optim.SGD(model.parameters(), 0.1), steps=2)


def with_a_sparse_embedding(model):
    model.embedding.sparse = True
    stepping(model, torch.optim.SGD(model.parameters(), 0.1), steps=2)


def with_torch_compile(model):
    torch._dynamo.config.disable, graphs = False, []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    stepping(compiled, torch.optim.SGD(model.parameters(), 0.1), steps=2)
    assert len(graphs) == 1


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize(
    "script",
    [
        with_two_optimizers,
        with_a_closure,
        with_a_step_to_allocate_the_state,
        with_evaluation_and_recomputation,
        with_a_loss_scale_in_a_fused_optimizer,
        with_an_optimizer_in_another,
        with_other_names,
        with_a_sparse_embedding,
        with_torch_compile,
    ],
)
def test_another_way_to_write_the_same_training_matches(reference, script, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    report = diff(reference, record(tmp_path, lambda: script(Model()), steps=2))
    assert (report.ok, report.steps, report.warnings) == (True, 2, ()), str(report)
    assert {*report.zero} <= NOISE


def training(change):
    def work():
        model = Model()
        change(model)
        stepping(model, torch.optim.SGD(model.parameters(), 0.1))

    return work


def test_a_parameter_that_one_run_does_not_train_is_a_difference(reference, tmp_path):
    frozen = record(tmp_path, training(lambda model: model.head.requires_grad_(False)))
    assert wrong(diff(reference, frozen)) == {"head.weight": "trained in A only"}


def test_other_frozen_weights_cannot_be_compared(tmp_path):
    def freeze(scale):
        return training(lambda model: model.head.requires_grad_(False).weight.mul_(scale))

    with pytest.raises(CannotJudge, match=r"other weights, in head\.weight\."):
        diff(record(tmp_path / "a", freeze(1)), record(tmp_path / "b", freeze(1.01)))


@pytest.mark.parametrize("fill", [torch.zeros, torch.randn])
def test_rows_that_pad_an_embedding_do_not_count(reference, fill, tmp_path):
    def pad(model, factor=1):
        model.embedding.weight = nn.Parameter(torch.cat([model.embedding.weight, fill(56, 32)]))
        model.embedding.weight.register_hook(lambda grad: factor * grad)

    sound = diff(reference, record(tmp_path / "sound", training(pad)), steps=1)
    assert sound.ok, str(sound)
    doubled = record(tmp_path / "doubled", training(functools.partial(pad, factor=2)))
    assert wrong(diff(reference, doubled)) == {"embedding.weight": "scaled wrongly"}


def test_a_gradient_that_is_not_finite_differs_or_is_named_as_not_judged(reference, tmp_path):
    spoil = training(lambda model: model.head.weight.register_hook(lambda grad: grad / 0))
    first, second = (record(tmp_path / name, spoil) for name in "ab")
    assert wrong(diff(reference, first)) == {"head.weight": "not finite in B"}
    assert unjudged(diff(first, second)) == {"head.weight": "not finite in both runs"}
    assert diff(first, second).verdict == "not_judged"


def test_runs_in_which_nothing_has_a_gradient_do_not_pass(tmp_path):
    def work():
        model = Model()
        stepping(model, torch.optim.SGD(model.parameters(), 0.1), lambda m: 0 * m(*sample(0)))

    with pytest.raises(CannotJudge, match="no gradient could be judged: all are zero in both runs"):
        diff(record(tmp_path / "a", work), record(tmp_path / "b", work))


def collectives_and_result(script):
    result, groups = script(), torch.distributed.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups), result


@pytest.mark.parametrize(("parallel", "dtype"), [("fsdp", "autocast"), ("ddp", "bf16")])
def test_the_job_computes_the_same_bits_with_the_same_collectives(parallel, dtype, tmp_path):
    work = functools.partial(collectives_and_result, Script(parallel, dtype, steps=2))
    without = run_patched(work, 2, None)
    recorded = run_patched(work, 2, {"record": tmp_path})
    assert len([*tmp_path.iterdir()]) == 2
    for (calls, result), (expected_calls, expected) in zip(recorded, without, strict=True):
        assert calls == expected_calls > 0
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_after_its_steps_it_leaves_no_hook_on_modules_or_clipping(tmp_path):
    def hooks():
        has_hooks = torch.nn.modules.module._has_any_global_hook()
        return bool(has_hooks), nn.utils.clip_grad._clip_grads_with_norm_

    def work():
        before = hooks()
        apply(record=tmp_path)
        during = hooks()
        plain()
        return before != during, before == hooks()

    assert run_patched(work, 1, None) == [(True, True)]


def test_a_folder_that_cannot_be_written_ends_no_job_even_a_strict_one(tmp_path, capfd):
    (tmp_path / "file").touch()
    record(tmp_path / "file" / "out", Script(steps=2), patches={"strict": True})
    assert "the job goes on unrecorded: NotADirectoryError" in capfd.readouterr().err


def test_a_tensor_that_cannot_be_read_is_named(reference, tmp_path):
    def work():
        model = Model()
        model.head.weight._fp8_dtype, model.head.weight.dequantize = "e4m3", None
        stepping(model, torch.optim.SGD(model.parameters(), 0.1))

    report = diff(reference, record(tmp_path, work))
    assert unjudged(report)["head.weight"].startswith("unreadable (TypeError")
    assert report.verdict == "not_judged"


def test_a_larger_job_adds_nothing_to_an_existing_recording(tmp_path, capfd):
    before = {path: path.read_bytes() for path in record(tmp_path, plain).iterdir()}
    record(tmp_path, Script("ddp"), 2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert capfd.readouterr().err.count("already holds a recording") == 2
