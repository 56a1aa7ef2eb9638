"""The one table of suites: their tests, their stacks and their Python.

`make`, the tests, the benchmarks and the docs read it. It is installed, since the self-test needs
to know what each suite imports. Reading it imports no framework.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from .. import cpu, harness
from ..cpu.deepspeed import preload_deepspeed
from ..cpu.transformers import preload_transformers
from ..harness import MEGATRON, STACK, accelerator
from ..patching.introspection import module_exists

BASE = "bridge-1.6.5-mcore-0.16.1"

ON_PYTHON_3_12 = (
    *("*mcore-0.1[7-9].*", "*mcore-0.2*"),  # megatron-core needs it from 0.17 on
    *("megatron-bridge-*", "nvidia-*", "*verl-*"),
    *("swift-*", "llamafactory-*", "examples-*"),  # there torch goes with torchvision
)
"""Patterns of stacks. The others run on `python3`."""


@dataclass(frozen=True)
class Selection:
    """Tests that share a process, and the stacks that they run on.

    A stack is a file in `stacks/`, and `A+B` is stack A with B ahead of it on the path. If several
    of a suite's selections have a stack, the first one counts.
    """

    tests: str
    """Paths or patterns under `tests/`, in the order in which they run."""
    whole: Mapping[str, int] = field(default_factory=dict)
    """`make test` runs them here, but for those marked `full`. With the seconds that this takes,
    roughly, so that the longest can start first."""
    spot: Mapping[str, int] = field(default_factory=dict)
    """Here it runs only those that are marked `spot`, or marked for the stack."""
    matrix: tuple[str, ...] = ()
    """Patterns of further stacks. `make matrix` runs all of the tests on all three kinds."""
    without: str = ""
    """Paths in those folders that pytest collects only if they are named."""


@dataclass(frozen=True)
class Suite:
    name: str
    selections: tuple[Selection, ...] = field(compare=False)
    # The rest is for a suite that has cases in the catalogue.
    packages: tuple[str, ...] = ()
    """Those whose versions tell its stacks apart."""
    preload: tuple[str, ...] = ()
    """For the CPU stack. DeepSpeed has an accelerator of its own, and needs none."""
    is_on_megatron: bool = True
    """If not, its cases run without megatron-core and Transformer Engine."""
    base: str = BASE
    """The stack on which its cases show their faults, unless they name another."""
    latest: str | None = None
    """`make latest` puts the newest releases of its patches' packages ahead of this stack."""
    not_measured: str | None = None
    """Why the benchmarks, `make matrix` and `make latest` leave it out."""

    def load(self, device: str = "cpu") -> None:
        """Import its frameworks, for good."""
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
        modules = [m for m in self.preload if not m.startswith(_IF_THERE) or module_exists(m)]
        if device != "cpu":
            accelerator.use(device, modules or ["deepspeed"])
        elif not modules:
            preload_deepspeed()
        else:
            (cpu.preload if self.is_on_megatron else preload_transformers)(*modules)


_IF_THERE = ("peft", "trl", "transformers.models")
"""Only a few of a suite's cases need one of these."""
_WHOLE_MODELS = "cpu/test_against_transformers.py cpu/test_models.py"
_ON_DEEPSPEED = "record/test_deepspeed.py record/test_trainer.py"
_BRIDGE_PACKAGES = ("mcore-bridge", "megatron-core")
_NEWEST_BRIDGE = "bridge-1.8.0-mcore-0.21.0"
_BRIDGE_WITH_ITS_TRAINER = "megatron-bridge-0.[68].*+nvidia-training"
_OLDER_TRANSFORMERS = "transformers-5.12.1"

