"""A Megatron step as a training job takes it."""

from mcore_gradfix.harness.trainer import Trainer


class Stepper(Trainer):
    def train(self) -> None:
        """`step`, without the copies of the gradients that a check needs."""
        self.forward_backward()
        self.optimizer.step()
