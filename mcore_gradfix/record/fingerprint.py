"""Reduce a gradient to numbers that do not depend on how it is cut up or ordered.

No framework is asked how it splits a tensor, because most faults lie in that very knowledge. A
weight has the same value wherever a layout puts it, so its value serves as its address. Each
element of the gradient is added to the bucket that its weight hashes to, with a sign: a count
sketch. The sketches of shards add up to that of the whole, and the distance between two estimates
that between the gradients to about 10%. The norm is stored too, so a wrong factor is exact.

The sum of a tensor's hashes is its digest. Equal totals show that two runs began from the same
weights. An fp32 model and its cast to bf16 have the same digests, but a cast to fp16 does not.

A constant weight, such as a new `lora_B`, has only one address. Its gradient gets sums of its own,
which ignore the elements' order, and estimate an error within a factor of five.

Only elementwise operations, `sum` and `scatter_add_` are used, on the gradient's device.
"""

import math
import operator
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patching.framework import LocalParameter
from .file import BUCKETS, FREQUENCIES, Part

ADDRESSES = 2 * BUCKETS
# Odd, so that it permutes 16 bits, and so that opposite weights get opposite signs: the gradient's
# mean then cancels in each bucket. Its product with 16 bits fits int32.
_MULTIPLIER = 40503
_ADDRESS_SHIFT = 16 - BUCKETS.bit_length()
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 2**16, 2**20  # the cache's size; few kernel launches
_ROW = 2**12  # each row has its own buckets, or a device's threads would all queue for the same
_OPERANDS = {
    number: torch.tensor(number, dtype=torch.int32, device="cpu")
    for number in (_MULTIPLIER, 0xFFFF, _ADDRESS_SHIFT, 1)
}
_FREQUENCIES = torch.tensor(FREQUENCIES, dtype=torch.float32, device="cpu").view(-1, 1)
_TINY = torch.finfo(torch.float32).tiny
_CHUNKS_A_SUM = 16  # with more in the same buckets, their rounding would grow with the tensor


class Addressed(NamedTuple):
    """What the weights of the first step say. Later ones differ between runs, by rounding."""

    digest: int
    is_constant: bool
    addresses: Tensor | None
    """On the host."""


def chunks(tensor: Tensor, size: int | None = None) -> Sequence[Tensor]:
    size = size or _chunk_size(tensor)
    return tensor.split(size) if tensor.numel() > size else (tensor,)


def _chunk_size(tensor: Tensor) -> int:
    return _CHUNK_ON_CPU if tensor.is_cpu else _CHUNK_ON_DEVICE


def _operand(number: int, beside: Tensor) -> Any:
    """For a number, torch makes two tensors in each call, which takes as long as a small kernel."""
    return _OPERANDS[number] if beside.is_cpu else number


def hashed(values: Tensor) -> Tensor:
    """16 bits each, and 0 for zero. Rounded to bf16, so that runs in two dtypes agree."""
    bits = values.bfloat16().view(torch.int16).int()
    return bits.mul_(_operand(_MULTIPLIER, bits)).bitwise_and_(_operand(0xFFFF, bits))


def address_of(hashes: Tensor) -> Tensor:
    addresses: Tensor = hashes >> _operand(_ADDRESS_SHIFT, hashes)
    return addresses.long()


def flat(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "_fp8_dtype") or hasattr(tensor, "_fp4_dtype"):  # Transformer Engine's
        tensor = tensor.dequantize()
    tensor = tensor.detach()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def fingerprint(
    held: LocalParameter, earlier: Addressed | None = None, keep: bool = False
) -> tuple[Part, Addressed]:
    """With `keep`, the second result can serve as `earlier` on a later step."""
    with torch._C.DisableTorchFunction():  # a mode would run Python for each operation
        weights = flat(held.weights)
        gradient = None if held.gradient is None else flat(held.gradient)
        # Each operation then skips autograd's bookkeeping. A subclass's views may need that.
        with torch.inference_mode({type(weights), type(gradient)} <= {Tensor, type(None)}):
            return _fingerprint(held, weights, gradient, earlier, keep)


