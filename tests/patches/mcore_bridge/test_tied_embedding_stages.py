"""LoRA with a tied embedding in `modules_to_save`, under pipeline parallelism."""

import functools

import pytest

from mcore_gradfix.check import Layout, check_model, runs
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.rigs.tiny import tiny_config
from tests.check.inputs import config_file
from tests.patches.runs import full, patched, unpatched

NAME, PP2 = "tied_embedding_stages", Layout(pp=2)


@functools.cache
def job(*saved, tied=True, **config):
    hf_config = tiny_config("qwen3", tie_word_embeddings=tied, num_hidden_layers=4)
    return language_model_job(hf_config, lora=True, modules_to_save=saved, **config)


@pytest.mark.parametrize(
    "layout", [PP2, full(Layout(2, sp=True, pp=2)), Layout(pp=2, vpp=2), Layout(pp=4)], ids=str
)
def test_a_saved_embedding_gets_the_gradient_of_both_its_uses(layout):
    found = patched(job("word_embeddings"), layout, guard="raise")
    assert not (found.wrong or found.comparison.grad_norm.is_off)
    for end in (found.steps[0], found.steps[-1]):
        assert any("word_embeddings.modules_to_save" in name for name in end.grads)


def test_a_saved_output_layer_trains_nothing_as_on_one_rank():
    found = patched(job("output_layer"), PP2)
    assert not (found.wrong or found.comparison.grad_norm.is_off)


@pytest.mark.full
@pytest.mark.parametrize(
    "sound",
    [
        job("word_embeddings", "output_layer"),
        job(),
        job("word_embeddings", tied=False),
        job("word_embeddings", mtp_num_layers=1),
    ],
    ids=["both saved", "neither", "untied", "MTP"],
)
def test_jobs_that_ran_compute_what_they_did(sound):
    found = patched(sound, PP2, only=NAME)
    assert not found.wrong
    assert found.is_identical_to(unpatched(sound, PP2), norm=True)


@pytest.mark.full
def test_check_names_the_hang_and_the_patch_that_ends_it(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_IDLE_SECONDS", 2)
    path = config_file(tmp_path, tie_word_embeddings=True)
    report = check_model(path, PP2, lora=True, modules_to_save=["word_embeddings"])
    assert "hang" in report.crash.message
    assert "rank 0 in _allreduce_embedding_grad" in report.crash.message
    assert report.crash.fixed_by == (NAME,)
    report.assert_ok()
