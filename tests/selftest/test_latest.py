"""What `make latest` says of a patch, from real runs of its case on the installed releases."""

import inspect
import textwrap

import pytest

from mcore_gradfix.patching import target
from mcore_gradfix.rigs import single_layers
from mcore_gradfix.rigs.catalogue import first_case
from mcore_gradfix.rigs.rewriting import replace
from mcore_gradfix.selftest import trial
from tests.forked import run_forked
from tools.latest import answer

QUICK = "label_smoothing_vocab"


@pytest.fixture(scope="module", autouse=True)
def the_stack_is_imported():
    first_case(QUICK).suite.load()


def said_of(*patches, first=lambda: None):
    def main():
        first()
        print(*answer([trial.tried(first_case(patch), 1e-4) for patch in patches]), sep=": ")

    return run_forked(main).splitlines()[-1]


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (QUICK, "still needed: 1 of 1"),
        ("mamba_packed_samples", "fixed upstream: right unpatched; the patch is "),
        ("mtp_repeated_z_loss", "cannot run: "),
    ],
)
def test_on_the_base_stack(patch, words):
    assert said_of(patch).startswith(words)


def test_a_case_that_cannot_run_keeps_the_fault_from_counting_as_fixed(monkeypatch):
    monkeypatch.setattr(single_layers, "own_shard", lambda _: 1 / 0)
    assert said_of("mamba_packed_samples", QUICK).startswith("cannot run: ZeroDivisionError")


def test_a_patch_that_no_longer_mends_its_fault(monkeypatch):
    monkeypatch.setattr(trial, "ALL_ON", {"skip": QUICK})
    assert said_of(QUICK).startswith(f"WRONG: {QUICK} with the patches on")


def test_a_release_that_has_renamed_the_parameter_that_the_patch_reads():
    def rename():
        where = "megatron.core.tensor_parallel.cross_entropy", "_VocabParallelCrossEntropy.forward"
        forward, made = target(*where), {}
        source = textwrap.dedent(inspect.getsource(forward))
        source = source.replace("label_smoothing", "share").replace(
            "ctx.share", "ctx.label_smoothing"
        )
        exec(source, forward.__globals__, made)
        replace(*where, made["forward"].__func__)

    assert said_of(QUICK, first=rename).startswith("unknown code: the fault shows; ")