def _fingerprint(
    held: LocalParameter,
    weights: Tensor,
    gradient: Tensor | None,
    earlier: Addressed | None,
    keep: bool,
) -> tuple[Part, Addressed]:
    size, start = weights.numel(), held.start
    stop = size if gradient is None else start + gradient.numel()
    if stop > size:
        raise ValueError(f"its gradient ends at element {stop}, and its weights at {size}")

    sketch = None
    if gradient is not None and stop > start:  # with offloading, only one of them is on the host
        sketch = _Sketch(gradient, max(_chunk_size(weights), _chunk_size(gradient)))
    if earlier is None:
        earlier = _read_weights(weights, start, stop, sketch, keep)
    elif earlier.addresses is not None and sketch:
        for addresses in chunks(earlier.addresses, sketch.chunk_size):
            sketch.add(addresses)

    values = array("f")
    if held.is_trained:
        scale = float(held.scale)
        found = sketch.result() if sketch else [0.0] * (1 + BUCKETS)
        if earlier.is_constant:
            found += _spectrum(weights[:0] if gradient is None else gradient, scale)
        values.extend([value / scale for value in found])
    return Part(held.name, size, earlier.digest, start, stop, held.addends, values), earlier


def _read_weights(
    weights: Tensor, start: int, stop: int, sketch: "_Sketch | None", keep: bool
) -> Addressed:
    """One pass gives the digest of them all, and the addresses of those from `start` to `stop`."""
    size, chunk_size = weights.numel(), sketch.chunk_size if sketch else _chunk_size(weights)
    keep = keep and stop > start
    kept = torch.empty(stop - start, dtype=torch.uint8, device="cpu") if keep else None
    to_fill = iter(() if kept is None else chunks(kept, chunk_size))
    sums: list[Tensor] = []
    for first, last, has_gradient in ((0, start, False), (start, stop, True), (stop, size, False)):
        if first == last:
            continue
        for chunk in chunks(weights if last - first == size else weights[first:last], chunk_size):
            hashes = hashed(chunk)
            if has_gradient and (sketch or keep):
                addresses = hashes >> _operand(_ADDRESS_SHIFT, hashes)
                if sketch:
                    sketch.add(addresses)
                if keep:
                    next(to_fill).copy_(addresses.byte())
                del addresses
            # 31 bits, so that sums over different weights hardly ever meet.
            hashes.mul_(hashes >> _operand(1, hashes))
            if not sums:
                sums.append(hashes[0].long())
            sums.append(hashes.sum())
            del hashes  # the next chunk then gets the same memory, which is still in the cache
    of_first, *parts = torch.stack(sums).tolist() if sums else [0]
    digest = sum(parts)
    return Addressed(digest, digest == of_first * size, kept)


class _Sketch:
    """Is given the addresses of the gradient's elements, a chunk at a time and in order."""

    def __init__(self, gradient: Tensor, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self._chunks = iter(chunks(gradient, chunk_size))
        # A power of two, so that the last chunk is likely to fill several too.
        self._rows = 1 << ((min(gradient.numel(), chunk_size) - 1) // _ROW).bit_length()
        self._buckets = gradient.new_zeros(self._rows, ADDRESSES, dtype=torch.float32)
        self._sums: list[Tensor] = []
        self._squares: list[Tensor] = []

    def add(self, addresses: Tensor) -> None:
        values = next(self._chunks).float()
        if self._squares and len(self._squares) % _CHUNKS_A_SUM == 0:
            self._sums.append(self._buckets.sum(0))
            self._buckets.zero_()
        rows = math.gcd(values.numel(), self._rows)
        addresses = addresses.to(values.device).view(rows, -1)
        self._buckets.scatter_add_(1, addresses.long(), values.view(rows, -1))
        self._squares.append((values * values).sum(0, True))

    def result(self) -> list[float]:
        """The norm, then the buckets."""
        if not self._squares:
            return [0.0] * (1 + BUCKETS)
        sums = self._buckets.sum(0)
        if self._sums:
            sums += torch.stack(self._sums).sum(0)
        found = torch.cat((sums, *self._squares)).tolist()  # one wait for the device
        signed = map(operator.sub, found[:BUCKETS], found[BUCKETS:ADDRESSES])
        return [math.sqrt(sum(found[ADDRESSES:])), *signed]


def _spectrum(gradient: Tensor, scale: float) -> list[float]:
    """For constant weights, which all have one address: the sums of g * exp(i * f * log|g|).

    Like the buckets they add up over shards, and a small change of g moves them by as much. The
    logarithm is of the gradient without its `scale`, and the factor in front is not.
    """
    frequencies = _FREQUENCIES.to(gradient.device)
    sums: list[Tensor] = []
    for chunk in chunks(gradient):
        values = chunk.float()
        sizes = values.abs() if scale == 1 else (values / scale).abs_()
        angles = sizes.clamp_(min=_TINY).log_() * frequencies
        sums += angles.cos().mul_(values).sum(1), angles.sin_().mul_(values).sum(1)
    found = torch.stack(sums).tolist()
    return [sum(row[f] for row in found[i::2]) for f in range(len(FREQUENCIES)) for i in (0, 1)]
