"""Cases on XTuner."""

from ..backports import xtuner as backports
from ..cases import Case, Gradients, Rig
from ..suites import XTUNER
from .common import DP2

CASES = (
    Case(
        "xtuner_fp32_reduce", "Dense Qwen3 with two norms in fp32, DP=2",
        Rig(XTUNER, "xtuner.run_dense"), DP2,
        Gradients("norm.weight", "*.q_norm.weight"),
        backport=backports.autograd_averages_fp32_parameters,
    ),
    Case(
        "xtuner_global_aux_loss", "A linear router's local loss, DP=2",
        Rig(XTUNER, "xtuner.run_aux_loss"), DP2, Gradients("*"),
        backport=backports.z_loss_has_no_local_form,
    ),
)  # fmt: skip