# fmt: off
MAIN = Suite("main", (
    Selection(
        "benchmarks check cpu docs packaging patching record selftest test_*.py",
        without=f"{_WHOLE_MODELS} {_ON_DEEPSPEED}", whole={BASE: 320},
    ),
))
BRIDGE = Suite("bridge", (
    Selection(
        f"patches/mcore_bridge patches/test_*.py {_WHOLE_MODELS}",
        whole={BASE: 180}, spot={"bridge-1.6.5-mcore-0.19.2": 50}, matrix=("bridge-1.6.5-*",),
    ),
    Selection(
        "matrix patches/mcore_bridge/test_catalogue.py",
        spot={_NEWEST_BRIDGE: 50}, matrix=("bridge-1.6.[34]-*",),
    ),
), _BRIDGE_PACKAGES, STACK, latest=_NEWEST_BRIDGE)
LAYOUTS = Suite("layouts", (
    Selection("matrix guard/matrix", whole={BASE: 75}),
    Selection("matrix", matrix=("bridge-1.6.5-*",)),
))
# mcore-bridge cannot build Gemma 4 on the base stack's transformers.
GEMMA4 = Suite("gemma4", (
    Selection("patches/gemma4", whole={f"{BASE}+{_OLDER_TRANSFORMERS}": 40}),
    Selection("", matrix=(f"bridge-*+{_OLDER_TRANSFORMERS}",)),  # for the benchmarks alone
), _BRIDGE_PACKAGES, STACK,
    base=f"{BASE}+{_OLDER_TRANSFORMERS}", latest=f"{_NEWEST_BRIDGE}+{_OLDER_TRANSFORMERS}",
)
# Apart from the bridge, since importing that rewrites parts of megatron-core.
CORE = Suite("core", (
    Selection(
        "patches/megatron_core frameworks/test_megatron.py guard", without="guard/matrix",
        whole={BASE: 270}, spot={"bridge-1.6.5-mcore-0.19.2": 60, "mcore-0.21.0": 120},
        matrix=("bridge-1.6.5-*", "mcore-*"),
    ),
), ("megatron-core",), (*MEGATRON, "peft"), latest="mcore-0.21.0")
# On the base stack, `main`, `bridge` and `core` have these tests.
ENGINE = Suite("engine", (
    Selection(
        "cpu/test_kernels.py cpu/test_attention.py cpu/test_models.py "
        "patches/megatron_core/test_catalogue.py patches/test_gathered_norm_grad.py",
        matrix=("te-*",),
    ),
), ("transformer-engine",), MEGATRON, latest=BASE)
PEFT = Suite("peft", (
    Selection(
        "patches/megatron_core/test_peft_megatron_lora.py",
        spot={"peft-0.22.0": 10}, matrix=("peft-*",),
    ),
))
CHECK = Suite("check", (
    Selection(
        "check/test_other_releases.py",
        spot={"check-bridge-1.3.0": 15}, matrix=("check-*", _NEWEST_BRIDGE),
    ),
))
SWIFT = Suite("swift", (
    Selection("ms_swift patches/ms_swift", whole={"swift-4.6.0": 85}),
    Selection(
        "ms_swift/test_check_command.py patches/ms_swift",
        matrix=("swift-4.4.0-bridge-1.6.3", "swift-4.6.0-mcore-0.19.2"),
    ),
    Selection("patches/ms_swift", spot={"swift-4.5.2": 25}, matrix=("swift-*",)),
), ("ms-swift",), (*STACK, f"{__package__}.swift_trainers"),
    base="swift-4.6.0", latest="swift-4.6.0-mcore-0.19.2",
)
MEGATRON_BRIDGE = Suite("megatron-bridge", (
    Selection(
        "patches/megatron_bridge",
        whole={"megatron-bridge-0.6.2": 70}, matrix=("megatron-bridge-*",),
    ),
    Selection("patches/megatron_bridge/test_catalogue.py", matrix=(_BRIDGE_WITH_ITS_TRAINER,)),
), ("megatron-bridge", "megatron-core"), harness.MEGATRON_BRIDGE,
    base="megatron-bridge-0.6.2", latest="megatron-bridge-0.8.0",
)
VERL = Suite("verl", (
    Selection("patches/verl verl", matrix=("verl-*",)),
    Selection("patches/verl/test_catalogue.py", matrix=("verl-0.9.1+older-verl-0.8.0",)),
), ("verl",), (*harness.MEGATRON_BRIDGE, "verl.models.mcore.model_forward"),
    base="verl-0.9.1", latest="verl-0.9.1",
)
DEEPSPEED = Suite("deepspeed", (
    # On these, tests that take an unpatched ordinary job to be right cannot pass.
    Selection(
        "patches/deepspeed/test_catalogue.py patches/deepspeed/test_every_setting.py "
        "patches/deepspeed/test_running_jobs.py patches/deepspeed/test_stops.py "
        "patches/deepspeed/test_fixes_in_other_words.py patches/deepspeed/test_updates.py "
        "guard/test_deepspeed.py check/test_deepspeed.py",
        spot={"deepspeed-0.17.6": 45, "deepspeed-0.18.5": 35}, matrix=("deepspeed-0.1[78].*",),
    ),
    Selection(
        f"patches/deepspeed frameworks/test_deepspeed.py {_ON_DEEPSPEED} "
        "cpu/test_run_on_cpu.py benchmarks/test_generated.py check/test_deepspeed_updates.py",
        whole={"deepspeed-0.14.2": 95}, spot={"deepspeed-0.20.4": 95}, matrix=("deepspeed-*",),
    ),
), ("deepspeed",), is_on_megatron=False, base="deepspeed-0.14.2", latest="deepspeed-0.20.4")
_MODELS = (
    "bert", "clip", "gemma3n", "glm4_moe", "llama", "llava", "qwen3", "qwen3_moe", "qwen3_vl", "t5",
)
TRAINER = Suite("trainer", (
    Selection(
        "patches/transformers", whole={"trainer-5.27.1": 90},
        spot={"trainer-5.12.1": 15, "trainer-5.3.0": 15}, matrix=("trainer-*",),
    ),
), ("transformers", "trl"), (
    "transformers.trainer", f"{__package__}.trainer", "peft",
    *(f"transformers.models.{each}.modeling_{each}" for each in _MODELS),
    "trl.trainer.sft_trainer", "trl.experimental.gkd.gkd_trainer", "trl.trainer.gkd_trainer",
    "trl.experimental.online_dpo.online_dpo_trainer", "trl.trainer.online_dpo_trainer",
), is_on_megatron=False, base="trainer-5.27.1", latest="trainer-5.27.1")
SCRIPTS = Suite("scripts", (
    Selection(
        "scripts/test_check.py scripts/test_isolation.py scripts/test_trl.py "
        "scripts/test_deepspeed.py",
        whole={"trainer-5.27.1+deepspeed-0.20.4": 50},
    ),
    Selection("scripts/test_check.py", matrix=("trainer-4.*", "trainer-5.12.1")),
    Selection("scripts/test_llamafactory.py", matrix=("llamafactory-*",)),
    Selection("scripts/test_swift_sft.py", matrix=("swift-4.6.0",)),
))
MEGATRON_LM = Suite("megatron-lm", (
    Selection(
        "megatron_lm/test_check.py", whole={"mcore-0.21.0": 30},
        matrix=("bridge-1.6.5-mcore-0.1[7-9].*", "mcore-*"),
    ),
    Selection("megatron_lm/test_bridge.py", matrix=(_BRIDGE_WITH_ITS_TRAINER,)),
))
# It lists no package, since all of its tags report one version.
XTUNER = Suite("xtuner", (
    Selection("patches/xtuner", matrix=("xtuner",)),
), preload=(f"{__package__}.xtuner",),
    base="xtuner", not_measured="XTuner v1 is not on PyPI, so no stack can install it",
)
# fmt: on

SUITES = {suite.name: suite for suite in [*globals().values()] if isinstance(suite, Suite)}
