"""Reduce a gradient or an update to numbers that do not depend on how it is cut up or ordered.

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

import contextlib
import math
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patching.framework import LocalParameter
from .file import BUCKETS, FREQUENCIES, UNIT_ROUNDOFF, Part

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
    addresses: Tensor
    """On the host, of the weights whose gradient this rank has."""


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


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch.no_grad():  # a mode would run Python for each call
        yield


def _range_of(held: LocalParameter) -> tuple[Tensor, slice]:
    """The rank's weights, and those of them whose gradient it has."""
    weights = flat(held.weights)
    stop = len(weights) if held.gradient is None else held.start + len(flat(held.gradient))
    if stop > len(weights):
        raise ValueError(f"its gradient ends at element {stop}, and its weights at {len(weights)}")
    return weights, slice(held.start, stop)


@_reading()
def addressed(held: LocalParameter) -> Addressed:
    weights, own = _range_of(held)
    own = own if held.is_trained else slice(0, 0)
    addresses = torch.empty(own.stop - own.start, dtype=torch.uint8, device="cpu")
    to_fill = iter(chunks(addresses, _chunk_size(weights)))
    sums = [hashed(weights[:1]).long().sum()]
    sums[0] *= sums[0] >> 1
    for piece, is_own in ((weights[: own.start], 0), (weights[own], 1), (weights[own.stop :], 0)):
        for chunk in chunks(piece) if len(piece) else ():
            hashes = hashed(chunk)
            if is_own:
                next(to_fill).copy_((hashes >> _operand(_ADDRESS_SHIFT, hashes)).byte())
            # 31 bits, so that sums over different weights hardly ever meet.
            sums.append(hashes.mul_(hashes >> _operand(1, hashes)).sum())
    of_first, *parts = torch.stack(sums).tolist()
    return Addressed(sum(parts), sum(parts) == of_first * len(weights), addresses)


@_reading()
def fingerprint(held: LocalParameter, known: Addressed) -> Part:
    """Of its gradient."""
    weights, own = _range_of(held)
    values: Sequence[float] = ()
    if held.is_trained:
        pieces = () if held.gradient is None else chunks(flat(held.gradient))
        values = _sketch(pieces, known, float(held.scale))
    part = Part(held.name, len(weights), known.digest, own.start, own.stop, held.addends, values)
    clipped_by = None if held.clipped_by is None else float(held.clipped_by)
    return part._replace(clipped_by=clipped_by, is_shard=held.is_shard)


class WeightsBefore:
    """A copy on the host, to tell what the update adds."""

    def __init__(self, held: LocalParameter, part: Part, known: Addressed) -> None:
        self._source = held.weights if held.master is None else held.master
        self._own = (
            slice(part.start, part.stop) if held.master is None else slice(len(known.addresses))
        )
        self._part, self._known = part, known
        with _reading():
            self._copy = flat(self._source)[self._own].to("cpu", copy=True)

    @_reading()
    def with_the_change(self) -> Part:
        after, squares = flat(self._source)[self._own], []

        def changes() -> Iterator[Tensor]:
            for new, old in zip(chunks(after), chunks(self._copy, _chunk_size(after)), strict=True):
                new = new.float()
                squares.append((new * new).sum())
                yield new - old.to(new.device)

        change = _sketch(changes(), self._known)
        is_fp8 = hasattr(self._source, "_fp8_dtype")
        spacing = max(torch.finfo(torch.float32).eps, torch.finfo(after.dtype).eps)
        roundoff = UNIT_ROUNDOFF["fp8"] if is_fp8 else spacing / 2
        rounding = roundoff * math.sqrt(float(torch.stack(squares).sum()))
        return self._part._replace(change=change, rounding=rounding)


def _sketch(pieces: Iterable[Tensor], known: Addressed, scale: float = 1.0) -> "array[float]":
    """The norm, the buckets and the spectrum of the pieces end to end, without their `scale`."""
    done, size = 0, len(known.addresses)
    buckets: Tensor | None = None
    sums: list[Tensor] = []
    squares: list[Tensor] = []
    waves: list[Tensor] = []
    for piece in pieces:
        values = piece.float()
        if buckets is None:  # a power of two, so that the last piece is likely to fill several too
            rows = 1 << ((min(size, len(values)) - 1) // _ROW).bit_length()
            buckets = values.new_zeros(rows, ADDRESSES)
        elif len(squares) % _CHUNKS_A_SUM == 0:
            sums.append(buckets.sum(0))
            buckets.zero_()
        rows = math.gcd(len(values), len(buckets))
        addresses = known.addresses[done : (done := done + len(values))].to(values.device)
        buckets.scatter_add_(1, addresses.long().view(rows, -1), values.view(rows, -1))
        squares.append((values * values).sum(0, True))
        if known.is_constant:
            waves.append(_spectrum(values, scale))
    if buckets is None:
        return array("f", [0.0] * (1 + BUCKETS + 2 * len(FREQUENCIES) * known.is_constant))
    total = torch.stack((*sums, buckets.sum(0))).sum(0)
    found = torch.cat((total, *squares)).tolist()  # one wait for the device
    signed = map(operator.sub, found[:BUCKETS], found[BUCKETS:ADDRESSES])
    spectrum = map(sum, zip(*torch.stack(waves).tolist(), strict=True)) if waves else ()
    numbers = math.sqrt(sum(found[ADDRESSES:])), *signed, *spectrum
    return array("f", [each / scale for each in numbers])


def _spectrum(values: Tensor, scale: float) -> Tensor:
    """For constant weights, which all have one address: the sums of g * exp(i * f * log|g|).

    Like the buckets they add up over shards, and a small change of g moves them by as much. The
    logarithm is of the gradient without its `scale`, and the factor in front is not.
    """
    sizes = values.abs() if scale == 1 else (values / scale).abs_()
    angles = sizes.clamp_(min=_TINY).log_() * _FREQUENCIES.to(values.device)
    real, imaginary = angles.cos().mul_(values).sum(1), angles.sin_().mul_(values).sum(1)
    return torch.stack((real, imaginary), 1).view(-1)
