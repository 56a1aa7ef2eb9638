"""Cut the smaller vocabulary's logits as the larger one's are cut, before GKD compares them.

ms-swift fills the smaller up with the other's last logits, but does so in each TP rank's shard. So
from the second rank on, student and teacher are compared on different tokens. The patch moves the
smaller one's logits to the ranks that have those tokens in the larger, with one all-to-all.

To see it, give `mcore-gradfix check --unpatched --` a `megatron rlhf --rlhf_type gkd` command at
TP=2, with Qwen2.5-0.5B as the model and Qwen2.5-7B as the teacher.
"""

import sys
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    arguments,
    call_with,
    faulty,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from . import _gkd

_LOSS, _TRAINER = "swift.rlhf_trainers.gkd_loss", _gkd.MODULE
_FUNCTION, _METHOD = "_align_vocab", "MegatronGKDTrainer._align_vocab_size"
_LOGITS = ("student_logits", "teacher_logits")


def _probe() -> None:
    if not (target(_LOSS, _FUNCTION) or target(_TRAINER, _METHOD)):
        raise Unsupported(f"{_LOSS}.{_FUNCTION} does not exist")


@trial_of(_TRAINER, _gkd.LOSS)
def _examine(loss: Any) -> Examination:
    """A fix needs other ranks' logits, which a trial lacks, so all but the fault is unknown."""
    import torch

    teacher = torch.tensor([0.0, 1.0, 2.0], dtype=torch.float32, device="cpu")
    filled_up = teacher * (teacher == 2)
    expected = (filled_up.softmax(0) - teacher.softmax(0))[:2]
    found = _gkd.gradient(loss, tp=2, teachers_width=3)[0][0, 0]
    if (found / found.norm()).allclose(expected / expected.norm(), atol=1e-4):
        return faulty("a TP rank's shard is filled up as if it were the whole vocabulary")
    return unknown(f"{_gkd.LOSS} aligns two vocabularies in a way that we do not know")


def _align_vocab(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    state = sys.modules.get("megatron.core.parallel_state")  # transformers' trainer calls it too
    student, teacher = map(arguments(wrapped, *args, **kwargs).__getitem__, _LOGITS)
    if student.shape[-1] != teacher.shape[-1] and state and state.is_initialized():
        group = state.get_tensor_model_parallel_group()
        if group.size() > 1:
            context.note("compared student and teacher on the same tokens (were shifted)", log=True)
            if student.shape[-1] < teacher.shape[-1]:
                student = _cut_like(student, teacher, group)
            else:
                teacher = _cut_like(teacher, student, group)
    return call_with(wrapped, dict(zip(_LOGITS, (student, teacher), strict=True)), *args, **kwargs)


def _cut_like(smaller: Any, larger: Any, group: Any) -> Any:
    import torch
    from megatron.core.tensor_parallel import all_to_all

    narrow, wide, own = smaller.shape[-1], larger.shape[-1], group.rank()

    def shared(source: int, destination: int) -> int:
        end = min((source + 1) * narrow, (destination + 1) * wide)
        return int(max(end - max(source * narrow, destination * wide), 0))

    received = [shared(rank, own) for rank in range(group.size())]
    sent = [shared(own, rank) for rank in range(group.size())]
    moved = all_to_all(group, smaller.movedim(-1, 0), received, sent).movedim(0, -1)
    return torch.cat([moved, larger[..., sum(received) :].to(moved.dtype)], -1)


PATCH = Patch(
    name="gkd_vocab_shards",
    fault="GKD compares the student's logits with the teacher's for other tokens",
    trigger="GKD with TP > 1 and a teacher whose vocabulary has another size, as within Qwen2.5",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="ms-swift",
    affected=Releases("4.0.0", "4.6.0"),
    found_by_feature=True,  # or every job on an older release would warn
    modules=(_TRAINER,),
    probe=_probe,
    examine=_examine,
    hooks=(
        Hook(_LOSS, _FUNCTION, _align_vocab, optional=True, takes=_LOGITS),
        Hook(_TRAINER, _METHOD, _align_vocab, takes=_LOGITS, releases=Releases("4.0.0", "4.2.3")),
    ),
)
