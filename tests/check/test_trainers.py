"""A new trainer is one module and one row. This module is such a trainer."""

import contextlib
import dataclasses
import json

import pytest
import torch
import torch.distributed as dist

from mcore_gradfix.check import Layout, check_command, flags, trainers
from mcore_gradfix.check.options import BaseOptions, declared, option
from mcore_gradfix.check.results import Description, Wording
from mcore_gradfix.check.trainer_spec import Order, TrainerSpec, refuse_others
from mcore_gradfix.check.trainers.one_rank import AgainstOneRank
from mcore_gradfix.compare.step import Step

from .inputs import run_check


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToyOptions(BaseOptions):
    averages: bool = option(True, "Divide the sum over the ranks")


class ToyPlan(AgainstOneRank):
    packages, micro_batches = ("wrapt",), 2

    def __init__(self, name, averages):
        self._averages = averages
        self.about = Description(
            model=name, model_type=None, layout=Layout(dp=2), settings={}, wording=Wording("toy")
        )

    def step(self, layout, weights):
        weights = weights or {"weight": torch.linspace(1, 2, 8)}
        grad = weights["weight"].clone()
        dist.all_reduce(grad)
        grad /= layout.dp if self._averages else 1
        return Step(dist.get_rank(), 1.0, grad.norm().item(), {"weight": grad}, weights)


@contextlib.contextmanager
def plan(name, options, folder, progress):
    yield ToyPlan(name, options.averages)


def read(command, given):
    if not command or command[0] != "toy":
        return None
    refuse_others(given, SPEC.flags, "cannot go with a toy")
    return Order(__name__, (command[1],), ToyOptions(**given), ())


SPEC = TrainerSpec("a toy", ["-- toy NAME"], declared(ToyOptions), read)


@pytest.fixture(autouse=True)
def with_its_row(monkeypatch):
    rows = [SPEC, *trainers.TRAINERS]
    for module in (trainers, flags):
        monkeypatch.setattr(module, "TRAINERS", rows)


def test_it_gets_the_report_the_json_and_the_exit_codes(capfd):
    assert str(check_command("toy car")).startswith("car at TP=1 DP=2, toy\nVersions")
    code, output, _ = run_check(capfd, "--no-averages", "--json", "--", "toy", "car")
    report = json.loads(output)
    assert (code, "wrapt" in report["versions"]) == (1, True)
    assert report["gradients"][0]["patched"]["diagnosis"] == "counted DP times"


def test_its_usage_and_its_flags_are_in_the_help_and_the_errors(capfd):
    help = run_check(capfd, "--help")[1]
    assert "-- toy NAME" in help and "--no-averages" in help
    assert "toy NAME" in run_check(capfd, "--", "make", "train")[2]
    assert "--tp cannot go with a toy" in run_check(capfd, "--tp", 2, "--", "toy", "car")[2]
