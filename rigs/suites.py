"""Groups of cases that can share a process, and their stacks. Reading this imports no framework."""

from dataclasses import dataclass

from mcore_gradfix import cpu, harness
from mcore_gradfix.cpu.deepspeed import preload_deepspeed
from mcore_gradfix.harness import MEGATRON, STACK

from .stacks import BASE, starting_with


@dataclass(frozen=True)
class Suite:
    name: str
    stacks: tuple[str, ...]
    """`A+B` is stack A with B ahead of it on the path."""
    packages: tuple[str, ...]
    """Those whose versions tell its stacks apart."""
    preload: tuple[str, ...]
    """For the CPU stack. DeepSpeed has an accelerator of its own, and needs none."""
    base: str = BASE
    """The stack on which its cases show their faults, unless they name another."""
    not_measured: str | None = None
    """Why the benchmark leaves it out."""

    def load(self) -> None:
        """Import its frameworks, for good."""
        if self.preload:
            cpu.preload(*self.preload)
        else:
            preload_deepspeed()


_BRIDGE_STACKS, _BRIDGE_PACKAGES = starting_with("bridge-"), ("mcore-bridge", "megatron-core")
_OLDER_TRANSFORMERS = "transformers-5.12.1"

BRIDGE = Suite("bridge", (*_BRIDGE_STACKS,), _BRIDGE_PACKAGES, STACK)
# mcore-bridge cannot build Gemma 4 on the base stack's transformers.
GEMMA4 = Suite(
    "gemma4",
    tuple(f"{stack}+{_OLDER_TRANSFORMERS}" for stack in _BRIDGE_STACKS),
    _BRIDGE_PACKAGES,
    STACK,
    base=f"{BASE}+{_OLDER_TRANSFORMERS}",
)
# Apart from the bridge, since importing that rewrites parts of megatron-core.
CORE = Suite(
    "core",
    (*starting_with("bridge-1.6.5-"), *starting_with("mcore-")),
    ("megatron-core",),
    (*MEGATRON, "peft"),
)
ENGINE = Suite("engine", (BASE, *starting_with("te-")), ("transformer-engine",), MEGATRON)
MEGATRON_BRIDGE = Suite(
    "megatron-bridge",
    (*starting_with("megatron-bridge-"),),
    ("megatron-bridge", "megatron-core"),
    harness.MEGATRON_BRIDGE,
    base="megatron-bridge-0.6.2",
)
VERL = Suite(
    "verl",
    (*starting_with("verl-"),),
    ("verl",),
    (*harness.MEGATRON_BRIDGE, "verl.models.mcore.model_forward"),
    base="verl-0.9.1",
)
DEEPSPEED = Suite(
    "deepspeed", (*starting_with("deepspeed-"),), ("deepspeed",), (), base="deepspeed-0.14.2"
)
SWIFT = Suite(
    "swift",
    (*starting_with("swift-"),),
    ("ms-swift",),
    (*STACK, "rigs.swift_trainers"),
    base="swift-4.6.0",
)
XTUNER = Suite(
    "xtuner",
    ("xtuner",),
    (),  # its tags all report one version
    ("rigs.xtuner",),
    base="xtuner",
    not_measured="XTuner v1 is not on PyPI, so no stack can install it",
)
_ALL = (BRIDGE, GEMMA4, CORE, ENGINE, SWIFT, MEGATRON_BRIDGE, VERL, DEEPSPEED, XTUNER)
SUITES = {suite.name: suite for suite in _ALL}
