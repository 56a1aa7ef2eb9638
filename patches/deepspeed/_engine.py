"""Names in DeepSpeed that several patches use, and a trial of the engine's `backward`."""

from typing import Any

from mcore_gradfix.patching import Unsupported, target
from mcore_gradfix.patching.trial import Inert, Trial

ENGINE_MODULE, ENGINE = "deepspeed.runtime.engine", "DeepSpeedEngine"
BACKWARD, UPDATE = f"{ENGINE}.backward", f"{ENGINE}._take_model_step"
ON_OUTPUT = f"{ENGINE}._backward_prologue_per_tensor"
ZERO_MODULE, ZERO = "deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"
ZERO3_MODULE, ZERO3 = "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"
FUSED_MODULE, FUSED = "deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"
UNFUSED_MODULE, UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer"
BF16_MODULE, BF16 = "deepspeed.runtime.bf16_optimizer", "BF16_Optimizer"
UPSTREAM = "https://github.com/deepspeedai/DeepSpeed"
OLDEST, NEWEST = "0.14.2", "0.20.4"
"""Of the releases that were tried."""
STEPS_IN_TRIAL = 4


class Off(Inert):
    """A config or a monitor in which every switch is off."""

    def __bool__(self) -> bool:
        return False


def engine_in(trial: Trial, **attributes: Any) -> Any:
    """It accumulates `STEPS_IN_TRIAL` micro-batches, and has no other feature."""
    quiet = ("_config", "monitor", "engine_timers", "_start_timers", "_stop_timers", "optimizer")
    defaults = {
        **dict.fromkeys(quiet, Off()),
        "gradient_accumulation_steps": lambda: STEPS_IN_TRIAL,
        "enable_backward_allreduce": True,
        "_running_engine_backward_lock": Inert(),
        "_running_engine_backward_count": 0,
        "_unmanaged_backward_count": 0,
    }
    return trial.instance(target(ENGINE_MODULE, ENGINE), **defaults | attributes)


def factor_on_the_loss(backward: Any, **attributes: Any) -> float:
    """By which this `backward` multiplies a loss that did not come from the engine's output."""
    import torch

    with Trial(BACKWARD, see_memory_usage=Inert(), compiled_autograd=Inert()) as trial:
        weight = torch.ones((), dtype=torch.float32, requires_grad=True)
        engine = engine_in(
            trial, _backward_epilogue=Inert(), allreduce_gradients=Inert(), **attributes
        )
        trial.copy(backward)(engine, weight * 1)
        return float(weight.grad)  # type: ignore[arg-type]


def factor_at_an_output(on_output: Any, **attributes: Any) -> float:
    """By which this hook multiplies the gradient of each output of the model."""
    import torch

    with Trial(ON_OUTPUT) as trial:
        engine = engine_in(trial, _scale_wrt_gas=True, **attributes)
        return float(trial.copy(on_output)(engine, torch.ones((), dtype=torch.float32)))


def calls_on_the_bf16_optimizer(backward: Any) -> list[str]:
    """In their order: "clear" its bf16 gradients, "add" them to the sum, and "reduce" that."""
    import torch

    calls: list[str] = []
    with Trial(BACKWARD, see_memory_usage=Inert(), compiled_autograd=Inert()) as trial:
        optimizer = object.__new__(target(BF16_MODULE, BF16))
        vars(optimizer).update(
            exit_backward=Inert(),
            scale_if_loss=lambda loss: loss,
            clear_lp_grads=lambda: calls.append("clear"),
            update_hp_grads=lambda **_: calls.append("add"),
        )
        engine = engine_in(
            trial,
            optimizer=optimizer,
            bfloat16_enabled=lambda: True,
            allreduce_gradients=lambda: calls.append("reduce"),
        )
        trial.copy(backward)(engine, torch.ones((), requires_grad=True) * 1)
    if not {"add", "reduce"} <= {*calls}:
        raise Unsupported(f"{BACKWARD} hands bf16 gradients over in a way that we do not know")
    return calls
