"""Transformer Engine's attention layer, packed and across ranks, against autograd per sequence."""

import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
import transformer_engine_torch as extension

from mcore_gradfix.cpu import run_ranks
from tests.support import older_than

HEADS, WIDTH = 8, 8
spot = pytest.mark.spot  # each release has its own selection and context-parallel code


@dataclass(frozen=True)
class Case:
    format: str = "sbhd"
    exchange: str = "p2p"
    causal: bool = True
    key_heads: int = HEADS
    value_width: int = WIDTH
    window: int | None = None
    softmax: str = "vanilla"
    padding: tuple[int, int, int] = (0, 0, 0)
    dtype: torch.dtype = torch.float32

    @property
    def slots(self):
        return (8, 24, 16) if self.format == "thd" else (16, 16, 16)

    @property
    def tolerance(self):
        return 1e-5 if self.dtype == torch.float32 else torch.finfo(self.dtype).eps


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def attend(case, q, k, v, sink):
    """One sequence, in `[token, head, width]`."""
    k, v = (x.repeat_interleave(HEADS // case.key_heads, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / WIDTH**0.5
    seen = torch.ones(len(q), len(q), dtype=torch.bool)
    seen = seen.tril() if case.causal else seen
    seen = seen if case.window is None else seen.triu(-case.window)
    scores = scores.masked_fill(~seen, -torch.inf)
    if case.softmax != "vanilla":
        scores = torch.cat([scores, sink.view(-1, 1, 1).expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).flatten(1)


def expected_of(case, inputs, sink, grad_out):
    q, k, v, sink = (x.double().requires_grad_() for x in (*inputs, sink))
    outs = []
    for start, slot, padding in zip(offsets(case.slots), case.slots, case.padding, strict=False):
        out = attend(case, *(x[start : start + slot - padding] for x in (q, k, v)), sink)
        outs += [out, out.new_zeros(padding, out.shape[1])]
    torch.cat(outs).backward(grad_out.double())
    return {"out": torch.cat(outs), "q": q.grad, "k": k.grad, "v": v.grad}, sink.grad


def own_share(case, x):
    """Of each sequence's 2 * CP chunks, a rank has the one at its number from either end."""
    rank, size = dist.get_rank(), dist.get_world_size()
    chunks = [sequence.chunk(2 * size) for sequence in x.split(case.slots)]
    parts = [torch.cat([each[rank], each[-1 - rank]]) for each in chunks]
    if case.format == "thd":
        return torch.cat(parts)
    return torch.stack(parts, case.format.index("b"))


def layer_for(case, **options):
    mask = {"thd": ("padding", "padding_causal")}.get(case.format, ("no_mask", "causal"))
    if case.softmax != "vanilla":
        options["softmax_type"] = case.softmax
    layer = te.DotProductAttention(
        HEADS,
        (WIDTH, case.value_width),
        num_gqa_groups=case.key_heads,
        qkv_format=case.format,
        attn_mask_type=mask[case.causal],
        window_size=None if case.window is None else (case.window, 0),
        **options,
    )
    if dist.is_initialized() and (size := dist.get_world_size()) > 1:
        ranks = list(range(size))
        layer.set_context_parallel_group(
            dist.group.WORLD, ranks, torch.cuda.Stream(), case.exchange
        )
    return layer


def packing(case):
    if case.format != "thd":
        return {}
    real = offsets(slot - pad for slot, pad in zip(case.slots, case.padding, strict=True))
    fields = {
        "cu_seqlens_{}": real,
        "cu_seqlens_{}_padded": offsets(case.slots),
        "max_seqlen_{}": max(case.slots),
    }
    return {name.format(side): value for name, value in fields.items() for side in ("q", "kv")}


def random_inputs(case):
    torch.manual_seed(0)
    shapes = [(HEADS, WIDTH), (case.key_heads, WIDTH), (case.key_heads, case.value_width)]
    shapes.append((HEADS * case.value_width,))
    return [torch.randn(sum(case.slots), *shape).to(case.dtype) for shape in shapes]


def errors_on_this_rank(case):
    *inputs, grad_out = random_inputs(case)
    layer, sink = layer_for(case), torch.zeros(HEADS)
    if case.softmax == "learnable":
        layer.softmax_offset.data.copy_(sink.normal_())
    whole, grad_sink = expected_of(case, inputs, sink, grad_out)
    expected = {name: own_share(case, x) for name, x in whole.items()}

    q, k, v = (own_share(case, x).requires_grad_() for x in inputs)
    out = layer(q, k, v, **packing(case))
    out.backward(own_share(case, grad_out))
    assert out.dtype == case.dtype
    found = {"out": out, "q": q.grad, "k": k.grad, "v": v.grad}
    if case.softmax == "learnable":  # every rank ends up with the gradient from all the tokens
        found["sink"], expected["sink"] = layer.softmax_offset.grad, grad_sink
    return {name: ((found[name] - x).norm() / x.norm()).item() for name, x in expected.items()}


CASES = {
    "ring": Case(),
    "ring, batch first": Case("bshd"),
    "ring, not causal": Case(causal=False),
    "ring, grouped queries": Case(key_heads=2),
    "ring, narrower values": Case(value_width=4),
    "ring, bf16": Case(dtype=torch.bfloat16),
    "packed ring": Case("thd"),
    "packed ring, not causal": Case("thd", causal=False),
    "packed ring, grouped queries": Case("thd", key_heads=2),
    "packed ring, narrower values": Case("thd", value_width=4),
    "packed ring, padded": Case("thd", padding=(5, 7, 2)),
    "packed ring, bf16": Case("thd", dtype=torch.bfloat16),
    "all-gather": Case(exchange="all_gather", key_heads=2),
    "all-gather, window": Case(exchange="all_gather", window=3),
    "all-to-all, window": Case(exchange="a2a", key_heads=4, window=3),
}
SINCE = {
    "2.8": {
        "all-to-all, sinks": Case(exchange="a2a", softmax="learnable"),
        "all-to-all, off by one": Case(exchange="a2a", softmax="off-by-one"),
    },
    "2.10": {"packed all-to-all, padded": Case("thd", "a2a", padding=(5, 7, 2))},
    "2.12": {
        "packed all-to-all, window, sinks": Case("thd", "a2a", window=3, softmax="learnable"),
    },
    "2.19": {
        "packed all-gather": Case("thd", "all_gather"),
        "packed all-gather, window": Case("thd", "all_gather", window=3),
    },
}
for release, cases in SINCE.items():
    CASES |= {} if older_than("transformer-engine", release) else cases


@pytest.fixture(
    scope="module",
    params=[pytest.param(1, marks=spot), pytest.param(2, marks=spot), 4],
    ids="CP={}".format,
)
def errors(request):
    def work():
        return {name: errors_on_this_rank(case) for name, case in CASES.items()}

    return run_ranks(work, request.param, timeout=40)


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(errors, name):
    for on_rank in errors:
        assert all(error < CASES[name].tolerance for error in on_rank[name].values()), on_rank[name]


@spot
@pytest.mark.parametrize(("format", "ranks"), [("sbhd", 1), ("thd", 1), ("thd", 2)])
def test_dropout_drops_the_same_weights_in_both_passes(format, ranks):
    case = Case(format)

    def work():
        q, k, v, grad_out = (own_share(case, x) for x in random_inputs(case))
        layer = layer_for(case, attention_dropout=0.5)
        out = layer(q, k, v.requires_grad_(), **packing(case))
        out.backward(grad_out)
        assert not torch.allclose(out, layer.eval()(q, k, v, **packing(case)), atol=0.1)
        return (out * grad_out).sum().item(), (v * v.grad).sum().item()

    # The output is linear in the values, so the two sums agree if the weights did.
    forward, backward = torch.tensor(run_ranks(work, ranks)).sum(0).tolist()
    assert forward == pytest.approx(backward, rel=1e-4)


@spot
@pytest.mark.parametrize(("format", "backend"), [("sbhd", "unfused"), ("thd", "fused")])
def test_the_batch_chooses_the_backend_even_if_flash_attention_is_asked_for(format, backend):
    case, used = Case(format, key_heads=1), []

    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NVTE_FUSED_ATTN", "0")
            patch.setenv("NVTE_UNFUSED_ATTN", "0")
            layer = layer_for(case)
            for name, child in layer.named_children():
                child.register_forward_hook(lambda *_, name=name: used.append(name))
            layer(*(own_share(case, x) for x in random_inputs(case)[:3]), **packing(case))
        return used

    assert run_ranks(work, 1) == [[f"{backend}_attention"]]


@spot
def test_a_bias_is_refused_by_name():
    case = Case("thd")
    with pytest.raises(NotImplementedError, match="fused attention does not support bias"):
        layer_for(case)(*random_inputs(case)[:3], **packing(case), core_attention_bias_type="alibi")


def test_a_rank_is_given_an_early_and_a_late_chunk_of_each_sequence():
    indices = extension.thd_get_partitioned_indices(offsets([4, 8]), 12, 2, 0)
    assert indices.tolist() == [0, 3, 4, 5, 10, 11]
    with pytest.raises(ValueError, match="6 tokens has no 4 equal chunks"):
        extension.thd_get_partitioned_indices(offsets([6, 6]), 12, 2, 0)
