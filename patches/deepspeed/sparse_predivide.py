"""Keep `gradient_predivide_factor` out of sparse gradients.

Dense gradients are divided by it before the sum and multiplied after. Sparse ones are only
multiplied. They are gathered and not summed, so they have no use for it at all.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    overridden,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Inert, trial_of

from ._trials import on_alike_ranks, reducing_engine

_MODULE, _CLASS = "deepspeed.runtime.engine", "DeepSpeedEngine"
_METHOD = f"{_CLASS}.sparse_allreduce"


@trial_of(_MODULE, _METHOD)
def _examine(_: Any) -> Examination:
    """Tried from the method that is given all the gradients, with a factor of 8."""
    import torch

    with on_alike_ranks(_METHOD) as trial:
        engine = reducing_engine(
            trial,
            {},
            gradient_predivide_factor=lambda: 8.0,
            sparse_all_gather=lambda own, ranks: [own] * ranks,
        )
        values = torch.ones(1, dtype=torch.float32)
        sparse = Blank(indices=torch.zeros(1), values=values, is_sparse=True)
        vars(sparse).update(orig_dense_tensor=Blank(), to_coo_tensor=Inert())
        engine._reduce_non_expert_gradients([sparse], 1)
        factor = float(sparse.values.sum())
    if factor == 1:
        return fixed("this release keeps the factor out of sparse gradients")
    if factor == 8:
        return faulty("a sparse gradient is multiplied by the factor")
    return unknown(f"{_METHOD} scales in a way that we do not know")


def _sparse_allreduce(
    context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any
) -> Any:
    factor = engine.gradient_predivide_factor()
    applies = factor != 1 and engine.postscale_gradients() and engine.gradient_average
    if not applies:
        return wrapped(engine, *args, **kwargs)

    sparse = (m.weight for m in engine.module.modules() if _has_sparse_gradient(engine, m))
    what = f"with sparse gradients reduced without the predivide factor (removed x{factor:g})"
    context.changed_in(engine, what, sparse)
    with overridden(engine, "gradient_predivide_factor", lambda: 1.0):
        return wrapped(engine, *args, **kwargs)


def _has_sparse_gradient(engine: Any, module: Any) -> bool:
    from torch import nn

    compressed = getattr(engine, "sparse_tensor_module_names", ())  # older releases only
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and bool(module.sparse or compressed)


PATCH = Patch(
    name="sparse_predivide",
    fault="Sparse gradients are multiplied by gradient_predivide_factor",
    trigger="ZeRO-0 with sparse embeddings and a gradient_predivide_factor other than 1",
    symptom=Symptom(("factor",), needs=("ZeRO-0", "predivided")),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.14.2", "0.20.4"),
    examine=_examine,
    hooks=(Hook(_MODULE, _METHOD, _sparse_allreduce),),
)
