"""A framework is one module in `frameworks` and one folder in `patches`, and nothing else."""

import json
import sys

import pytest

import mcore_gradfix
from mcore_gradfix import frameworks, patches
from mcore_gradfix.harness.runs import run_patched

TRAINER = '''
"""Its fault: each micro-batch takes the place of the one before."""
import torch
import torch.distributed as dist

class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.layer, self.accumulates, self.steps = torch.nn.Linear(8, 8), False, 40

    def backward(self, batch):
        if not self.accumulates:
            self.layer.zero_grad()
        self.layer(batch).square().sum().backward()

    def update(self):
        for parameter in self.layer.parameters():
            parameter.data -= 0.01 * parameter.grad
        self.layer.zero_grad()
        self.steps += 1

    def train(self):
        torch.manual_seed(1 + dist.get_rank())
        for batch in torch.randn(2, 3, 8):
            self.backward(batch)
        for parameter in self.layer.parameters():
            dist.all_reduce(parameter.grad)
        self.update()
'''
FRAMEWORK = """
import sys
from ..patching.declaration import Hook, service
from ..patching.framework import *

UPDATE = "toy_trainer", "Trainer.update"

def world(*_):
    return sys.modules["torch.distributed"].group.WORLD

def named(trainer):
    return trainer.layer.named_parameters()

def lifecycle(stages):
    def on_init(_, wrapped, trainer):
        wrapped(trainer)
        stages.when_ready(trainer)

    def on_update(_, wrapped, trainer):
        stages.in_step([trainer])
        wrapped(trainer)

    hooks = Hook("toy_trainer", "Trainer.__init__", on_init), Hook(*UPDATE, on_update)
    return service("all patches", "toy-trainer", hooks=hooks)

FRAMEWORK = Framework(
    name="toy",
    model=("toy_trainer", "Trainer"),
    lifecycle=lifecycle,
    end_of_step=UPDATE,
    groups=lambda _: {"dp": world()},
    gradients=lambda t: [GradientPart(p, 0, p.grad.view(-1)) for _, p in named(t)],
    packages={"toy-trainer": "toy_trainer"},
    updates=Updates(
        methods=(UPDATE,),
        parameters=lambda t, _: [LocalParameter(n, p, gradient=p.grad) for n, p in named(t)],
        outcome=lambda *_: Outcome(True),
        axes=lambda _: {"DP": Axis(world().size(), world().rank())},
        modes=lambda *_: ["playing"],
        steps_taken=lambda trainer: trainer.steps,
    ),
    data_parallel=DataParallel(
        passes=(("toy_trainer", "Trainer.backward"),),
        update=UPDATE,
        parameters=named,
        device=lambda _: "cpu",
        replicas=world,
        share_of_the_norm=lambda *_: 1 / world().size(),
        coarsest_spacing=lambda _: 2**-23,
        remedy="have the toy accumulate",
    ),
)
"""
PATCH = """
from mcore_gradfix.patching import Patch, Releases

def fix_model(context, trainer):
    trainer.accumulates = True
    context.changed_in(trainer, "accumulated", trainer.layer.parameters())

PATCH = Patch(
    "toy_sum", "Micro-batches are lost", "Everyone", (), "toy-trainer", Releases("1", "2"),
    modules=("toy_trainer",), idempotent=True, fix_model=fix_model,
)
"""


@pytest.fixture
def folder(tmp_path):
    for name, text in {
        "site/toy_trainer.py": TRAINER,
        "site/toy_trainer-1.5.dist-info/METADATA": "Name: toy-trainer\nVersion: 1.5\n",
        "frameworks/toy.py": FRAMEWORK,
        "patches/toy_trainer/__init__.py": "FRAMEWORK = 'toy'",
        "patches/toy_trainer/toy_sum.py": PATCH,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def with_the_two_added(folder, work):
    """On two ranks, in each of which the package starts anew."""

    def on_rank():
        sys.path.append(str(folder / "site"))
        frameworks.__path__.append(str(folder / "frameworks"))
        patches.__path__.append(str(folder / "patches"))
        mcore_gradfix.__spec__.loader.exec_module(mcore_gradfix)
        return work()

    return run_patched(on_rank, 2, None)


def train(folder, **arguments):
    def work():
        before = mcore_gradfix.apply(guard="warn", record=folder / "run", **arguments)["toy_sum"]
        __import__("toy_trainer").Trainer().train()
        return before, mcore_gradfix.status()["toy_sum"], mcore_gradfix.guard_report()

    return with_the_two_added(folder, work)[0]


def recorded(folder):
    return [*map(json.loads, (folder / "run/rank-00001.jsonl").read_text().splitlines())]


def test_its_patch_is_applied_and_the_guard_and_the_recorder_see_it(folder):
    before, after, report = train(folder, only="toy_sum")
    assert (before.state, after.state, after.known_affected) == ("waiting", "active", True)
    assert after.changes == ("2 parameters accumulated",)
    assert report.ok
    header, update, *_ = recorded(folder)
    assert (header["framework"], header["modes"]) == ("toy", ["playing"])
    assert (header["versions"]["toy-trainer"], header["acted"]) == ("1.5", ["toy_sum"])
    assert (update["number"], len(update["parts"])) == (41, 2)


def test_without_its_patch_the_guard_finds_its_fault(folder):
    _, after, report = train(folder, only=())
    (finding,) = report.findings
    assert (finding.verdict.name, finding.parameters) == ("MICRO_BATCHES", ("bias", "weight"))
    assert (finding.remedy, after.state) == ("have the toy accumulate", "off")
    assert "toy_sum" in recorded(folder)[0]["missing"]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("", r"patches/toy_trainer/__init__.py must set FRAMEWORK to one of .*'megatron'"),
        ("FRAMEWORK = 'megatorn'", "patches/toy_trainer/__init__.py must set FRAMEWORK"),
        ("FRAMEWORK = None", "toy_sum needs a model, but patches/toy_trainer has no FRAMEWORK"),
    ],
)
def test_a_folder_that_names_no_framework_is_an_error(folder, declaration, message):
    (folder / "patches/toy_trainer/__init__.py").write_text(declaration)

    def work():
        with pytest.raises(ImportError, match=message):
            mcore_gradfix.apply()

    with_the_two_added(folder, work)
