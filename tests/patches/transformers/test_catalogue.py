from mcore_gradfix.rigs.suites import TRAINER
from tests.patches.contract import Contract
from tests.patches.regression import Regression


class TestCatalogue(Regression, Contract):
    suites = (TRAINER,)
