"""A training script that knows nothing of us, with faults to plant in it."""

import contextlib
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional

VOCABULARY, WIDTH, LENGTH, SAMPLES = 200, 32, 12, 8
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class WrongGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return functional.gelu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] > 0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.zeros_(self.up.bias)
        self.activation = functional.gelu

    def forward(self, x):
        x = x + functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))
        return x + self.down(self.activation(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, labels):
        logits = self.head(self.blocks(self.embedding(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def sample(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(VOCABULARY, (2, 1, LENGTH), generator=generator)


@dataclass(frozen=True)
class Script:
    parallel: str = "none"
    dtype: str = "fp32"
    fault: str | None = None
    clip: float | None = 0.1
    steps: int = 1
    seed: int = 0
    first_sample: int = 0
    rate: float = 1e-3

    def __call__(self):
        """The weights and the random state at the end."""
        model = Model(self.seed).to(DTYPES.get(self.dtype, torch.float32))
        if self.fault == "backward":
            model.blocks[0].activation = WrongGelu.apply
        wrapped = self.wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.rate, foreach=False)
        shares_data = self.parallel in ("none", "tp", "sp")
        rank, ranks = (0, 1) if shares_data else (dist.get_rank(), dist.get_world_size())
        for step in range(self.steps):
            numbers = range(rank, SAMPLES, ranks)
            for number in numbers:
                with self.autocast():
                    loss = wrapped(*sample(self.first_sample + step * SAMPLES + number))
                (loss / len(numbers)).backward()
                is_late = self.fault == "late micro-batch" and step > 0
                if (self.fault == "micro-batch" or is_late) and number == numbers[0]:
                    optimizer.zero_grad()
            named = dict(model.named_parameters())
            self.finish_gradients(named)
            if self.clip and not (self.fault == "clipping" and dist.get_rank()):
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            optimizer.zero_grad()
        return [local(each).detach() for each in named.values()], torch.get_rng_state()

    def autocast(self):
        is_on = self.dtype == "autocast" and self.parallel != "fsdp"
        return torch.autocast("cpu", torch.bfloat16) if is_on else contextlib.nullcontext()

    def wrap(self, model):
        if self.parallel == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.parallel in ("fsdp", "hsdp"):
            shape = (2, 2) if self.parallel == "hsdp" else (dist.get_world_size(),)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
            policy = MixedPrecisionPolicy(torch.bfloat16 if self.dtype == "autocast" else None)
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        if self.parallel in ("tp", "sp"):
            plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
            if self.parallel == "sp":  # the norm's gradient is then a partial sum
                scatter = tp.PrepareModuleInput(
                    input_layouts=Replicate(), desired_input_layouts=Shard(1)
                )
                for block in model.blocks:
                    tp.parallelize_module(block.norm, self.mesh(), scatter)
                plan = {**plan, "norm": tp.SequenceParallel()}
            for block in model.blocks:
                tp.parallelize_module(block, self.mesh(), plan)
        return model

    @staticmethod
    def mesh():
        return init_device_mesh("cpu", (dist.get_world_size(),))

    def finish_gradients(self, named):
        for name, parameter in named.items() if self.parallel == "by hand" else ():
            parameter.grad /= dist.get_world_size()
            if not (self.fault == "reduction" and ("0.norm" in name or "0.down.w" in name)):
                dist.all_reduce(parameter.grad)
        if self.fault == "factor":
            for name in ("blocks.1.up.weight", "blocks.1.up.bias"):
                named[name].grad *= 1.1
        if self.fault == "sign":
            named["blocks.1.norm.weight"].grad.neg_()
        for parameter in named.values():
            if self.fault == "loss":
                parameter.grad *= 1.05
            if self.fault == "empty rank" and dist.get_rank() == 1:
                local(parameter.grad).zero_()
        if self.fault == "shard" and dist.get_rank() == 1:
            local(named["blocks.0.up.weight"].grad).mul_(2)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    Script("ddp" if dist.is_initialized() else "none", fault=os.environ.get("FAULT"), steps=2)()
