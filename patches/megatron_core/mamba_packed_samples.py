"""Tell Mamba's kernel where each packed sample starts.

Megatron works that out only if `PackedSeqParams` is made with `total_tokens`, and ms-swift sets
that afterwards. The state and the convolution then run on from one sample into the next.

To see it, run `mcore-gradfix check --against transformers --unpatched` on Nemotron-H's config.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom


def _forward(context: Context, wrapped: Any, mixer: Any, *args: Any, **kwargs: Any) -> Any:
    packing: Any = kwargs.get("packed_seq_params")
    if getattr(packing, "seq_idx", ...) is None:
        import torch

        hidden = args[0] if args else kwargs["hidden_states"]
        groups = mixer.pg_collection
        tokens = (
            len(hidden)
            * groups.cp.size()
            * (groups.tp.size() if mixer.config.sequence_parallel else 1)
        )
        padded = packing.cu_seqlens_q_padded
        ends = (packing.cu_seqlens_q if padded is None else padded)[1:]
        places = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
        packing.seq_idx = torch.bucketize(places, ends, right=True, out_int32=True)[None]
        context.note("started Mamba anew at each packed sample", log=True)
    return wrapped(mixer, *args, **kwargs)


PATCH = Patch(
    name="mamba_packed_samples",
    fault="Mamba's state runs on from one packed sample into the next, on any layout",
    trigger="Nemotron-H through ms-swift, with padding_free, which is the default, or packing",
    symptom=Symptom(("direction",), tensors=("*.mixer.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.17.1", "0.19.2"),
    idempotent=True,
    hooks=(
        Hook(
            "megatron.core.ssm.mamba_mixer",
            "MambaMixer.forward",
            _forward,
            takes=("hidden_states", "packed_seq_params"),
        ),
    ),
)
