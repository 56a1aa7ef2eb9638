"""Fused attention, with the softmax statistics that context parallelism merges between ranks.

The arguments have the names that Transformer Engine's Python bindings give them. The backward
pass trusts the statistics it is handed, since in a ring they cover keys that it never sees.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import refuse, widened

# They tune the GPU kernel or describe memory, and leave the result as it is.
TUNING = (
    "cuda_graph",
    "deterministic",
    "dqkv_dtype",
    "dqkv_layout",
    "fake_dtype",
    "fast_zero_fill",
    "fused_attention_backend",
    "max_seqlen_kv",
    "max_seqlen_q",
)


@dataclass(frozen=True)
class _Tokens:
    """For each token: its sequence, its place in it, and that sequence's length without padding."""

    sequence: Tensor
    position: Tensor
    length: Tensor

    @property
    def is_real(self) -> Tensor:
        return (self.position >= 0) & (self.position < self.length)


@dataclass(frozen=True, kw_only=True)
class _Attention:
    """What both passes are told. Its methods work on `[batch, head, token, width]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    cu_seqlens_q_padded: Tensor | None
    cu_seqlens_kv_padded: Tensor | None
    attn_scale: float | None
    dropout: float
    qkv_layout: str
    attn_bias_type: str
    attn_mask_type: str
    window_size: tuple[int, int]
    softmax_type: str = "vanilla"
    bottom_right_diagonal: bool | None = None
    o_format: str | None = None
    do_format: str | None = None

    def __post_init__(self) -> None:
        formats = {"".join(filter(str.isalpha, part)) for part in self.qkv_layout.split("_")}
        refuse(
            "fused attention",
            bias=self.attn_bias_type != "no_bias",
            mixed_formats=len((formats | {self.o_format, self.do_format}) - {None}) > 1,
        )

    @property
    def format(self) -> str:
        return "".join(filter(str.isalpha, self.qkv_layout.partition("_")[0]))

    @property
    def scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.attn_scale is None else self.attn_scale

    def heads_first(self, x: Tensor) -> Tensor:
        if self.format == "thd":
            return widened(x).transpose(0, 1)[None]
        return widened(x).permute([self.format.index(axis) for axis in "bhsd"])

    def as_given(self, x: Tensor) -> Tensor:
        if self.format == "thd":
            return x[0].transpose(0, 1).contiguous()
        return x.permute(["bhsd".index(axis) for axis in self.format]).contiguous()

    def for_each_query_head(self, x: Tensor) -> Tensor:
        return self.heads_first(x).repeat_interleave(self.q.shape[-2] // x.shape[-2], dim=1)

    def for_each_key_head(self, grad: Tensor) -> Tensor:
        return torch.unflatten(grad, 1, (self.k.shape[-2], -1)).sum(2)

    def tokens(self, x: Tensor, cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None) -> _Tokens:
        """Each field is `[batch, token]`, or broadcasts to it."""
        if self.format == "thd":
            starts = cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded
            index = torch.arange(len(x))[None]
            sequence = torch.bucketize(index, starts[1:-1].long(), right=True)
            return _Tokens(sequence, index - starts[sequence], cu_seqlens.diff()[sequence])
        size = x.shape[self.format.index("s")]
        lengths = cu_seqlens.diff() if "padding" in self.attn_mask_type else torch.tensor([size])
        return _Tokens(torch.zeros(1, 1), torch.arange(size)[None], lengths[:, None])

    def scores(self) -> tuple[Tensor, Tensor]:
        """The masked logits, and which of their rows are not padding."""
        query = self.tokens(self.q, self.cu_seqlens_q, self.cu_seqlens_q_padded)
        key = self.tokens(self.k, self.cu_seqlens_kv, self.cu_seqlens_kv_padded)
        ahead = key.position[:, None] - query.position[..., None]
        if self.bottom_right_diagonal or "bottom_right" in self.attn_mask_type:
            ahead = ahead - (key.length[:, None] - query.length[..., None])
        left, right = self.window_size
        right = 0 if "causal" in self.attn_mask_type else right

        seen = key.sequence[:, None] == query.sequence[..., None]
        seen = seen & key.is_real[:, None] & query.is_real[..., None]
        if left >= 0:
            seen = seen & (ahead >= -left)
        if right >= 0:
            seen = seen & (ahead <= right)
        logits = self.scale * self.heads_first(self.q) @ self.for_each_query_head(self.k).mT
        return logits.masked_fill(~seen[:, None], -math.inf), query.is_real[:, None, :, None]

    def kept(self, shape: torch.Size, seed: Tensor) -> Tensor | float:
        """Dropout's factors, which the backward pass draws again from the seed."""
        if not seed.numel():
            return 1.0
        draws = torch.rand(shape, generator=torch.Generator().manual_seed(int(seed)))
        return (draws >= self.dropout) / (1 - self.dropout)


