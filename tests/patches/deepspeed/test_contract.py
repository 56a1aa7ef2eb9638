from tests.patches import contract
from tests.patches.backports import edit

ENGINE, NEWEST = "deepspeed.runtime.engine", "deepspeed-0.20.3"


class DeepSpeed(contract.Contract):
    suite, stack = "deepspeed", "deepspeed-0.14.2"


class TestSparsePredivide(DeepSpeed):
    patch, state_with_the_fix = "sparse_predivide", "not_needed"

    def backport(self):
        edit(*self.targets[0], {"self.gradient_predivide_factor()": "1.0"})


class TestUlyssesZero0Scale(DeepSpeed):
    patch, fixed_on, state_with_the_fix = "ulysses_zero0_scale", NEWEST, "not_needed"
    reads = ((ENGINE, "DeepSpeedEngine._reduce_non_expert_gradients"),)


class TestUlyssesZero3Group(DeepSpeed):
    patch = "ulysses_zero3_group"


class TestUlyssesZero3Scale(DeepSpeed):
    patch, fixed_on, state_with_the_fix = "ulysses_zero3_scale", NEWEST, "not_needed"
