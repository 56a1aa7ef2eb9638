"""With LoRA: in full fine-tuning the layer changes a view in place, which autograd refuses."""

import pytest

from mcore_gradfix.check import Layout, check_model
from tests.check.inputs import config_file, fixes

NAME = "bailing_cp_attention"


def check(folder, layout, **options):
    path = config_file(folder, "bailing_hybrid")
    no_losses = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    return check_model(path, layout, lora=True, config=no_losses, patches={"only": NAME}, **options)


@pytest.mark.full
def test_padded_batches_give_another_loss_unless_patched(tmp_path):
    report = check(tmp_path, Layout(cp=2), packed=False)
    assert fixes(report.loss) == {NAME: "forward differs"}
    report.assert_ok()


@pytest.mark.full
@pytest.mark.parametrize("cp", [2, 4])
def test_packed_batches_overrun_the_kernel_unless_patched(cp, tmp_path):
    report = check(tmp_path, Layout(cp=cp))
    assert "cu_seqlens" in report.crash.message
    assert report.crash.fixed_by == (NAME,)
    report.assert_ok()


@pytest.mark.full
def test_nothing_changes_without_cp(tmp_path):
    assert all(row.patched == row.unpatched for row in check(tmp_path, Layout(dp=2)).rows)
