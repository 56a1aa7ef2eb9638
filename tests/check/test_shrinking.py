"""A tiny model has every kind of layer that the real one has, and divides by the layout."""

import copy

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mcore_gradfix.check import CheckError, Layout
from mcore_gradfix.check.inputs.layout import validate_split
from mcore_gradfix.check.shrink.layers import shrink_layers
from mcore_gradfix.check.shrink.widths import shrink_widths
from mcore_gradfix.check.trainers.own_step.backends.mcore_bridge import architecture, model_types
from mcore_gradfix.check.trainers.own_step.options import ModelOptions
from mcore_gradfix.rigs.architectures import MODEL_TYPES, full_size_config

SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)
SIZES = st.sampled_from([1, 2, 3, 4, 8])


def tiny(model_type, folder, layout=None, **changes):
    config = full_size_config(model_type) | changes
    return architecture("", config, layout or Layout(tp=2), ModelOptions(), folder)


def kinds(text):
    return {
        (kind, layer < text["first_k_dense_replace"], layer + 1 in text["ple_layer_ids"])
        for layer, kind in enumerate(text["layer_types"])
    }


@SEEDED
@given(st.lists(st.sampled_from("abc"), min_size=3, max_size=90), st.data(), SIZES)
def test_every_kind_of_layer_is_kept(types, data, stages):
    real = {
        "num_hidden_layers": len(types),
        "layer_types": types,
        "first_k_dense_replace": data.draw(st.integers(0, len(types))),
        "ple_layer_ids": data.draw(st.lists(st.integers(1, len(types)), max_size=2)),
    }
    shrunk = real | shrink_layers(copy.deepcopy(real), stages)
    assert kinds(shrunk) == kinds(real)
    assert shrunk["num_hidden_layers"] % stages == 0
    assert shrunk["num_hidden_layers"] < max(len(kinds(real)), 2) + stages


@SEEDED
@given(SIZES, SIZES, SIZES, SIZES, st.sampled_from([1, 2, 24, 96]))
def test_widths_divide_and_shared_kv_heads_stay_shared(tp, cp, ep, etp, kv_heads):
    layout = Layout(tp=tp, cp=cp, ep=ep, etp=etp)
    real = {"num_hidden_layers": 2, "num_attention_heads": 96, "num_key_value_heads": kv_heads}
    widths = ("hidden_size", "vocab_size", "intermediate_size", "moe_intermediate_size")
    real |= dict.fromkeys((*widths, "num_experts", "linear_num_key_heads"), 576)
    try:
        validate_split(real, layout, ())
    except CheckError:
        assume(False)
    shrunk = real | shrink_widths(real, layout, coarse=False)
    validate_split(shrunk, layout, ())
    assert (shrunk["num_key_value_heads"] < tp) == (kv_heads < tp)
    assert shrunk["num_attention_heads"] % shrunk["num_key_value_heads"] == 0


def test_periodic_layers_keep_both_kinds(tmp_path):
    text = tiny("qwen3_next", tmp_path, Layout(pp=2, vpp=2)).hf_config
    assert text.layer_types == ["linear_attention", "full_attention"] * 4  # whole periods
    assert text.full_attention_interval == 2


def test_the_tiny_model_does_not_grow_with_the_real_one(tmp_path):
    sizes = {"hidden_size": 40960, "num_hidden_layers": 610, "n_routed_experts": 2560}
    large, usual = (tiny("deepseek_v3", tmp_path, **more) for more in (sizes, {}))
    assert large.hf_config.to_dict() == usual.hf_config.to_dict()
    assert ("hidden_size", 40960, 32) in {(c.field, c.real, c.tiny) for c in large.shrunk}


def test_the_sweep_has_a_config_for_every_architecture():
    assert not set(model_types()) - set(MODEL_TYPES)


@pytest.mark.parametrize("trusted", [False, True])
def test_remote_code_runs_only_when_asked_for(trusted, tmp_path):
    model, work, mark = tmp_path / "model", tmp_path / "work", tmp_path / "ran"
    model.mkdir(), work.mkdir()
    (model / "own.py").write_text(
        f"open({str(mark)!r}, 'w').close()\n"
        "from transformers import Qwen2Config\n"
        "class Own(Qwen2Config):\n"
        "    model_type = 'mimo'\n"
    )
    config = full_size_config("mimo") | {"auto_map": {"AutoConfig": "own.Own"}}
    options = ModelOptions(trust_remote_code=trusted)
    found = architecture(str(model), config, Layout(tp=2), options, work)
    assert mark.exists() == trusted == (type(found.hf_config).__name__ == "Own")
    assert any("remote code" in line for line in found.left_out) != trusted
