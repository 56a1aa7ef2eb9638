"""Reduce a gradient to numbers that do not depend on how it is cut up or ordered.

A weight has the same value wherever a layout puts it, so its value serves as its address. Each
element of the gradient is added to the bucket that its weight hashes to, with a sign: a count
sketch. The sketches of shards add up to that of the whole. docs/record.md has the method.

Only elementwise operations, `sum` and `scatter_add_` are used, on the gradient's device.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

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


class Addressed(NamedTuple):
    """What the weights of the first step say. Later ones differ between runs, by rounding."""

    digest: int
    is_constant: bool
    addresses: Tensor | None
    """On the host."""


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    yield from tensor.split(_CHUNK_ON_CPU if tensor.device.type == "cpu" else _CHUNK_ON_DEVICE)


def hashed(values: Tensor) -> Tensor:
    """16 bits each, and 0 for zero. Rounded to bf16, so that runs in two dtypes agree."""
    bits = values.to(torch.bfloat16).view(torch.int16).to(torch.int32)
    return bits.mul_(_MULTIPLIER).bitwise_and_(0xFFFF)


def address_of(hashes: Tensor) -> Tensor:
    return (hashes >> _ADDRESS_SHIFT).long()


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
        return _fingerprint(held, earlier, keep)


def _fingerprint(
    held: LocalParameter, earlier: Addressed | None, keep: bool
) -> tuple[Part, Addressed]:
    weights = flat(held.weights)
    gradient = weights[:0] if held.gradient is None else flat(held.gradient)
    start = held.start
    stop = len(weights) if held.gradient is None else start + len(gradient)
    if stop > len(weights):
        raise ValueError(f"its gradient ends at element {stop}, and its weights at {len(weights)}")

    sketch = _Sketch(gradient)
    if earlier is None:
        earlier = _read_weights(weights, start, stop, sketch, keep)
    elif earlier.addresses is not None and len(gradient):
        for addresses in chunks(earlier.addresses):
            sketch.add(addresses.to(gradient.device).long())

    values = array("f")
    if held.is_trained:
        scale = float(held.scale)
        values.extend(value / scale for value in sketch.result())
        if earlier.is_constant:
            values.extend(_spectrum(gradient, scale))
    identity = held.name, len(weights), earlier.digest
    return Part(*identity, start, stop, held.addends, values), earlier


def _read_weights(
    weights: Tensor, start: int, stop: int, sketch: "_Sketch", keep: bool
) -> Addressed:
    """One pass gives the digest of them all, and the addresses of those from `start` to `stop`."""
    digests, kept = [], []
    for section, has_gradient in _sections(weights, start, stop):
        for chunk in chunks(section):
            hashes = hashed(chunk)
            if has_gradient:
                addresses = address_of(hashes)
                sketch.add(addresses)
                if keep:
                    kept.append(addresses.to(torch.uint8).cpu())
            digests.append(_scrambled(hashes).sum())
    digests.append(_scrambled(hashed(weights[:1])).sum())
    *parts, first = torch.stack(digests).tolist()
    digest = sum(parts)
    return Addressed(digest, digest == first * len(weights), torch.cat(kept) if kept else None)


def _sections(weights: Tensor, start: int, stop: int) -> Iterator[tuple[Tensor, bool]]:
    sections = (weights[:start], False), (weights[start:stop], True), (weights[stop:], False)
    return (each for each in sections if len(each[0]))


def _scrambled(hashes: Tensor) -> Tensor:
    """31 bits, so that sums over different weights hardly ever meet. It overwrites `hashes`."""
    return hashes.mul_(hashes >> 1)


class _Sketch:
    """Is given the addresses of the gradient's elements, in order."""

    def __init__(self, gradient: Tensor) -> None:
        self._gradient, self._done = gradient, 0
        self._sums: list[Tensor] = []
        self._squares: list[Tensor] = []

    def add(self, addresses: Tensor) -> None:
        values = self._gradient[self._done : self._done + len(addresses)].float()
        if not len(values):
            return
        self._done += len(values)
        shape = (-1, _ROW if len(values) % _ROW == 0 else len(values))
        rows = values.view(shape)
        buckets = rows.new_zeros(len(rows), ADDRESSES)
        buckets.scatter_add_(1, addresses.to(values.device).view(shape), rows)
        self._sums.append(buckets.sum(0))
        self._squares.append(values.square().sum())

    def result(self) -> list[float]:
        """The norm, then the buckets."""
        if not self._sums:
            return [0.0] * (1 + BUCKETS)
        sums, squares = torch.stack(self._sums).sum(0), torch.stack(self._squares).sum(0, True)
        found: list[float] = torch.cat((squares.sqrt(), sums[:BUCKETS] - sums[BUCKETS:])).tolist()
        return found


def _spectrum(gradient: Tensor, scale: float) -> list[float]:
    """For constant weights, which all have one address: the sums of g * exp(i * f * log|g|).

    Like the buckets they add up over shards, and a small change of g moves them by as much.
    """
    sums = [gradient.new_zeros(2 * len(FREQUENCIES), dtype=torch.float32)]
    for chunk in chunks(gradient) if len(gradient) else ():
        values = chunk.float() / scale
        logs = values.abs().clamp_(min=torch.finfo(torch.float32).tiny).log_()
        waves = (wave(logs * f) for f in FREQUENCIES for wave in (torch.cos, torch.sin))
        sums.append(torch.stack([wave.mul_(values).sum() for wave in waves]))
    found: list[float] = torch.stack(sums).sum(0).tolist()
    return found
