"""`check`, which runs before a job and is given only its architecture, layout and patches."""

import tempfile

from mcore_gradfix.check import Report, check_model
from rigs.tiny import tiny_config

from .cases import Case
from .jobs import TIMEOUT
from .outcome import Outcome, timed


def run_check(case: Case) -> Outcome:
    """The patch is off in its one-rank run too, as it would be for a fault that nobody knows."""
    setup = case.setup

    def check() -> Report:
        return check_model(
            folder,
            setup.layout,
            lora=setup.lora,
            packed=setup.packed,
            bf16=setup.bf16_with_dropout,
            distributed_optimizer=setup.distributed_optimizer,
            config=setup.config,
            patches={"skip": case.skip},
            timeout=TIMEOUT,
        )

    with tempfile.TemporaryDirectory() as folder:
        tiny_config(setup.model_type).save_pretrained(folder)
        report, seconds = timed(check)
    diagnoses = {str(row.patched.diagnosis) for row in report.wrong_rows("patched") if row.patched}
    return Outcome(sorted(diagnoses), seconds)
