from mcore_gradfix.rigs.suites import XTUNER
from tests.patches.contract import Contract
from tests.patches.regression import Regression


class TestCatalogue(Regression, Contract):
    suites = (XTUNER,)
