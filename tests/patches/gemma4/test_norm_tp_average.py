"""A suite of its own, since mcore-bridge cannot build Gemma 4 on the base stack's transformers."""

import pytest
from mcore_bridge.model.mm_gpts.gemma4 import Gemma4TextGPTModel

from mcore_gradfix.check import Layout, check_model
from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync
from tests.check.inputs import config_file, fixes

NAME = "gemma4_norm_tp_average"


def check(folder, layout):
    patches = {"only": [NAME, "grad_norm_shards"]}
    return check_model(config_file(folder, "gemma4"), layout, patches=patches)


@pytest.mark.parametrize("tp", [2, pytest.param(4, marks=pytest.mark.full)])
def test_the_norm_is_counted_tp_times_unless_patched(tp, tmp_path):
    report = check(tmp_path, Layout(tp, sp=True))
    (wrong,) = (row for row in report.gradients if not row.unpatched.ok)
    assert wrong.name == "per_layer_projection_norm.weight"
    assert wrong.unpatched.ratio == pytest.approx(tp, rel=1e-4)
    assert fixes(wrong) == {NAME: "counted TP times"}
    report.assert_ok()


def assert_gradients_right_and_unchanged(report):
    assert all(row.patched.ok and row.patched == row.unpatched for row in report.gradients)


def test_nothing_changes_without_sp(tmp_path):
    assert_gradients_right_and_unchanged(check(tmp_path, Layout(tp=2)))


def test_nothing_changes_once_upstream_sets_the_tag(tmp_path, monkeypatch):
    init = Gemma4TextGPTModel.__init__

    def fixed(model, *args, **kwargs):
        init(model, *args, **kwargs)
        set_sync(model.per_layer_projection_norm.weight, Sync.NONE)

    monkeypatch.setattr(Gemma4TextGPTModel, "__init__", fixed)
    assert_gradients_right_and_unchanged(check(tmp_path, Layout(tp=2, sp=True)))
