"""XTuner's real dense Qwen3 under its own `fully_shard`, against one rank."""

import zlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks

qwen3 = pytest.importorskip("xtuner.v1.model.dense.qwen3")
base = pytest.importorskip("xtuner.v1.model.base")
FSDPConfig = pytest.importorskip("xtuner.v1.config").FSDPConfig
MHAConfig = pytest.importorskip("xtuner.v1.module.attention").MHAConfig
SequenceContext = pytest.importorskip("xtuner.v1.data_proto").SequenceContext

KEPT_IN_FP32 = {"norm.weight", "layers.0.self_attn.q_norm.weight"}
PATTERNS = [r"^model\.norm\.", "q_norm"]
SEQUENCES = torch.randint(32, (4, 1, 9), generator=torch.Generator().manual_seed(0))


def build(patterns, hsdp):
    attention = MHAConfig(
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        qk_norm=True,
        attn_impl="eager_attention",
    )
    config = qwen3.Qwen3Dense8BConfig(
        vocab_size=32,
        num_hidden_layers=1,
        hidden_size=16,
        intermediate_size=24,
        attention=attention,
        compile_cfg=False,
        hf_save_cfg=base.HFSaveCfg(fp32_keys_pattern=patterns),
    )
    fp32 = {"param_dtype": torch.float32, "reduce_dtype": torch.float32}
    sharding = FSDPConfig(torch_compile=False, recompute_ratio=0, hsdp_sharding_size=hsdp, **fp32)
    model = config.build().fully_shard(sharding)
    with torch.no_grad():
        for name, p in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            whole = 0.3 * torch.randn(p.shape, generator=generator)
            p.copy_(distribute_tensor(whole, p.device_mesh, p.placements))
    return model


def gradients(world, patched, patterns=PATTERNS, hsdp=None):
    def work():
        if patched:
            mcore_gradfix.apply(**{"strict": True} if patched is True else patched)
        model, mine = build(patterns, hsdp), SEQUENCES.chunk(world)[dist.get_rank()]
        for tokens in mine:
            logits = model(SequenceContext.from_input_ids((tokens[:, :-1],), device="cpu"))[
                "logits"
            ]
            (torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]) / len(mine)).backward()
        model.scale_and_reduce_grad()
        return {name: p.grad.full_tensor() for name, p in model.named_parameters()}

    return run_ranks(work, world)


def wrong(ranks):
    (expected,) = gradients(1, patched=False)
    return {
        name
        for grads in ranks
        for name, grad in expected.items()
        if not (grads[name] - grad).norm() <= 1e-4 * grad.norm()
    }


@pytest.mark.parametrize(("world", "hsdp"), [(2, None), (4, 2)], ids=["FSDP", "HSDP"])
def test_fp32_parameters_are_not_reduced_until_patched(world, hsdp):
    assert wrong(gradients(world, False, hsdp=hsdp)) == KEPT_IN_FP32
    assert not wrong(gradients(world, True, hsdp=hsdp))


def test_without_a_pattern_nothing_changes():
    before, after = (gradients(2, patched, patterns=None) for patched in (False, True))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
