import pytest

pytest.register_assert_rewrite("tests.patches.contract", "tests.patches.regression")
