"""From a user's config to the job that is run, before anything slow is imported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...harness.layout import Layout
from ...patching.introspection import installed_version
from ..configs.source import base_model_of, read_config
from ..configs.validation import validate_file
from ..errors import CheckError
from ..report import Change
from .config import TinyConfig
from .job import TINY_QWEN3, Job
from .options import DRIVERS, DeepSpeedOptions
from .sources import Source


@dataclass(frozen=True)
class Plan:
    name: str
    job: Job
    model: dict[str, Any] | None
    """The user's `config.json`, which is still to be shrunk."""
    threshold: float | None
    """The config's, for clipping. `None` leaves it to the release."""
    changed: Sequence[Change]
    left_out: Sequence[str]
    not_run: Sequence[str]

    @property
    def stack(self) -> tuple[str, ...]:
        """What is imported once, before the ranks are forked."""
        drivers = {"trainer": ["transformers.trainer"], "accelerate": ["accelerate"]}
        models = ["transformers.modeling_utils"] * bool(self.model or self.job.architecture)
        return ("deepspeed", *drivers.get(self.job.driver, []), *models)


def plan(source: Source, model: str | None, options: DeepSpeedOptions) -> Plan:
    config = TinyConfig(source, options.config)
    driver = options.driver or source.driver or _likely_driver(config)
    if driver not in DRIVERS:
        raise CheckError(f"the driver must be one of {', '.join(DRIVERS)}, not {driver!r:.60}")
    if type(options.ep) is not int or options.ep < 1:
        raise CheckError(f"EP must be a whole number above 0, not {options.ep!r}")
    tp = int(config.get("tensor_parallel.autotp_size") or 1)
    layout = Layout(tp, dp=2, ep=min(options.ep, 2), pp=2 if driver == "pipeline" else 1)
    given = {
        "MODEL or AutoTP": model or tp > 1,
        "the pipeline engine": layout.pp > 1,
        "--ep or --unused-parameters": layout.ep > 1 or options.unused_parameters,
    }
    if len(clash := [name for name, is_given in given.items() if is_given]) > 1:
        raise CheckError(f"{' and '.join(clash)} each need a model of their own: check them apart")
    file = read_config(base_model_of(model)) if model else None
    if file is not None:
        validate_file(file)
    job = Job(
        config=config.passed_on,
        driver=driver,
        micro_batches=config.micro_batches,
        layout=layout,
        traits=frozenset({"logits", *["unused"] * options.unused_parameters}),
        architecture=TINY_QWEN3 if tp > 1 else None,
        fused=config.is_fused,
    )
    unused = ["parameters that some micro-batches do not use"] * (not options.unused_parameters)
    name = f"{model} with {source.name}" if model else source.name
    threshold = config.get("gradient_clipping")
    left_out = [*config.left_out, *unused]
    return Plan(name, job, file, threshold, config.changed, left_out, config.not_run)


def _likely_driver(config: TinyConfig) -> str:
    """DeepSpeed itself cannot read `"auto"`."""
    has_trainer = all(map(installed_version, ("transformers", "accelerate")))
    return "loop" if not config.has_autos else "trainer" if has_trainer else "prescaled"
