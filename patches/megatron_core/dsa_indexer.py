"""Give the sparse-attention indexer, which only its own loss trains, one gradient on any layout.

Through 0.18 the schedule never sets that loss's scale. So it ignores loss scaling, and is
multiplied by the number of micro-batches, or under per-token loss divided by one micro-batch's
tokens. Under SP the indexer computes on the gathered sequence, yet is summed, which multiplies its
gradient by TP. From 0.19 only its adapters are, so no release makes the whole patch needless.

The patch cannot set the scale under MindSpeed's DualPipeV or forward-backward overlap schedules.
There it stops a job that has several micro-batches, or a loss scale.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.models import is_accumulating
from mcore_gradfix.frameworks.megatron.sync import Sync, averaged_by_a_patch, set_sync, sync_of
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    arguments,
    faulty,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from . import _dsa, _schedule
from ._attached import scale_attached_loss
from ._dsa_evidence import gathers, loss_is_a_plain_mean

# Like the scale itself, set by the latest forward step and read during backward.
_weight_by_tokens: bool | None = None
_is_scaled_by_others: bool | None = None
_is_in_fp16 = False


@trial_of(_dsa.MODULE, f"{_dsa.SCALER}.backward")
def _examine(backward: Any) -> Examination:
    """Whether a schedule sets that scale, and which tags are wrong, is seen in each job."""
    import torch

    scaler = Blank(main_loss_backward_scale=torch.tensor(3.0, device="cpu"))
    with Trial(_dsa.SCALER, DSAIndexerLossAutoScaler=scaler) as trial:
        if trial.copy(backward)(Blank(saved_tensors=[torch.ones(())]), None)[1] == 3:
            return faulty("the loss is weighted by nothing but a scale that has to be set")
    return unknown(f"{_dsa.SCALER} weights the loss in a way that we do not know")


def _calc_loss(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    global _weight_by_tokens
    import torch

    given = arguments(wrapped, *args, **kwargs)
    config = given["config"]
    if not getattr(config, "dsa_indexer_loss_coeff", None) or not torch.is_grad_enabled():
        return wrapped(*args, **kwargs)
    scaler = target(_dsa.MODULE, _dsa.SCALER)
    before = _last_write(scaler)
    result = wrapped(*args, **kwargs)
    if _last_write(scaler) != before:  # the schedule has set it, as from 0.19
        _weight_by_tokens = False
        return result
    if not loss_is_a_plain_mean():
        context.give_up("the indexer's loss is computed by unknown code, and its scale is not set")
        _weight_by_tokens = False
        return result

    scale = torch.ones((), device=torch.cuda.current_device())
    if config.grad_scale_func is not None:
        scale = config.grad_scale_func(scale).reshape(())
    _weight_by_tokens = config.calculate_per_token_loss
    if _weight_by_tokens:
        context.note("weighted the indexer's loss by its tokens (removed /tokens)", log=True)
    else:
        scale = scale / given["num_microbatches"]
        context.note("averaged the indexer's loss (removed x micro-batches)", log=True)
    scaler.set_loss_scale(scale)
    return result


def _last_write(scaler: Any) -> tuple[int, int] | None:
    scale = scaler.main_loss_backward_scale
    return None if scale is None else (id(scale), 0 if scale.is_inference() else scale._version)


def _attach(context: Context, wrapped: Any, output: Any, loss: Any) -> Any:
    global _is_scaled_by_others
    if _is_scaled_by_others is None and loss.requires_grad:  # its first backward pass sets 1
        _is_scaled_by_others = _last_write(target(_dsa.MODULE, _dsa.SCALER)) is not None
    attached, tokens = wrapped(output, loss), _dsa.tokens.get()

    def weight() -> int | None:
        if _weight_by_tokens is None:
            _judge_without_the_schedule(context)
        elif _weight_by_tokens and tokens is None:
            context.give_up("cannot count the tokens of the indexer's loss outside DSAttention")
        return tokens if _weight_by_tokens else None

    if loss.requires_grad and tokens != 0:
        scale_attached_loss(context, attached, weight)
    return attached


def _judge_without_the_schedule(context: Context) -> None:
    why = (
        f"the schedule does not call {_schedule.CALC_LOSS} (MindSpeed's DualPipeV and "
        "forward-backward overlap do not), so the indexer's loss is neither divided by the "
        "micro-batches nor given the loss scale"
    )
    if _is_scaled_by_others:
        context.give_up(f"{why}, unless the code that sets its scale does so")
    elif is_accumulating() or _is_in_fp16:
        context.stop(f"{why}. Use one of Megatron's own schedules")


def _fix_model(context: Context, model: Any) -> None:
    global _is_in_fp16
    for indexer in model.modules():
        if not isinstance(indexer, target(_dsa.MODULE, "DSAIndexer")):
            continue
        if not getattr(config := indexer.config, "dsa_indexer_loss_coeff", None):
            continue  # it has no gradient, and averaging would only add a collective
        _is_in_fp16 = config.fp16
        summed = [
            p for p in indexer.parameters() if sync_of(p, config.sequence_parallel) is Sync.SUM
        ]
        if summed and not _has_whole_gradients(indexer):
            raise Unsupported("its indexer is not known to get the whole gradient on each TP rank")
        for parameter in summed:
            set_sync(parameter, Sync.AVERAGE)
        tp = config.tensor_model_parallel_size
        context.changed_in(indexer, f"averaged over TP, not summed (removed x{tp})", summed)


def _has_whole_gradients(indexer: Any) -> bool:
    """From 0.19 Megatron says so itself, by averaging all but the adapters."""
    is_averaged = (
        sync_of(p, sequence_parallel=True) is Sync.AVERAGE and not averaged_by_a_patch([p])
        for p in indexer.parameters()
    )
    return any(is_averaged) or (loss_is_a_plain_mean() and gathers(indexer.__class__))


PATCH = Patch(
    name="dsa_indexer",
    fault="The indexer's gradient grows with TP and with the number of micro-batches",
    trigger="DeepSeek sparse attention with dsa_indexer_loss_coeff above zero",
    symptom=Symptom(("factor",), needs=("indexer loss",), tensors=("*.indexer.*",)),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=tuple(f"https://github.com/NVIDIA/Megatron-LM/issues/{n}" for n in (4070, 5244)),
    package="megatron-core",
    affected=Releases("0.16.0", "0.18.2"),
    examine=_examine,
    hooks=(
        _schedule.hook(_calc_loss),
        _dsa.counting_hook(),
        Hook(_dsa.MODULE, f"{_dsa.SCALER}.apply", _attach),
    ),
    fix_model=_fix_model,
)