def _probabilities(scores: Tensor, log_sum: Tensor) -> Tensor:
    return torch.where(scores == -math.inf, 0.0, (scores - log_sum).exp())


def fused_attn_fwd(
    *,
    is_training: bool,
    softmax_offset: Tensor | None = None,
    return_max_logit: bool = False,
    **shared: Any,
) -> tuple[Any, ...]:
    """The output, what the backward pass needs and, if asked for, each head's largest logit."""
    attention = _Attention(**shared)
    scores, is_real = attention.scores()
    log_sum = scores.logsumexp(-1, keepdim=True)
    sinks = []
    if attention.softmax_type != "vanilla":
        assert softmax_offset is not None
        sinks.append(softmax_offset)
        log_sum = torch.logaddexp(log_sum, softmax_offset)
    log_sum = log_sum.masked_fill(~is_real, 0)  # merging two infinite ones would give NaN

    drops = is_training and attention.dropout > 0
    seed = torch.randint(2**62, (1,)) if drops else torch.empty(0, dtype=torch.long)
    weights = _probabilities(scores, log_sum) * attention.kept(scores.shape, seed)
    out = attention.as_given(weights @ attention.for_each_query_head(attention.v))
    out = out.to(attention.q.dtype)
    saved = [attention.as_given(log_sum) if attention.format == "thd" else log_sum, seed, *sinks]
    return (out, saved, scores.amax((0, 2, 3)).to(out.dtype)) if return_max_logit else (out, saved)


def fused_attn_bwd(
    *, o: Tensor, d_o: Tensor, aux_ctx_tensors: Sequence[Tensor], **shared: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of the queries, keys, values, bias and, if there is one, softmax offset."""
    attention = _Attention(**shared)
    q, k, v = attention.q, attention.k, attention.v
    log_sum, seed, *sinks = aux_ctx_tensors
    if attention.format == "thd":
        log_sum = attention.heads_first(log_sum)
    scores, is_real = attention.scores()
    probabilities, kept = _probabilities(scores, log_sum), attention.kept(scores.shape, seed)

    out, grad_out = (attention.heads_first(x.reshape(*q.shape[:-1], -1)) for x in (o, d_o))
    grad_out = grad_out.masked_fill(~is_real, 0)
    along_out = (grad_out * out).sum(-1, keepdim=True)
    grad_probabilities = kept * (grad_out @ attention.for_each_query_head(v).mT)
    grad_scores = attention.scale * probabilities * (grad_probabilities - along_out)

    grads = (
        grad_scores @ attention.for_each_query_head(k),
        attention.for_each_key_head(grad_scores.mT @ attention.heads_first(q)),
        attention.for_each_key_head((kept * probabilities).mT @ grad_out),
    )
    grad_q, grad_k, grad_v = (attention.as_given(grad).to(q.dtype) for grad in grads)
    if (axis := attention.qkv_layout.rpartition("_")[2].find("2")) >= 0:
        # Interleaved like the keys and values: before 2.8, the ring reads both through one pointer.
        grad_k, grad_v = torch.stack((grad_k, grad_v), axis).unbind(axis)
    if attention.softmax_type == "vanilla":
        return grad_q, grad_k, grad_v, None
    grad_sink = -((sinks[-1] - log_sum).exp() * along_out).sum((0, 2), keepdim=True)
    return grad_q, grad_k, grad_v, None, grad_sink


ARGUMENTS = frozenset(_Attention.__dataclass_fields__) | {
    *("is_training", "softmax_offset", "return_max_logit"),
    *("o", "d_o", "aux_ctx_tensors"),
}
