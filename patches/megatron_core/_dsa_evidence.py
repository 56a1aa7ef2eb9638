"""Whether the indexer and its loss are the code in which the faults were measured."""

import contextlib
import functools
from typing import Any

from mcore_gradfix.patching import Unsupported, is_as_measured, target
from mcore_gradfix.patching.trial import Blank, Inert, Trial

from ._dsa import MODULE

# First Megatron's own, from 0.16 to 0.18, and then those that MindSpeed puts in their place.
_MEASURED = {
    "DSAttention.forward": (
        *("da0010c2d6", "f275a02127"),
        *(
            "ac7eda9f11-52f324",
            "fd7512ca67-52f324",
            "140c227016-52f324",
            "1b8a3d8df1-52f324",
            "5800511c21-ebb72f",
        ),
    ),
    "compute_dsa_indexer_loss": ("22f1b37fa7", "67efe13daf"),
    "FusedDSAIndexerLoss.backward": ("4acd202829-a0af9f",),
    "bwd_fused_indexer_loss_naive": ("5b7927925a",),
}


def loss_is_a_plain_mean() -> bool:
    """Of one micro-batch, on every TP rank. A fix could divide it by either number."""
    return all(
        target(MODULE, name) is None or is_as_measured(MODULE, name, *fingerprints)
        for name, fingerprints in _MEASURED.items()
    )


class _Projected(Exception):
    """Ends the trial, with the number of tokens that the first projection got."""


@functools.cache
def gathers(indexer: type) -> bool:
    # Before 1.6, mcore-bridge passes the rotary table in a pair with the packing.
    for packing in (None, (None, None)):
        with contextlib.suppress(Unsupported):
            return _tokens_projected(indexer, packing) == 2
    return False


def _tokens_projected(indexer: type, packing: Any) -> int:
    """Where each of two ranks has one."""
    import torch

    def project(tokens: Any) -> None:
        raise _Projected(len(tokens))

    with Trial(
        indexer.__name__,
        gather_from_sequence_parallel_region=lambda own, **_: torch.cat([own, own]),
        get_args=Inert(),
    ) as trial:
        layer = trial.instance(
            indexer,
            config=Blank(sequence_parallel=True, rope_type="rope"),
            pg_collection=Blank(tp=Blank(size=lambda: 2)),
            rotary_pos_emb=Inert(),
            linear_wq_b=project,
        )
        forward = layer.forward_before_topk or layer.forward_with_scores
        try:
            forward(torch.ones(1, 1, 1), torch.ones(1, 1, 1), packed_seq_params=packing)
        except _Projected as projected:
            return int(projected.args[0])
    return 0
