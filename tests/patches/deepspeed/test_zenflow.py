"""ZenFlow delays a part of each update by design, so no rank's result can be its reference."""

import deepspeed
import pytest
import torch

from mcore_gradfix.harness.runs import run_patched

ZENFLOW = {
    "topk_ratio": 0.25,
    "update_interval": 2,
    "select_strategy": "step",
    "select_interval": 4,
}


class HostAdam(torch.optim.AdamW):
    def step(self, step_id=None):
        return super().step()


def weights_after_training():
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 16)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu"},
            "zenflow": ZENFLOW,
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=HostAdam(model.parameters()), config=config
    )
    torch.manual_seed(1 + torch.distributed.get_rank())
    for _ in range(8):
        engine.backward(engine(torch.randn(4, 32).bfloat16()).float().square().mean())
        engine.step()
    return model.weight.detach().clone()


@pytest.mark.stack("deepspeed-0.20.4")
def test_a_job_is_told_once_and_computes_what_it_did(capfd):
    before, after = (
        run_patched(weights_after_training, 2, each) for each in (None, {"strict": True})
    )
    assert all(map(torch.equal, before, after))
    assert capfd.readouterr().err.count("with ZenFlow, the updates are not those of one rank") == 1
