"""What the catalogue's rows cannot say of the patches on loading and exporting a checkpoint."""

import pytest
import safetensors.torch
import torch

from mcore_gradfix import status
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs import loading
from mcore_gradfix.rigs.bridge import shrunk_config

STRICT = {"strict": True}


def test_an_ernie_without_a_bias_is_right_and_gets_no_warning():
    run = loading.run(Layout(), STRICT, "ernie4_5_moe", zero="e_score_correction_bias")
    assert not run.wrong


@pytest.mark.parametrize("inner", [32, 16, 24], ids=["square_down", "square_up", "oblong"])
def test_experts_load_alike_either_way_round(inner, tmp_path):
    config = loading.tiny("qwen3_vl_moe")
    config = type(config).from_dict(config.to_dict() | {"name_or_path": config.name_or_path})
    config.text_config.update({"hidden_size": 32, "moe_intermediate_size": inner})

    def work():
        Layout().initialize()
        expected = loading.saved_by_transformers(config, tmp_path)
        as_saved = loading.logits_of(loading.loaded(config, tmp_path, Layout()))
        saved = safetensors.torch.load((file := tmp_path / "model.safetensors").read_bytes())
        turned = {name: t.mT.contiguous() for name, t in saved.items() if ".experts." in name}
        safetensors.torch.save_file(saved | turned, file)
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
