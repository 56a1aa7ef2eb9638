import pytest

from mcore_gradfix.rigs.cases import Norm

# Few jobs have their faults. `make test` shows each off and on, and `make matrix` does the rest.
_RARE = (
    *("autocast_clip_norm", "backward_prologue", "bf16_uneven_norm", "loss_scale_growth"),
    *("moe_contiguous", "moe_second_reduction", "moe_zero_scale", "pipeline_fp32_norm"),
    *("zero0_fused_step", "zero1_fp32_sum", "zero1_overlap_unused", "gas_direct_backward"),
    *("zero_uneven_parameters", "muon_autotp", "muon_loss_scale", "muon_old_releases"),
    "zero3_fetch_padding",
)


def pytest_itemcollected(item):
    rows = item.callspec.params if hasattr(item, "callspec") else {}
    if item.name.startswith("test_diff_") and isinstance(getattr(rows["case"], "wrong", 0), Norm):
        # These rigs are replayed from their gradients, so a recording has no norm to judge.
        item.add_marker(pytest.mark.stack(), append=False)
    if any(getattr(rows.get(name), "patch", None) in _RARE for name in ("first", "fixed")):
        item.add_marker(pytest.mark.full)
