"""No patch makes the host wait for the device in a step."""

import pytest

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs import qsa
from mcore_gradfix.rigs.bridge import shrunk_job
from mcore_gradfix.rigs.tiny import tiny_config
from tests.patches.host_syncs import counting_syncs
from tests.patches.runs import one_rank

CP2 = Layout(cp=2)


def syncs_in_the_second_step(job, patch):
    weights = one_rank(job).weights

    def work():
        mcore_gradfix.apply(strict=True)
        trainer = Trainer(job, CP2, weights)
        trainer.step()
        with counting_syncs() as syncs:
            trainer.step()
        return syncs, bool(mcore_gradfix.status()[patch].notes)

    return run_ranks(work, 2)


@pytest.mark.full
def test_bailing_adds_none():
    job = shrunk_job("bailing_hybrid", CP2, lora=True)
    assert syncs_in_the_second_step(job, "bailing_cp_attention") == [({}, True)] * 2


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_mtp_adds_none(packed):
    job = language_model_job(
        tiny_config("qwen3_vl"), batches=Batches(128, packed, CP2), mtp_num_layers=2
    )
    assert syncs_in_the_second_step(job, "mtp_cp_positions") == [({}, True)] * 2


def test_sparse_attention_adds_none():
    def work():
        mcore_gradfix.apply(strict=True)
        with counting_syncs() as syncs:
            qsa.output_and_grads(qsa.bridge_layer(qsa.OFF_THE_GRID), qsa.OFF_THE_GRID)
        return syncs, bool(mcore_gradfix.status()["qsa_packed_blocks"].notes)

    assert run_ranks(work, 1) == [({}, True)]
