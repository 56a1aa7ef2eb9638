"""A row's whole model over three steps, since a fault may lie in what one step leaves behind."""

from mcore_gradfix.compare.comparison import compare
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.runner import ALL_ON, job_and_reference

# Under a large epsilon, Adam does not blow rounding up, so the later steps can be compared too.
_ADAM = {"lr": 0.1, "eps": 1.0}


def wrong_in_three_steps(case):
    from mcore_gradfix.harness.trainer import Trainer

    case.suite.load()
    job, first, _ = job_and_reference(case)

    def train(layout):
        trainer = Trainer(job, layout, first.weights)
        for group in trainer.optimizer.param_groups:
            group.update(_ADAM)
        return [trainer.step() for _ in range(3)]

    def on_the_layout():
        if case.prepare:
            case.prepare()
        return train(case.layout)

    only = (case.patch,) if case.reference_needs_patch else ()
    (expected,) = run_patched(lambda: train(Layout()), 1, {"only": only})
    assert len({step.grad_norm for step in expected}) == 3
    ranks = run_patched(on_the_layout, case.layout.world_size, ALL_ON)
    wrong = {}
    for number, (one, *others) in enumerate(zip(expected, *ranks, strict=True), 1):
        found = compare(others, one)
        every = {**found.grads, "loss": found.loss, "norm": found.grad_norm}
        wrong |= {f"{name} in step {number}": d.error for name, d in every.items() if d.is_off}
    return wrong
