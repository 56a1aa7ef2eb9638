"""A script as people write it for GPUs. It knows nothing of us. Its flags are words."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
local_rank = int(os.environ["LOCAL_RANK"])
assert local_rank < torch.cuda.device_count()
device = torch.device("cuda", local_rank)
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
with torch.device("cuda"):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
samples = torch.randn(4, 6, 8).pin_memory()[rank::ranks].cuda(non_blocking=True)
assert samples.is_cuda

if "fsdp" in sys.argv:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cuda", (ranks,)))
elif "deepspeed" in sys.argv:
    import deepspeed

    config = {"train_batch_size": 4, "zero_optimization": {"stage": 2}}
    adam = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    engine.backward(engine(samples).square().mean())
    engine.step()
    sys.exit()
elif "unsynced" not in sys.argv:
    model = nn.parallel.DistributedDataParallel(model.to(local_rank), device_ids=[local_rank])

optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cuda")
with torch.autocast("cuda", torch.bfloat16):
    assert (samples @ samples.mT).dtype == torch.bfloat16
loss = model(samples).square().mean()
scaler.scale(loss).backward()
assert scaler.get_scale() > 1
scaler.step(optimizer)
dist.all_reduce(loss.detach(), dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
dist.barrier(device_ids=[local_rank])
print(torch.cuda.get_device_name(), torch.cuda.max_memory_allocated())
dist.destroy_process_group()
