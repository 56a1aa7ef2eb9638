"""Groups and devices with which DDP is silently wrong are refused. Sound ones are accepted."""

import pytest
import torch
from megatron.core.process_groups_config import ProcessGroupCollection

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.quadratic import Setup
from tests.patches.failures import raises_on_a_rank, stops_with

NEEDED = ["dp", "dp_cp", "expt_dp", "tp", "pp", "ep"]


def groups(names=NEEDED, **swapped):
    """Megatron's groups. `dp_cp="dp"` puts the DP group in the place of `dp_cp`."""
    usual = ProcessGroupCollection.use_mpu_process_groups()
    chosen = {name: swapped.get(name, name) for name in names}
    return ProcessGroupCollection(**{name: getattr(usual, to) for name, to in chosen.items()})


def run(setup, patched, make_groups=groups, prepare=lambda module: module):
    def build():
        return setup.wrap(setup.ddp_config(), prepare(setup.module()), pg_collection=make_groups())

    return setup.run({"strict": True} if patched else None, build)


def as_shards(module):
    for parameter in module.parameters():
        parameter.tensor_model_parallel = True
    return module


def without(name):
    return lambda: groups([each for each in NEEDED if each != name])


MISFITS = {
    "does not span the 2 context-parallel ranks": (Setup(4, cp=2), lambda: groups(dp_cp="dp")),
    "lacks the data-parallel ranks": (Setup(2), lambda: groups(dp_cp="tp")),
    "there is no expt_dp group": (Setup(4, ep=2), without("expt_dp")),
    "the expt_dp group has 4": (Setup(4, ep=2), lambda: groups(expt_dp="dp")),
    "experts would be mixed": (Setup(4, ep=2), lambda: groups(expt_dp="ep")),
    "shards would be mixed": (Setup(4, tp=2), lambda: groups(dp="tp", dp_cp="tp")),
}


@pytest.mark.parametrize("message", MISFITS)
def test_groups_that_give_wrong_gradients_are_refused(message):
    setup, make_groups = MISFITS[message]
    assert not run(setup, False, make_groups, as_shards).is_right
    with raises_on_a_rank(f"ValueError: .*would compute wrong gradients.*{message}"):
        run(setup, True, make_groups, as_shards)


def test_parameters_on_the_meta_device_are_refused():
    def work(first):
        first()
        Setup().initialize()
        model = Setup().wrap(Setup().ddp_config(), Setup().module().to("meta"))
        model.module.to_empty(device="cpu")
        return [hasattr(parameter, "main_grad") for parameter in model.parameters()]

    assert not any(run_ranks(lambda: work(lambda: None), 2)[0])  # DDP never sees their gradients
    with raises_on_a_rank(r"dense\.0\.weight is on the meta device"):
        run_ranks(lambda: work(mcore_gradfix.apply), 2)


def test_a_group_that_does_not_serve_the_parameters_device_is_refused():
    def gpu_only_groups():
        found = groups()
        found.dp = found.dp_cp = torch.distributed.new_group(backend="cuda:gloo")
        return found

    with raises_on_a_rank("is on cpu, but the dp_cp group serves only cuda"):
        run(Setup(), True, gpu_only_groups)


def own_groups():
    found = groups()
    found.dp = found.dp_cp = torch.distributed.new_group()
    return found


SOUND = {
    "every group, with TP and experts": (Setup(4, tp=2, ep=2), groups),
    "every group, with CP and experts": (Setup(4, cp=2, ep=2), groups),
    "the user's own groups": (Setup(3), own_groups),
    "no dp_cp, without CP": (Setup(), without("dp_cp")),
    "no expt_dp, without experts": (Setup(1), without("expt_dp")),
    "no expt_dp, with experts that have no replicas": (Setup(2, ep=2), without("expt_dp")),
    "two optimizer instances": (
        Setup(4, instances=2),
        lambda: groups([*NEEDED, "intra_dp_cp", "intra_expt_dp", "inter_dist_opt"]),
    ),
}


@pytest.mark.parametrize("layout", SOUND)
def test_sound_layouts_are_accepted(layout):
    setup, make_groups = SOUND[layout]
    assert run(setup, True, make_groups, as_shards).is_right


def test_a_frozen_parameter_may_stay_on_the_meta_device():
    def add_frozen(module):
        module.unused = torch.nn.Linear(2, 2, device="meta").requires_grad_(False)
        return module

    assert run(Setup(), True, prepare=add_frozen).is_right


def test_apply_after_a_misfit_was_built_stops_it_and_no_other():
    def work(**misfit):
        setup = Setup(2, cp=2)
        setup.initialize()
        model = setup.wrap(setup.ddp_config(), pg_collection=groups(**misfit))
        mcore_gradfix.apply()
        return all(grad.allclose(expected) for _, grad, expected in setup.step(model))

    assert all(run_ranks(work, 2))
    with stops_with("average_in_collective", "context-parallel"):
        run_ranks(lambda: work(dp_cp="dp"), 2)
