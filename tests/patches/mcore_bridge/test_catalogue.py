from mcore_gradfix.rigs.suites import BRIDGE
from tests.patches.contract import Contract
from tests.patches.regression import Regression


class TestCatalogue(Regression, Contract):
    suites = (BRIDGE,)
