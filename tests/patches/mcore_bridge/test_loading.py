"""What the catalogue's rows cannot say of the patches on loading and exporting a checkpoint."""

import pytest
import safetensors.torch
import torch
from megatron.core import dist_checkpointing

from mcore_gradfix import apply, status
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.patching.context import stops
from mcore_gradfix.rigs import loading
from mcore_gradfix.rigs.bridge import build_model, shrunk_config
from tests.forked import save_checkpoints_from_a_fork

STRICT = {"strict": True}


def test_an_ernie_without_a_bias_is_right_and_gets_no_warning():
    run = loading.run(Layout(), STRICT, "ernie4_5_moe", zero="e_score_correction_bias")
    assert not run.wrong


def ernie_from_transformers(folder):
    Layout().initialize()
    config = loading.tiny("ernie4_5_moe")
    expected = loading.saved_by_transformers(config, folder)
    return config, loading.loaded(config, folder, Layout()), expected


def test_ernies_bias_is_exported_as_it_was_loaded(tmp_path):
    def work():
        _, model, _ = ernie_from_transformers(tmp_path)
        return dict(model.config.bridge.export_weights([model]))

    (exported,) = run_patched(work, 1, STRICT)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    names = [name for name in saved if "e_score_correction_bias" in name]
    assert names
    assert all(exported[name].equal(saved[name]) for name in names)


def test_ernies_bias_is_kept_in_megatrons_own_checkpoint(tmp_path):
    def work():
        config, model, expected = ernie_from_transformers(tmp_path)
        save_checkpoints_from_a_fork()
        (folder := tmp_path / "megatron").mkdir()
        dist_checkpointing.save({"model": model.sharded_state_dict()}, str(folder))
        resumed = build_model(config, Layout()).eval()
        saved = dist_checkpointing.load({"model": resumed.sharded_state_dict()}, str(folder))
        resumed.load_state_dict(saved["model"])
        return loading.logits_of(resumed), expected

    ((found, expected),) = run_patched(work, 1, STRICT)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_late_apply_still_gives_ernie_its_bias(tmp_path):
    def work():
        _, model, expected = ernie_from_transformers(tmp_path)
        apply(**STRICT)
        return loading.logits_of(model), expected

    ((found, expected),) = run_patched(work, 1, None)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_published", [False, True])
def test_a_late_apply_stops_only_if_the_experts_were_loaded_transposed(is_published, tmp_path):
    def work():
        Layout().initialize()
        expected = loading.saved_by_transformers(config := loading.tiny("qwen3_vl_moe"), tmp_path)
        if is_published:
            turn_the_experts(tmp_path)
        model = loading.loaded(config, tmp_path, Layout())
        apply()
        return [*stops], loading.logits_of(model).allclose(expected, 1e-4, 1e-4)

    assert run_patched(work, 1, None) == [
        ([] if is_published else ["experts_transposed"], is_published)
    ]


def turn_the_experts(folder):
    saved = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    turned = {name: t.mT.contiguous() for name, t in saved.items() if ".experts." in name}
    safetensors.torch.save_file(saved | turned, file)


@pytest.mark.parametrize("inner", [32, 16, 24], ids=["square_down", "square_up", "oblong"])
def test_experts_load_alike_either_way_round(inner, tmp_path):
    config = loading.tiny("qwen3_vl_moe")
    config = type(config).from_dict(config.to_dict() | {"name_or_path": config.name_or_path})
    config.text_config.update({"hidden_size": 32, "moe_intermediate_size": inner})

    def work():
        Layout().initialize()
        expected = loading.saved_by_transformers(config, tmp_path)
        as_saved = loading.logits_of(loading.loaded(config, tmp_path, Layout()))
        turn_the_experts(tmp_path)
        return expected, as_saved, loading.logits_of(loading.loaded(config, tmp_path, Layout()))

    ((expected, as_saved, as_published),) = run_patched(work, 1, STRICT)
    assert as_saved.equal(as_published)
    torch.testing.assert_close(as_saved, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")
@pytest.mark.parametrize("layout", [Layout(tp=2, sp=True), Layout(pp=2)], ids=str)
def test_nemotrons_dense_layers_are_exported_as_they_were_loaded(layout, tmp_path):
    pattern = {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
    config = shrunk_config("nemotron_h", layout, **pattern)
    run_patched(lambda: loading.saved_by_transformers(config, tmp_path), 1, None)

    def work():
        layout.initialize()
        model = loading.loaded(config, tmp_path, layout)
        assert status()["nemotron_dense_mlp"].notes
        return dict(model.config.bridge.export_weights([model]))

    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    dense = {name.split(".")[2] for name in saved if ".mixer.up_proj." in name}
    names = [name for name in saved if ".layers." in name and name.split(".")[2] in dense]
    assert names
    for exported in run_patched(work, 2, STRICT):
        assert all(exported[name].equal(saved[name]) for name in names)


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")
@pytest.mark.parametrize(("pattern", "stopped"), [("*-*-", ["nemotron_dense_mlp"]), ("M*M*", [])])
def test_a_late_apply_stops_a_nemotron_only_if_it_has_dense_layers(pattern, stopped, tmp_path):
    def work():
        Layout().initialize()
        config = loading.tiny("nemotron_h", hybrid_override_pattern=pattern, num_hidden_layers=4)
        loading.saved_by_transformers(config, tmp_path)
        model = loading.loaded(config, tmp_path, Layout())
        apply()
        return [*stops], model.training

    assert run_patched(work, 1, None) == [(stopped, False)]


@pytest.mark.full
def test_a_head_that_was_tied_before_a_late_apply_stops_the_job(tmp_path):
    def work():
        Layout().initialize()
        config = loading.tiny("qwen3_vl_moe")
        loading.saved_by_transformers(config, tmp_path)
        config.name_or_path = str(tmp_path)
        model = build_model(config, Layout())
        apply()
        return model.share_embeddings_and_output_weights, stops["head_tied_by_text"]

    ((is_tied, why),) = run_patched(work, 1, lambda: None)
    assert is_tied
    assert "came too late" in why
