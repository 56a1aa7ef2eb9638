"""Optimizer state that a job saved without `expert_dp_group`, loaded with it."""

import copy
import dataclasses

import pytest
import torch
from megatron.core import dist_checkpointing

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.gpt import MOE, gpt_job, training
from stacks import BASE
from tests.forked import save_checkpoints_from_a_fork
from tests.patches.failures import raises_on_a_rank
from tests.patches.runs import full, one_rank, spot
from tests.support import older_than

NAME = "expert_dp_group"
AFFECTED = older_than("megatron-core", "0.19")
SP2 = Layout(2, sp=True)
STEPS, RATE = 2, 3e-4


def job(distributed, **fields):
    half = {"bf16": True, "params_dtype": torch.bfloat16}
    built = gpt_job(**MOE, **half | {"moe_grouped_gemm": True} | fields)
    return dataclasses.replace(built, distributed_optimizer=distributed)


def state_of(trainer):
    """By parameter, this rank's part of its fp32 weights and moments. Other elements are NaN."""
    found = {}
    for optimizer in trainer.optimizer.chained_optimizers:
        for name, parameter in trainer.model.named_parameters():
            stepped = getattr(parameter, "main_param", None)
            if optimizer.optimizer and (moments := optimizer.optimizer.state.get(stepped)):
                start = 0
                if hasattr(optimizer, "gbuf_ranges"):
                    start = optimizer._get_model_param_range_map(parameter)["param"].start
                rows = torch.stack([stepped, moments["exp_avg"], moments["exp_avg_sq"]]).flatten(1)
                found[name] = torch.full((3, parameter.numel()), torch.nan)
                found[name][:, start : start + stepped.numel()] = rows.detach()
    return found


def settings_of(trainer):
    return {(group["lr"], int(group["step"])) for group in trainer.optimizer.param_groups}


def request(trainer, form, **options):
    metadata = {"distrib_optim_sharding_type": form, "chained_optim_avoid_prefix": True}
    weights = {"model": trainer.model.sharded_state_dict(metadata=metadata)}
    state = trainer.optimizer.sharded_state_dict(weights, metadata=metadata, **options)
    return {**weights, "optimizer": state}


def across_the_patch(model, layout, form, folder):
    """Each rank's state as saved and as loaded. Without `form`, it has a file of its own."""
    weights = one_rank(model).weights

    def work():
        save_checkpoints_from_a_fork()
        before = Trainer(model, layout, weights)
        for group in before.optimizer.param_groups:
            group["lr"] = RATE
        for _ in range(STEPS):
            before.step()
        if form:
            dist_checkpointing.save(request(before, form), str(folder))
        mcore_gradfix.apply(only=NAME)
        after = Trainer(model, layout, weights)
        if form:
            saved = dist_checkpointing.load(request(after, form, is_loading=True), str(folder))
        else:
            saved = {"model": before.model.state_dict(), "optimizer": before.optimizer.state_dict()}
        after.model.load_state_dict(saved["model"])
        after.optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
        assert settings_of(after) == {(RATE, STEPS)}
        loaded = state_of(after)
        after.step()
        if not form:  # what it now saves loads too
            after.optimizer.load_state_dict(after.optimizer.state_dict())
        assert settings_of(after) == {(RATE, STEPS + 1)}
        return state_of(before), loaded, mcore_gradfix.status()[NAME].notes

    return zip(*run_ranks(work, layout.world_size), strict=True)


def whole(ranks, name):
    return torch.stack([each[name] for each in ranks if name in each]).nanmean(0)


def only_the_experts(distributed, form, name, *marks):
    """From 0.19, such a job cannot save its optimizer without the patch either."""
    affected = pytest.mark.stack(BASE, "bridge-1.6.5-mcore-0.17.1", "bridge-1.6.5-mcore-0.18.2")
    model = job(distributed, then=training("linear_fc"))
    return pytest.param(model, SP2, form, id=name, marks=(affected, *marks))


@pytest.mark.parametrize(
    ("model", "layout", "form"),
    [
        spot(job(True), SP2, "dp_reshardable", id="by bucket"),
        pytest.param(job(True), SP2, "fully_reshardable", id="by tensor"),
        full(job(False), SP2, "fully_reshardable", id="plain optimizer"),
        pytest.param(job(False), SP2, None, id="a file for each rank"),
        pytest.param(job(True), Layout(2, True, dp=2), "dp_reshardable", id="with DP"),
        full(job(True, moe_grouped_gemm=False), SP2, "dp_reshardable", id="sequential experts"),
        only_the_experts(True, "dp_reshardable", "only the experts", pytest.mark.full),
        only_the_experts(False, None, "experts, own files"),
        full(job(True), Layout(4, True, etp=2), "dp_reshardable", id="ETP=2"),
    ],
)
def test_every_replica_goes_on_from_the_first_ones_state(model, layout, form, tmp_path):
    saved, loaded, notes = across_the_patch(model, layout, form, tmp_path)
    drifted = set()
    for rank, state in enumerate(loaded):
        for name, found in state.items():
            place, own = rank % (layout.etp if ".experts." in name else layout.tp), ~found.isnan()
            if not AFFECTED:  # each rank gets back what it saved
                assert found[own].equal(saved[rank][name][own]), (rank, name)
                continue
            expected = whole(saved[place :: layout.tp], name)
            assert found[own].equal(expected[own]), (rank, name)
            if not whole(saved[rank % layout.tp :: layout.tp], name).equal(expected):
                drifted.add(name)
    assert {name for state in loaded for name in state} == {n for state in saved for n in state}
    assert bool(drifted) == AFFECTED == any("drifted apart" in each for each in notes[0])


@pytest.mark.stack(BASE)
def test_state_that_cannot_be_converted_is_refused_in_the_trainers_own_words(tmp_path):
    with raises_on_a_rank("ETP above TP.*new optimizer, (?!.*no_load_optim).*SKIP=expert_dp"):
        across_the_patch(job(True), Layout(dp=2, etp=2), "dp_reshardable", tmp_path)
