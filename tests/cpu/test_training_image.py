"""The stack in a mock of an image whose GPU packages all raise if they are loaded."""

import json
import os
import sys

import pytest

from mcore_gradfix import cpu
from mcore_gradfix.cpu import te_release
from tests.support import run_python

MODULES = ("transformer_engine_torch", "flash_attn", "flash_attn_2_cuda", "flash_attn_interface")
MODULES += ("apex", "amp_C", "fused_weight_gradient_mlp_cuda", "fla", "causal_conv1d", "deep_ep")
STEP = """
import json, os
from mcore_gradfix import cpu
cpu.preload("transformer_engine.pytorch", "megatron.core.optimizer", "mcore_bridge.model")
from tests.cpu import models
import on_the_path

def work():
    plain = models.loss_and_gradients("qwen3_5")
    return models.largest_error(models.loss_and_gradients("qwen3_5", packed=True), plain)

print(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], models.on_ranks(1, work)]))
"""


def declare(folder, name, version):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def environment(folder, **variables):
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, **variables}


@pytest.mark.full
def test_a_step_loads_no_gpu_package_and_writes_nothing(tmp_path):
    for name in MODULES:
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was loaded')")
    (tmp_path / "on_the_path.py").touch()
    for name in ("transformer_engine_cu12", "transformer_engine_torch"):
        declare(tmp_path, name, te_release.installed())
    declare(tmp_path, "flash_attn", "2.8.1")
    declare(tmp_path, "flash_attn_3", "3.0.0")
    variables = environment(tmp_path, HOME=str(tmp_path), CUDA_VISIBLE_DEVICES="0,1")
    variables.pop("NVTE_PROJECT_BUILDING")
    before = set(tmp_path.rglob("*"))

    visible, error = json.loads(run_python(STEP, env=variables).stdout.splitlines()[-1])
    assert visible == ""
    assert error < 1e-4
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("release", "reason"), [("2.3.0", "compiled"), ("9.0.0", "a new check")])
def test_a_release_that_cannot_be_served_is_named(release, reason, tmp_path):
    declare(tmp_path, "transformer_engine", release)
    (tmp_path / "transformer_engine.py").write_text("assert False, 'a new check'")

    def preload_anew():
        """A fork that forgets the frameworks, since a new interpreter would import torch again."""
        for name in [*sys.modules]:
            if name.startswith(("transformer_engine", "megatron", "mcore_bridge")):
                del sys.modules[name]
        sys.path.insert(0, str(tmp_path))
        cpu.install.cache_clear()
        cpu.stack.install_what_is_there.cache_clear()
        with pytest.raises(RuntimeError) as raised:
            cpu.preload("transformer_engine.pytorch")
        return str(raised.value)

    (error,) = cpu.run_ranks(preload_anew, 1)
    assert f"cannot serve Transformer Engine {release}" in error
    assert reason in error


def test_a_kernel_called_in_an_unknown_way_names_the_release():
    import transformer_engine_torch as extension

    expected = f"Transformer Engine {te_release.installed()}: its call to rmsnorm_fwd"
    with pytest.raises(RuntimeError, match=expected):
        extension.rmsnorm_fwd(*range(20))
