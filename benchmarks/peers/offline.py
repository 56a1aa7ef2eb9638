"""`check`, which runs before a job and is given only its architecture, layout and patches."""

import tempfile

from mcore_gradfix.check import Report, check_model
from mcore_gradfix.rigs.models import ALL_MODELS

from .cases import Case
from .jobs import TIMEOUT
from .outcome import Outcome, timed


def run_check(case: Case) -> Outcome:
    """The patch is off in its one-rank run too, as it would be for a fault that nobody knows."""
    setup, model = case.setup, ALL_MODELS[case.setup.model]

    def check() -> Report:
        return check_model(
            folder,
            setup.layout,
            lora=setup.lora,
            packed=setup.packed,
            bf16=setup.bf16_with_dropout,
            distributed_optimizer=setup.distributed_optimizer,
            config=model.config,
            patches={"skip": case.skip},
            timeout=TIMEOUT,
        )

    with tempfile.TemporaryDirectory() as folder:
        model.hf_config().save_pretrained(folder)
        report, seconds = timed(check)
    diagnoses = {str(row.patched.diagnosis) for row in report.wrong_rows("patched") if row.patched}
    return Outcome(sorted(diagnoses), seconds)
