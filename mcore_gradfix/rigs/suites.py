"""Groups of cases that can share a process, and their stacks. Reading this imports no framework."""

from dataclasses import dataclass

from .. import cpu, harness
from ..cpu.deepspeed import preload_deepspeed
from ..harness import MEGATRON, STACK, accelerator
from ..patching.introspection import module_exists

BASE = "bridge-1.6.5-mcore-0.16.1"


@dataclass(frozen=True)
class Suite:
    name: str
    stack_patterns: tuple[str, ...]
    """The pinned stacks that it is proven on. `A+B` is stack A with B ahead of it on the path."""
    packages: tuple[str, ...]
    """Those whose versions tell its stacks apart."""
    preload: tuple[str, ...]
    """For the CPU stack. DeepSpeed has an accelerator of its own, and needs none."""
    base: str = BASE
    """The stack on which its cases show their faults, unless they name another."""
    not_measured: str | None = None
    """Why the benchmark leaves it out."""

    def load(self, device: str = "cpu") -> None:
        """Import its frameworks, for good."""
        # Only a few of the cases on megatron-core need PEFT.
        modules = [name for name in self.preload if name != "peft" or module_exists(name)]
        if device != "cpu":
            accelerator.use(device, modules or ["deepspeed"])
        elif modules:
            cpu.preload(*modules)
        else:
            preload_deepspeed()


_BRIDGE_PACKAGES = ("mcore-bridge", "megatron-core")
_OLDER_TRANSFORMERS = "transformers-5.12.1"

BRIDGE = Suite("bridge", ("bridge-*",), _BRIDGE_PACKAGES, STACK)
# mcore-bridge cannot build Gemma 4 on the base stack's transformers.
GEMMA4 = Suite(
    "gemma4",
    (f"bridge-*+{_OLDER_TRANSFORMERS}",),
    _BRIDGE_PACKAGES,
    STACK,
    base=f"{BASE}+{_OLDER_TRANSFORMERS}",
)
# Apart from the bridge, since importing that rewrites parts of megatron-core.
CORE = Suite(
    "core",
    ("bridge-1.6.5-*", "mcore-*"),
    ("megatron-core",),
    (*MEGATRON, "peft"),
)
ENGINE = Suite("engine", (BASE, "te-*"), ("transformer-engine",), MEGATRON)
MEGATRON_BRIDGE = Suite(
    "megatron-bridge",
    ("megatron-bridge-*",),
    ("megatron-bridge", "megatron-core"),
    harness.MEGATRON_BRIDGE,
    base="megatron-bridge-0.6.2",
)
VERL = Suite(
    "verl",
    ("verl-*",),
    ("verl",),
    (*harness.MEGATRON_BRIDGE, "verl.models.mcore.model_forward"),
    base="verl-0.9.1",
)
DEEPSPEED = Suite("deepspeed", ("deepspeed-*",), ("deepspeed",), (), base="deepspeed-0.14.2")
SWIFT = Suite(
    "swift",
    ("swift-*",),
    ("ms-swift",),
    (*STACK, f"{__package__}.swift_trainers"),
    base="swift-4.6.0",
)
XTUNER = Suite(
    "xtuner",
    ("xtuner",),
    (),  # its tags all report one version
    (f"{__package__}.xtuner",),
    base="xtuner",
    not_measured="XTuner v1 is not on PyPI, so no stack can install it",
)
_ALL = (BRIDGE, GEMMA4, CORE, ENGINE, SWIFT, MEGATRON_BRIDGE, VERL, DEEPSPEED, XTUNER)
SUITES = {suite.name: suite for suite in _ALL}
