"""By what factor a run's gradients are off. It imports no framework."""

from mcore_gradfix.compare.difference import TOLERANCE, Difference


def scaled_by(run, factor, tolerance=TOLERANCE):
    """The parameters whose gradient is `factor` times the right one, on every rank."""
    return {
        name
        for name, grad in run.reference.grads.items()
        if all(
            Difference.between(step.grads[name], factor * grad).error <= tolerance
            for step in run.steps
        )
    }


def all_scaled_by(run, factor, tolerance=TOLERANCE):
    return scaled_by(run, factor, tolerance) == run.reference.grads.keys()
