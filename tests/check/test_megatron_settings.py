"""Which trainer a script is given to, and how Megatron's own settings are shrunk."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from mcore_gradfix.check import Layout
from mcore_gradfix.check.shrink.megatron_layers import shrink_layers, virtual_stages
from mcore_gradfix.check.trainers import order_for

PP2 = {"pipeline_model_parallel_size": 2}


@pytest.mark.parametrize(
    ("files", "words", "trainer"),
    [
        ({"a.py": "from megatron.training import pretrain"}, "a.py", "megatron_lm"),
        ({"a.py": "from megatron import training"}, "a.py", "megatron_lm"),
        ({"a.py": "import b", "b.py": "import megatron.bridge.recipes"}, "a.py", "megatron_bridge"),
        (
            {"p/__main__.py": "from .q import r", "p/q.py": "def r(): import megatron.training"},
            "-m p",
            "megatron_lm",
        ),
        ({"a.py": ""}, "a.py --micro-batch-size 1 --max-position-embeddings=8", "megatron_lm"),
        ({"a.py": "import accelerate, megatron.core"}, "a.py", "transformers"),
        ({"a.py": "not Python"}, "a.py", "transformers"),
    ],
)
def test_a_script_goes_to_the_trainer_that_it_imports(files, words, trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    order = order_for(["torchrun", "--nproc-per-node", "2", *words.split()], {})
    assert f".{trainer}" in f"{order.planner} {order.arguments[-1]}"


def test_a_checkout_is_ahead_of_the_installed_package(tmp_path):
    (script := tmp_path / "pretrain_gpt.py").write_text("import megatron.training")
    order = order_for(["PYTHONPATH=/fork", "torchrun", str(script)], {})
    assert order.path == [str(tmp_path), "/fork"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    experts=st.lists(st.integers(0, 1), min_size=12, max_size=12),
    window=st.integers(2, 6),
    pp=st.integers(1, 3),
    vpp=st.integers(1, 2),
    edges=st.booleans(),
)
def test_each_kind_of_layer_is_kept_and_the_stages_divide_them(experts, window, pp, vpp, edges):
    real = {"num_layers": 12, "moe_layer_freq": experts, "window_attn_skip_freq": window}
    real |= {"account_for_loss_in_pipeline_split": edges}
    layout = Layout(pp=pp, vpp=vpp if pp > 1 else 1)
    new, alone = (shrink_layers(real, layout, is_split) for is_split in (True, False))
    kinds = {(kind, int((n + 1) % window != 0)) for n, kind in enumerate(experts)}
    assert {*zip(new["moe_layer_freq"], new["window_attn_skip_freq"], strict=True)} == kinds
    assert (new["num_layers"] + (edges and pp > 1)) % (layout.pp * layout.vpp) == 0
    assert all(new[name] == alone[name] for name in real if not name.startswith("account"))


@pytest.mark.parametrize(
    ("stages", "vpp"), [("Et*3|(tt|)*2t*3mL", 2), ("Et*5|t*5,m,L", 1), ([["mtp"], ["loss"]], 1)]
)
def test_a_list_of_stages_is_one_that_megatron_takes(stages, vpp):
    real = {**PP2, "num_layers": 10, "mtp_num_layers": 1, "pipeline_model_parallel_layout": stages}
    assert virtual_stages(real) == vpp
    new = shrink_layers(real, Layout(pp=2, vpp=vpp), True)
    taken = PipelineParallelLayerLayout(new["pipeline_model_parallel_layout"], 2)
    taken.validate_layer_layout(new["num_layers"], 1)
    assert taken.virtual_pipeline_model_parallel_size == vpp


def test_a_hybrid_pattern_keeps_its_letters_its_stages_and_its_mtp():
    real = {**PP2, "hybrid_layer_pattern": "M-M-|M*ME/*E/*E/*E"}
    on_stages, alone = (shrink_layers(real, Layout(pp=2), each) for each in (True, False))
    assert on_stages["hybrid_layer_pattern"] == "M-|*E/*E/*E"
    assert alone["hybrid_layer_pattern"] == "M-*E/*E/*E"
