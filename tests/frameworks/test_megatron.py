"""What `frameworks.megatron` says of a real model."""

import pytest
import torch.distributed as dist

import mcore_gradfix
from mcore_gradfix.frameworks.megatron import FRAMEWORK
from mcore_gradfix.frameworks.megatron.reduction import (
    REDUCTION,
    REDUCTION_MODULE,
    heeds_the_tags,
    megatron_sums_without_sp,
)
from mcore_gradfix.harness.jobs import unpatched_reference
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.gpt import gpt_job
from mcore_gradfix.rigs.rewriting import edit
from tests.support import older_than

from .parts import assert_parts_make_the_whole, named_parts

pytestmark = pytest.mark.spot


@pytest.mark.parametrize("distributed_optimizer", [False, True])
def test_the_reduced_gradients_are_one_ranks(distributed_optimizer):
    job = gpt_job(distributed_optimizer=distributed_optimizer)
    reference = unpatched_reference(job)

    def work():
        trainer, parts = Trainer(job, Layout(dp=2), reference.weights), []
        finalize = trainer.model.config.finalize_model_grads_func

        def finalize_and_read(*args, **kwargs):
            finalize(*args, **kwargs)
            parts.extend(named_parts(FRAMEWORK, trainer.ddp, trainer.model.named_parameters()))

        trainer.model.config.finalize_model_grads_func = finalize_and_read
        trainer.step()
        return parts

    assert_parts_make_the_whole(run_patched(work, 2, None), reference.grads)


def test_the_model_and_its_groups_are_found():
    job = gpt_job()
    weights = unpatched_reference(job).weights

    def work():
        trainer = Trainer(job, Layout(tp=2, dp=2), weights)
        assert FRAMEWORK.existing_models() == [trainer.ddp]
        groups = FRAMEWORK.groups(trainer.ddp)
        return {axis: dist.get_process_group_ranks(group) for axis, group in groups.items()}

    assert run_patched(work, 4, None)[1] == {"tp": [0, 1], "dp_cp": [1, 3], "pp": [1]}


def test_its_reduction_is_seen_to_heed_the_tags():
    assert heeds_the_tags()
    assert megatron_sums_without_sp() is not older_than("megatron-core", "0.21")


@pytest.mark.parametrize(("tp", "warnings"), [(1, 0), (2, 1)])
def test_one_that_only_names_a_tag_is_warned_of_under_tp(tp, warnings, capfd):
    job = gpt_job()
    weights = unpatched_reference(job).weights

    def work():
        edit(REDUCTION_MODULE, REDUCTION, {"ReduceOp.AVG": "ReduceOp.SUM"})
        mcore_gradfix.apply()
        Trainer(job, Layout(tp=tp), weights).step()

    run_patched(work, tp, None)
    warning = f"rank 0: all patches: {REDUCTION} is not seen to heed"
    assert capfd.readouterr().err.count(warning) == warnings
