from mcore_gradfix.rigs.ulysses import UlyssesJob as Job
from tests.patches.ratios import scaled_by

from .support import STRICT, parametrize

NAME = "sparse_predivide"
BY_4 = {"gradient_predivide_factor": 4.0}


@parametrize(["dp2"], dp2=Job(dp=2, sparse=True, config=BY_4), sp2=Job(2, sparse=True, config=BY_4))
def test_a_sparse_gradient_is_multiplied_by_the_factor_until_patched(job):
    assert scaled_by(job.run(), 4) == {"embedding.weight"}
    after = job.run(STRICT)
    assert not after.wrong
    assert after.status[NAME].changes == (
        "1 parameter with sparse gradients reduced without the predivide factor (removed x4)",
    )


@parametrize(
    no_factor=Job(dp=2, sparse=True),
    prescale=Job(dp=2, sparse=True, config={**BY_4, "prescale_gradients": True}),
    dense=Job(dp=2, config=BY_4),
)
def test_jobs_that_were_right_are_unchanged(job):
    after = job.run(STRICT)
    assert not after.wrong
    assert after.is_identical_to(job.run())
    assert not after.status[NAME].changes
