"""GKD's loss on two tokens, for the trials of its patches."""

from typing import Any

from mcore_gradfix.patching import parameter_names, target
from mcore_gradfix.patching.trial import Blank

from ._ranks import OnFirstRank

MODULE, _CLASS = "swift.megatron.trainers.gkd_trainer", "MegatronGKDTrainer"
LOSS = f"{_CLASS}.loss_func"


def gradient(loss: Any, cp: int = 1, tp: int = 1, teachers_width: int = 2) -> tuple[Any, bool]:
    """Of the student's logits, and whether the loss comes with its number of tokens."""
    import torch

    with OnFirstRank(
        LOSS,
        cp=cp,
        tp=tp,
        total=cp,
        vocab_parallel_log_softmax=lambda logits: logits.log_softmax(-1),
        vocab_parallel_kl_div=lambda given, wanted: (wanted.exp() * (wanted - given)).sum(-1),
    ) as trial:
        trainer = trial.instance(
            target(MODULE, _CLASS),
            args=Blank(context_parallel_size=cp, tensor_model_parallel_size=tp),
            beta=0,
            temperature=1.0,
            sft_alpha=0,
            _step=0,
            steps_per_generation=2,
            _all_reduce_metric=lambda metric, *_, **__: metric,
        )
        student = torch.zeros(1, 2, 2, dtype=torch.float32, requires_grad=True)
        teacher = torch.arange(2 * teachers_width, dtype=torch.float32).view(1, 2, -1)
        given = {"labels": torch.zeros(1, 2, dtype=torch.long)}
        if "teacher_logits" in parameter_names(loss):
            given["teacher_logits"] = teacher
        else:
            given["teacher_output"] = taught = target(MODULE, "TeacherOutput")(full_logits=teacher)
            taught.labels = given["labels"]
        value, *rest = trial.copy(loss)(trainer, student.clone(), **given)
        return torch.autograd.grad(value, student)[0], len(rest) == 2
