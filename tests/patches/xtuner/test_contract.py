from rigs.stacks import BASE
from tests.patches import contract

from . import test_fp32_reduce as dense
from . import test_global_aux_loss as moe


class XTuner(contract.Contract):
    suite, stack = "xtuner", BASE


class TestXtunerFp32Reduce(XTuner):
    patch = "xtuner_fp32_reduce"

    def is_right(self, options):
        return not dense.wrong(dense.gradients(2, options))


class TestXtunerGlobalAuxLoss(XTuner):
    patch = "xtuner_global_aux_loss"

    def is_right(self, options):
        expected, found = (
            moe.router_gradient(moe.z_loss, world, False, patch)
            for world, patch in ((1, None), (2, options))
        )
        return bool((found - expected).norm() <= 1e-4 * expected.norm())
