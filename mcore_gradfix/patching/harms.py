"""What a fault does to a run: in the words of `check` and of `docs/faults.md`."""

import enum


class Harm(enum.Enum):
    """Each has its kind, what it did to the run, and what to do about that. Worst first."""

    DRIFT = (
        "Replicas drifted",
        "Each rank trained its own copy on a part of the gradient, and a checkpoint keeps one "
        "copy. The saved model is not the one whose loss was logged",
        "Evaluate the saved weights, not the loss curve. Train again if you can",
    )
    WRONG_GRADIENTS = (
        "Wrong gradients",
        "Updates went to the wrong elements, or came from another model",
        "Train again from the initial weights",
    )
    WRONG_UPDATE = (
        "Another update",
        "The gradients were right, but the optimizer took steps of another size or direction",
        "Evaluate the saved weights. Tune the learning rate again before you go on patched",
    )
    MICRO_BATCHES = (
        "Micro-batches lost or repeated",
        "A step had a part of its batch, or an earlier step's gradient too. With only the last "
        "micro-batch, the model saw that share of the data, and the logged loss does not show it",
        "Train again from the initial weights if you can. Otherwise evaluate the saved weights",
    )
    FACTOR_ON_SOME = (
        "A factor on some parameters",
        "Adam cancels most of a constant factor, but the norm was off, and so was clipping. SGD "
        "cancels nothing",
        "With Adam, keep the run and go on patched",
    )
    FACTOR_ON_ALL = (
        "A factor on all of them",
        "Adam cancels most of it, but the clipping threshold was off by that factor. SGD cancels "
        "nothing",
        "Keep the run, and look at your clipping threshold again",
    )
    WRONG_NORM = (
        "A wrong norm",
        "Steps were clipped by the wrong amount. If the norm stayed under the threshold, nothing "
        "happened",
        "Keep the run. Do not compare its logged norms with patched ones",
    )
    REWEIGHTED_LOSS = (
        "A reweighted loss",
        "You trained with another coefficient than you set",
        "Look at expert balance. To go on unchanged, rescale the coefficient",
    )
    ANOTHER_FORWARD = (
        "Another forward pass",
        "Attention saw more keys than it will in inference, or a few tokens of the MTP layer had "
        "wrong positions",
        "Evaluate the saved weights on long inputs",
    )
    FEW_UPDATES_OFF = (
        "A few updates off",
        "Some steps, such as the first few, were somewhat larger or smaller than they should be",
        "Keep the run",
    )
    SMALL_PART_LOST = (
        "A small part lost",
        "The embedding missed some of its gradient from MTP",
        "Keep the run",
    )
    ANOTHER_START = (
        "Another start or setting",
        "The run began from other weights than its seed gives, or without a setting that you gave",
        "Keep the run if it evaluates well. To go on unchanged, see the patch's entry",
    )
    CRASH = ("A crash or a hang", "Nothing was trained", "")

    def __init__(self, kind: str, effect: str, advice: str) -> None:
        self.kind, self.effect, self.advice = kind, effect, advice
