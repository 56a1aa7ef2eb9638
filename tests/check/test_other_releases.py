"""`check` on releases that no other suite has."""

import pytest

from mcore_gradfix.check import CheckError, Layout, check_model

from .inputs import config_file, fixes, row
from .published import published


@pytest.mark.stack("check-bridge-1.3.0")
def test_an_mcore_bridge_that_cannot_leave_towers_out(tmp_path):
    report = check_model(config_file(tmp_path, "qwen3_5"), Layout(tp=2, sp=True))
    assert report.ok and row(report, "in_proj.layer_norm_weight")
    assert fixes(report.grad_norm) == {"grad_norm_shards": "leaves shards out"}


@pytest.mark.stack("check-bridge-1.6.2")
def test_releases_that_do_not_go_together_are_named(tmp_path):
    cause = r"mcore-bridge 1\.6\.2 imports megatron\S+, which megatron-core 0\.16\.1 lacks"
    with pytest.raises(CheckError, match=cause):
        check_model(config_file(tmp_path), Layout(tp=2))


@pytest.mark.stack("bridge-1.8.0-mcore-0.21.0")
def test_deepseek_v4_flash(tmp_path):
    report = check_model(published(tmp_path, "DeepSeek-V4-Flash"), Layout(ep=2, dp=2))
    assert report.ok and any("compressor" in found.name for found in report.gradients)
    assert any("packed batches" in line for line in report.left_out)
