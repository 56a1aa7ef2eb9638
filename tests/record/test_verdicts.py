"""Faults that must not match, and sound runs that must not be blamed, in plain torch scripts."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mcore_gradfix import apply
from mcore_gradfix.diff import CannotJudge, diff

from .support import record, unjudged, wrong
from .train import SAMPLES, VOCABULARY, WIDTH, Model, Script, sample


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run(parallel="none", ranks=1, asked=None, floor=False, **fields):
        script = Script(parallel, **fields)
        folder = tmp_path_factory.mktemp("run")
        return record(folder, script, ranks, asked or script.steps, floor=floor)

    return run


@pytest.fixture
def compare(tmp_path):
    def compare(first, second, ranks=1, steps=None, **options):
        a = record(tmp_path / "a", first, 1, steps, **options)
        return diff(a, record(tmp_path / "b", second, ranks, steps, **options))

    return compare


def rows(report):
    return {row.name: row.worst.diagnosis for row in report.rows if not row.worst.ok}


def train(model, optimizer=None, steps=1, first=0, after_backward=None):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    numbers = range(dist.get_rank(), SAMPLES, dist.get_world_size())
    for step in range(first, first + steps):
        for number in numbers:
            (model(*sample(step * SAMPLES + number)) / len(numbers)).backward()
        if after_backward:
            after_backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_norm_weights_flipped_sign_in_bf16(run):
    report = diff(run(dtype="bf16"), run("ddp", 2, dtype="bf16", fault="sign"))
    assert wrong(report) == {"blocks.1.norm.weight": "has the opposite sign"}


def test_a_rank_whose_shards_are_all_zero_in_bf16(run):
    report = diff(run(dtype="bf16"), run("fsdp", 4, dtype="bf16", fault="empty rank"))
    assert {*wrong(report).values()} == {"rank 1 has only zeros"}


def test_a_factor_of_1_05_on_the_loss_in_bf16(run):
    report = diff(run(dtype="bf16"), run("ddp", 2, dtype="bf16", fault="loss"))
    assert report.cause.startswith("one factor is on all the gradients")


def test_a_micro_batch_that_is_lost_from_step_2_on_in_bf16(run):
    options = {"dtype": "bf16", "steps": 3}
    report = diff(run(**options), run(fault="late micro-batch", **options))
    assert (report.verdict, report.last_step) == ("differs", 2)
    assert min(row.worst.error for row in report.gradients if not row.worst.ok) > 0.1


def test_a_match_shows_the_step_that_is_furthest_off(run):
    one, several = (diff(run(steps=n), run("fsdp", 2, steps=n)) for n in (1, 3))
    assert several.ok
    assert max(t.error for t in several.tensors) > max(t.error for t in one.tensors)


@pytest.mark.parametrize("asked", [(3, 3), (2, 3)])
def test_jobs_that_end_early_or_recordings_of_unequal_length_are_not_judged(asked, run):
    a, b = run(steps=2, asked=asked[0]), run("ddp", 2, steps=2 + (asked[0] == 2), asked=asked[1])
    assert diff(a, b).verdict == "not_judged"
    assert diff(a, b, steps=2).ok


def test_only_rank_0_clips(run):
    report = diff(run(), run("ddp", 2, fault="clipping"))
    assert rows(report) == {"clipping": "the ranks clip unlike"}
    assert str(report).split("replicas")[1].split()[0] == "DIFFER"


@pytest.mark.parametrize("clip", [None, 0.2])
def test_another_clipping_threshold_which_adam_hides(clip, run):
    assert [*rows(diff(run(), run("ddp", 2, clip=clip)))] == ["clipping"]


@pytest.mark.parametrize(("dtype", "rate"), [("fp32", 1e-3), ("bf16", 1e-3), ("bf16", 1e-4)])
def test_another_learning_rate(dtype, rate, run):
    report = diff(run(dtype=dtype, rate=rate), run("ddp", 2, dtype=dtype, rate=1.5 * rate))
    assert not wrong(report)
    assert {*rows(report).values()} == {"another size, as from another learning rate"}


@pytest.mark.parametrize("rate", [1e-3, 2e-3])
def test_a_warm_up_from_zero_is_recorded_until_the_weights_move(rate, compare):
    def work(rate):
        optimizer = torch.optim.AdamW((model := Model()).parameters())
        wrapped = nn.parallel.DistributedDataParallel(model)
        for step in range(4):
            optimizer.param_groups[0]["lr"] = step * rate
            train(wrapped, optimizer, first=step)

    report = compare(lambda: work(1e-3), lambda: work(rate), 2)
    assert (report.ok, report.last_step, wrong(report)) == (rate == 1e-3, 2, {})


def test_no_update_at_all_does_not_hide_in_the_rounding_of_bf16_weights(compare):
    def work(rate):
        model = Model().bfloat16().requires_grad_(False)
        train(model, torch.optim.AdamW([model.head.weight.requires_grad_()], rate))

    report = compare(lambda: work(2e-5), lambda: work(0.0))
    assert [*unjudged(report)] == ["the update of all the weights"]


def test_replicas_that_step_at_other_rates(compare):
    def work():
        model = Model()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * (0.9, 1.1)[dist.get_rank()])
        train(nn.parallel.DistributedDataParallel(model), optimizer)

    report = compare(lambda: train(Model()), work, 2)
    assert rows(report)["head.weight"] == "replicas with one gradient make other updates"


@pytest.mark.parametrize("halves", [1, 2])
def test_muon_on_each_half_of_a_matrix_makes_another_update(halves, compare):
    def orthogonal(matrix):
        matrix = matrix / matrix.norm()
        for _ in range(12):
            matrix = 1.5 * matrix - 0.5 * matrix @ matrix.T @ matrix
        return matrix

    class Orthogonal(torch.optim.SGD):
        def __init__(self, parameters, parts):
            super().__init__(parameters, 0.01)
            self.parts = parts

        @torch.no_grad()
        def step(self):
            for weights in self.param_groups[0]["params"]:
                update = torch.cat([*map(orthogonal, weights.grad.chunk(self.parts))])
                weights -= 0.01 * update / update.norm()

    def work(parts):
        model = Model().requires_grad_(False)
        trained = model.blocks[0].up.weight.requires_grad_()
        wrapped = nn.parallel.DistributedDataParallel(model)
        train(wrapped, Orthogonal([trained], parts))

    report = compare(lambda: work(1), lambda: work(halves), 2)
    assert not wrong(report)
    assert report.ok == (halves == 1), str(report)


@pytest.mark.parametrize("factor", [1, 2])
def test_after_an_overflow_a_wrong_norm_is_seen_and_the_step_has_its_number(factor, compare):
    def work(factor):
        model, scaler = Model(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for overflow in (float("inf"), 1):
            scaler.scale(overflow * model(*sample(0))).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, factor * norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    report = compare(lambda: work(1), lambda: work(factor))
    assert (report.ok, report.first_step) == (factor == 1, 2)
    assert report.grad_norm.worst.ratio == pytest.approx(factor)


class Adapted(nn.Module):
    def __init__(self, base, factor):
        super().__init__()
        self.base, self.lora_A = base, nn.Linear(WIDTH, 4, False)
        self.lora_B = nn.Linear(4, base.out_features, False)
        nn.init.zeros_(self.lora_B.weight)
        self.lora_A.weight.register_hook(lambda grad: factor * grad)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


def lora(factor=1, steps=5, warms_up=False):
    model = Model().requires_grad_(False)
    for block in model.blocks:
        block.up = Adapted(block.up, factor)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    wrapped = nn.parallel.DistributedDataParallel(model)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-3 * (step if warms_up else 1)
        train(wrapped, optimizer, first=step)


@pytest.mark.parametrize(("factor", "warms_up"), [(1, False), (2, False), (2, True)])
def test_a_new_adapter_is_recorded_until_lora_a_has_a_gradient(factor, warms_up, compare):
    report = compare(lambda: lora(warms_up=warms_up), lambda: lora(factor, warms_up=warms_up), 2)
    assert (report.ok, report.last_step, len(report.tensors)) == (factor == 1, 2 + warms_up, 4)
    assert all("lora_A" in name for name in wrong(report))


def test_an_adapter_whose_job_ends_before_that_is_not_judged(compare):
    report = compare(lambda: lora(steps=1), lambda: lora(2, steps=1), 2)
    assert report.verdict == "not_judged"
    assert "--steps 3" in str(report).splitlines()[-1]


@pytest.mark.parametrize("steps", [1, 4])
def test_an_idle_expert_is_no_reason_to_doubt(steps, compare):
    def work():
        model = Model()
        model.experts = nn.Linear(4, 4)
        train(model, steps=steps)

    report = compare(work, work)
    assert report.ok and "experts.weight" in report.zero


def test_weights_that_are_loaded_after_a_step_on_zeros_are_the_ones_recorded(compare):
    def work():
        model = Model(seed=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        model.load_state_dict(Model().state_dict())
        train(model, optimizer, steps=2)

    def plain():
        train(model := Model(), torch.optim.SGD(model.parameters(), 0.1), steps=2)

    assert compare(plain, work, steps=2).ok


def test_a_second_recording_takes_over_from_one_that_only_waits(tmp_path):
    def work():
        lora(steps=1)
        apply(only=(), record=tmp_path / "second")
        lora(steps=1)

    record(tmp_path / "first", work)
    assert len(diff(tmp_path / "first", tmp_path / "second").tensors) == 2


def test_a_match_that_needs_a_patch_says_so_in_its_verdict(run, tmp_path):
    (path,) = record(tmp_path, Script()).iterdir()
    path.write_text(path.read_text().replace('"acted":[]', '"acted":["expert_dp_group"]'))
    assert "\nMATCH, ONLY WITH THE PATCHES that acted in B: " in str(diff(run(), tmp_path))
    assert "\nMATCH: " in str(diff(run(), run("ddp", 2)))


def test_autocast_inside_compiled_code_is_judged_as_bf16(compare):
    class Casting(Model):
        def forward(self, *batch):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(*batch)

    def compiled(backend):
        torch._dynamo.config.disable = False
        os.environ.pop("TORCHDYNAMO_DISABLE", None)
        train(torch.compile(Casting(), fullgraph=True, backend=backend))

    report = compare(lambda: train(Model()), lambda: compiled("eager"))
    assert (report.ok, report.tolerance.dtype) == (True, "bf16"), str(report)


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


@pytest.mark.parametrize("where", ["a pre-hook", "the step", "nowhere"])
def test_a_script_that_reduces_its_gradients_as_late_as(where, compare):
    class Reducing(torch.optim.AdamW):
        def step(self):
            if where == "the step":
                average(self.model)
            super().step()

    def work():
        optimizer = Reducing((model := Model()).parameters())
        optimizer.model = model
        if where == "a pre-hook":
            optimizer.register_step_pre_hook(lambda *_: average(model))
        train(model, optimizer, steps=2)

    report = compare(lambda: train(Model(), steps=2), work, 2, steps=2)
    assert report.ok == (where != "nowhere"), str(report)
    assert {*wrong(report).values()} <= {"never averaged across ranks"}


def with_dropout(how, factor=1):
    model = Model()
    if how == "module":
        model.blocks.add_module("embedding_dropout", nn.Dropout(0.1))
    else:
        model.blocks.register_forward_hook(lambda *of: nn.functional.dropout(of[-1], 0.1))
    model.head.weight.register_hook(lambda grad: factor * grad)
    train(nn.parallel.DistributedDataParallel(model))


@pytest.mark.parametrize(
    ("how", "cause"), [("module", "embedding_dropout=0.1"), ("call", "random")]
)
def test_dropout_is_named_and_not_blamed(how, cause, compare):
    report = compare(lambda: with_dropout(how), lambda: with_dropout(how), 2)
    assert report.verdict == "not_judged"
    assert cause in report.unjudged[0].why


def test_dropout_does_not_excuse_a_gradient_that_never_arrives(compare):
    report = compare(lambda: with_dropout("module"), lambda: with_dropout("module", 0), 2)
    assert wrong(report)["head.weight"] == "no gradient arrives"


def test_dropout_that_fell_alike_in_both_runs_excuses_nothing(compare):
    report = compare(lambda: with_dropout("module"), lambda: with_dropout("module", 1.01))
    assert wrong(report) == {"head.weight": "scaled wrongly"}


class Balanced(Model):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)

    def forward(self, tokens, labels):
        load = self.router(self.embedding(tokens)).softmax(-1).mean((0, 1))
        return super().forward(tokens, labels) + 4 * load.square().sum()


@pytest.mark.parametrize("sizes", [(4, 1), (4, 4)])
def test_a_balancing_loss_is_named_only_at_two_micro_batch_sizes(sizes, compare):
    def work(size, factor):
        model = Balanced()
        model.router.weight.register_hook(lambda grad: grad.roll(factor, 0))
        batch = torch.cat([sample(number) for number in range(SAMPLES)], 1)
        for tokens, labels in batch.split(size, 1):
            (model(tokens, labels) * size / SAMPLES).backward()
        torch.optim.AdamW(model.parameters()).step()

    is_alike = sizes[0] == sizes[1]
    report = compare(lambda: work(sizes[0], 0), lambda: work(sizes[1], int(is_alike)))
    assert report.verdict == ("differs" if is_alike else "not_judged")
    assert is_alike or "0.25 times as large" in unjudged(report)["router.weight"]


def test_unequal_padding_of_the_output_layer_is_named(compare):
    def work(rows):
        model = Model()
        padding = torch.zeros(rows - VOCABULARY, WIDTH)
        model.head.weight = nn.Parameter(torch.cat([model.head.weight, padding]))
        train(model)

    report = compare(lambda: work(VOCABULARY), lambda: work(256))
    assert report.verdict == "not_judged"
    assert "--make-vocab-size-divisible-by" in str(report).splitlines()[-1]


@pytest.mark.parametrize("fault", [False, True])
def test_a_resumed_job_is_recorded_from_a_later_step_by_its_own_numbers(fault, compare):
    def work(fault):
        model = Model()
        optimizer = torch.optim.AdamW(model.parameters())
        for each in model.parameters():
            moments = dict.fromkeys(("exp_avg", "exp_avg_sq"))
            optimizer.state[each] = {name: torch.full_like(each, 1e-4) for name in moments}
            optimizer.state[each]["step"] = torch.tensor(100.0)
        wrapped = nn.parallel.DistributedDataParallel(model)
        train(wrapped, optimizer, steps=3)
        train(wrapped, optimizer, 2, 3, lambda: model.head.weight.grad.mul_(1 + fault))

    report = compare(lambda: work(False), lambda: work(fault), 2, steps=2, record_from=103)
    assert (report.ok, report.first_step, report.last_step) == (not fault, 103, 104), str(report)
    assert [*wrong(report)] == ["head.weight"] * fault


def test_a_step_that_only_one_run_leaves_out_is_named(compare):
    def work(overflows):
        model, scaler = Model(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            factor = float("inf") if overflows and not step else 1
            scaler.scale(factor * model(*sample(step))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    with pytest.raises(CannotJudge, match=r"in step 2.*A was in step 1\. One left an update out"):
        compare(lambda: work(False), lambda: work(True))


def test_with_a_noise_floor_a_sound_pair_matches_and_rules_out_small_factors(run):
    options = {"dtype": "bf16", "steps": 2}
    report = diff(run(floor=True, **options), run("fsdp", 2, **options))
    assert report.ok and report.has_noise_floor, str(report)
    assert report.bounds.whole_loss < 1.02 and report.bounds.one_kind < 1.1
