"""Everything that the guard can say: the faults, and its reasons for not judging."""

import enum
from typing import NamedTuple

from .report import Verdict


class Message(NamedTuple):
    verdict: Verdict | None
    """`None` if this is a reason for not judging."""
    text: str
    remedy: str = ""
    is_transient: bool = False
    """Whether a later step may tell more."""


def _sync(policy: str) -> str:
    return f"apply(sync={{patterns:{policy}}}), unless a patch that is off covers it"


_NO_REMEDY = (
    "none is known, and no tag may mend it: if a share of the gradient is complete and a share is "
    "partial, the fault is in the backward pass, and a reduction would count that first share "
    "again. Compare with one rank before you change anything, as mcore-gradfix check does"
)
_ALIKE = "yet have much in common, or too few elements to tell"
_RETAG = "before the optimizer is built, set tensor_model_parallel"
_KNOWN_LAYERS = "The patch grad_norm_shards does so for the layers that it knows"
_BY_FRAMEWORK = "{of_the_framework}"


class Diagnosis(enum.Enum):
    """In a text, `{detail}` is an observation's detail and `{spread}` the range of measures."""

    COMPLETE_BUT_SUMMED = Message(
        Verdict.COUNTED_TP_TIMES,
        "the gradient was the same on all {detail} TP ranks, so it was complete, and was summed",
        _sync("average"),
    )
    PARTIAL_BUT_UNREDUCED = Message(
        Verdict.NEVER_REDUCED,
        "the TP ranks have the same weights, gradients that differ by {spread}, and no "
        "reduction, so the replicas drift",
        _sync("sum"),
    )
    PARTIAL_BUT_AVERAGED = Message(
        Verdict.DIVIDED_BY_TP,
        "the gradient differed by {spread} between the {detail} TP ranks, so it was partial, "
        "and was averaged",
        _sync("sum"),
    )
    PARTLY_COMPLETE_BUT_SUMMED = Message(
        Verdict.COUNTED_TP_TIMES,
        "most of the gradient was the same on all {detail} TP ranks, and was summed, while other "
        "elements differed",
        _NO_REMEDY,
    )
    ALIKE_BUT_UNREDUCED = Message(
        Verdict.NEVER_REDUCED,
        "the TP ranks have the same weights and no reduction, so the replicas drift. Their "
        f"gradients differ by {{spread}}, {_ALIKE}",
        _NO_REMEDY,
    )
    ALIKE_BUT_AVERAGED = Message(
        Verdict.DIVIDED_BY_TP,
        f"the {{detail}} TP ranks' gradients were averaged. They differed by {{spread}}, {_ALIKE}",
        _NO_REMEDY,
    )
    EXPERTS_UNREDUCED = Message(
        Verdict.NEVER_REDUCED,
        "TP ranks that hold the same experts have gradients that differ by {spread}, and no "
        "reduction, so the replicas drift",
        "turn the patch expert_dp_group on, or set allreduce=False on them before DDP is built",
    )
    SHARDS_REDUCED = Message(
        Verdict.SHARDS_MIXED,
        "the TP ranks hold different shards or experts, whose gradients were reduced together",
        _sync("none"),
    )
    NO_TAG_AT_ALL = Message(
        Verdict.UNDECLARED,
        "the gradient differs by {spread} between TP ranks and is not reduced. The weights are "
        "constant, so they may be replicas, which drift, or shards, which the norm leaves out",
        f"for replicas, apply(sync={{patterns:sum}}); for shards, {_RETAG}=True on them",
    )
    ALIKE_WITHOUT_A_TAG = Message(
        Verdict.UNDECLARED,
        f"the TP ranks' gradients are not reduced, and differ by {{spread}}, {_ALIKE}. The weights "
        "are constant, so they may be replicas, which drift, or shards, which the norm leaves out",
        f"for shards, {_RETAG}=True on them. For replicas {_NO_REMEDY}",
    )
    WEIGHTS_DIFFER = Message(
        Verdict.REPLICAS_DIFFER,
        "the weights differ between {detail}",
        "initialise or load them alike on those ranks. If they are shards, do not reduce them",
    )
    GRADIENTS_DIFFER = Message(
        Verdict.REPLICAS_DIFFER,
        "after all reductions, the gradient differs between {detail}",
        "check the process groups, that they were trainable when DDP was built, and that nothing "
        "writes to the gradient after its reduction",
    )
    NORM_COUNTS_REPLICAS = Message(
        Verdict.NORM_OVERCOUNTS,
        "the optimizer counts the same elements on {detail}, so the norm is too large",
        f"{_RETAG}=False on them, or shared=True on a tied copy. {_KNOWN_LAYERS}",
    )
    NORM_SKIPS_ELEMENTS = Message(
        Verdict.NORM_UNDERCOUNTS,
        "{detail}, so the norm is too small",
        f"{_RETAG}=True on shards. {_KNOWN_LAYERS}. Replicas that have drifted look the same",
    )
    NOT_THE_SUM = Message(
        Verdict.MICRO_BATCHES,
        "the gradient of the update is no multiple of what the step's backward passes gave on all "
        "replicas together. Its best fit counts the micro-batches as {detail}",
        _BY_FRAMEWORK,
    )
    OTHER_NORM = Message(
        Verdict.WRONG_NORM,
        "the update that has just been made was clipped by {detail} times its gradient's norm",
        _BY_FRAMEWORK,
    )
    SAME_MEMORY = Message(
        Verdict.ALIASED,
        "each of these gradients overlaps another in memory, and so gets its contributions too",
        "give each parameter a main_grad of its own; to tie two, use one Parameter object",
    )
    OTHER_SETUP = Message(
        Verdict.RANKS_DIFFER,
        "{detail}. The guard has stood down, since its collectives could hang",
        "give every rank the same releases, and the same apply() call or variables",
    )
    OTHER_PARAMETERS = Message(
        Verdict.RANKS_DIFFER,
        "{detail} do not train the same parameters, in the same order",
        "build and freeze the model alike on those ranks",
    )

    ZERO = Message(None, "the gradient was zero or missing where it was sampled", is_transient=True)
    NOT_FINITE = Message(None, "the gradient overflowed or was NaN", is_transient=True)
    CLOSE = Message(
        None,
        "the TP ranks' gradients differ too little to tell parts from rounding noise",
        is_transient=True,
    )
    SEEN_ONCE = Message(
        None, "a few elements looked wrong once, maybe by chance", is_transient=True
    )
    NORM_UNDECIDED = Message(
        None, "the gradient norm, since they may be shards or replicas", is_transient=True
    )
    SHARD_OR_REPLICA = Message(
        None, "tagged as shards, yet the TP ranks started with the same varied weights"
    )
    SUMMED_AS_ASKED = Message(
        None,
        "summed as sync asks, though the TP ranks' gradients have much in common, which a sum "
        "counts again if it is complete",
    )
    NOT_ON_ALL_RANKS = Message(None, "only some of the TP ranks train them")
    OTHER_REDUCTION = Message(None, "other code made them equal, by neither a sum nor a mean")
    OTHER_RANGES = Message(None, "{detail} keep different parts of the gradient")
    UNREADABLE = Message(None, "the {detail} quantised, offloaded or not contiguous")
    NOT_FROM_AUTOGRAD = Message(
        None, "the sum over micro-batches, since the gradient is sparse or other code changes it"
    )
    NOT_OPTIMIZED = Message(None, "the gradient norm, since {detail}")
    NO_OPTIMIZER = Message(None, "the gradient norm, since no Megatron optimizer has stepped")
    WHOLE_MODEL = Message(None, "the whole model, since {detail}")
    FAILED = Message(None, "one rank's share of a check, which failed with {detail}")


class Observation(NamedTuple):
    """A rank's diagnosis of one parameter, or of the job. It travels between ranks as JSON."""

    diagnosis: str
    """The name of a `Diagnosis`."""
    name: str = ""
    stage: int | None = None
    detail: str = ""
    measure: float = 0.0
    pattern: str = ""
    """For a remedy: matches this parameter, and no other that is sound."""

    @property
    def message(self) -> Message:
        return Diagnosis[self.diagnosis].value

    @property
    def subject(self) -> tuple[object, ...]:
        """Observations with the same subject say the same thing."""
        return self.diagnosis, self.name, self.stage, self.detail
