import torch


def named_parts(framework, model, named_parameters):
    names = {parameter: name for name, parameter in named_parameters}
    return [(names[p], start, values.clone()) for p, start, values in framework.gradients(model)]


def assert_parts_make_the_whole(ranks, expected):
    """Each rank's parts are right, and every element is on some rank."""
    held = {name: torch.zeros(grad.numel(), dtype=torch.bool) for name, grad in expected.items()}
    for name, start, values in (part for rank in ranks for part in rank):
        whole, place = expected[name].flatten(), slice(start, start + len(values))
        assert (values - whole[place]).norm() <= 1e-4 * whole.norm(), name
        held[name][place] = True
    assert all(each.all() for each in held.values())
