"""What the catalogue's rows cannot say of a new adapter, its options and a new head."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import transformers

from mcore_gradfix import apply
from mcore_gradfix.harness.language_model import add_lora
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.patching.context import stops
from mcore_gradfix.rigs.bridge import build_model
from mcore_gradfix.rigs.loading import TOKENS
from mcore_gradfix.rigs.new_weights import CLASSIFIER, new_adapter, new_head
from mcore_gradfix.rigs.tiny import tiny_config
from tests.patches.failures import stops_with


def on_one_rank(work):
    return run_patched(lambda: (Layout().initialize(), work())[1], 1, {"strict": True})[0]


def flat(weights):
    return torch.cat([weight.flatten() for weight in weights.values()])


@pytest.mark.parametrize("draw", [new_adapter, new_head])
def test_another_seed_gives_other_weights(draw):
    first, again, other = on_one_rank(lambda: [flat(draw(Layout(), seed)) for seed in (1, 1, 2)])
    assert first.equal(again) and not (first == other).any()


def test_the_distributions_are_those_of_peft_and_of_the_config():
    uniform, gaussian, head = on_one_rank(
        lambda: (
            new_adapter(Layout()),
            new_adapter(Layout(), init_lora_weights="gaussian"),
            new_head(Layout(), labels=64),
        )
    )
    in_units = flat({name: w * w.shape[1] ** 0.5 for name, w in uniform.items()})
    assert 0.99 < in_units.abs().max() <= 1
    assert len({weight[0, 0].item() for weight in uniform.values()}) == len(uniform)
    assert float(flat(gaussian).std()) == pytest.approx(1 / 8, rel=0.05)
    assert float(flat(head).std()) == pytest.approx(0.02, rel=0.05)


def test_each_option_reaches_the_layer():
    def settings():
        model = build_model(tiny_config("qwen3"), Layout())
        add_lora(model, ["linear_proj"], lora_dropout=0.25, lora_bias=True, init_lora_weights=False)
        layer = model.decoder.layers[0].self_attention.linear_proj
        second = layer.lora_B["default"]
        return layer.lora_dropout["default"].p, second.bias.numel() > 0, bool(second.weight.any())

    assert on_one_rank(settings) == (0.25, True, True)


@pytest.mark.parametrize(
    ("layout", "options", "stopped"),
    [
        (Layout(), {"lora_dropout": 0.25}, []),
        (Layout(), {"use_rslora": True}, ["lora_options"]),
        (Layout(2, sp=True), {}, ["lora_seed"]),
    ],
    ids=["dropout", "rsLoRA", "a shard's scale"],
)
def test_a_late_apply_stops_only_an_adapter_that_is_beyond_mending(layout, options, stopped):
    def work():
        layout.initialize()
        model = add_lora(build_model(tiny_config("qwen3"), layout), ["linear_proj"], **options)
        apply()
        model(TOKENS, torch.arange(TOKENS.shape[1])[None], None)
        dropout = model.decoder.layers[0].self_attention.linear_proj.lora_dropout["default"]
        return [*stops], getattr(dropout, "p", None)

    for found in run_patched(work, layout.world_size, None):
        assert found == (stopped, options.get("lora_dropout"))


@pytest.mark.parametrize("has_head", [False, True])
def test_a_late_apply_stops_only_a_head_that_no_checkpoint_has_filled(has_head, tmp_path):
    def work():
        Layout().initialize()
        config = tiny_config("qwen3", num_labels=2)
        kind = "SequenceClassification" if has_head else "CausalLM"
        getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(tmp_path)
        model = build_model(config, Layout(), num_labels=2, **CLASSIFIER)
        model.config.bridge.load_weights([model], str(tmp_path))
        apply()
        job = Job(lambda _: model, lambda m, _: m(TOKENS, TOKENS - TOKENS.min(), None).flatten())
        with mock.patch("mcore_gradfix.harness.trainer.load_shards"):
            return Trainer(job, Layout(), {}).step().loss

    with contextlib.nullcontext() if has_head else stops_with("score_head_init", "never init"):
        assert math.isfinite(*run_patched(work, 1, None))
