from mcore_gradfix.rigs.suites import MEGATRON_BRIDGE
from tests.patches.contract import Contract
from tests.patches.regression import Regression


class TestCatalogue(Regression, Contract):
    suites = (MEGATRON_BRIDGE,)
