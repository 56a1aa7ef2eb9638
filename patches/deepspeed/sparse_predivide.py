"""Keep `gradient_predivide_factor` out of sparse gradients.

Dense gradients are divided by it before the sum and multiplied after. Sparse ones are only
multiplied. They are gathered and not summed, so they have no use for it at all.
"""

from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, mentions, overridden


def _sparse_allreduce(
    context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any
) -> Any:
    factor = engine.gradient_predivide_factor()
    applies = factor != 1 and engine.postscale_gradients() and engine.gradient_average
    if not applies or not mentions(wrapped, "gradient_predivide_factor"):
        return wrapped(engine, *args, **kwargs)

    sparse = (m.weight for m in engine.module.modules() if _has_sparse_gradient(engine, m))
    what = f"with sparse gradients reduced without the predivide factor (removed x{factor:g})"
    context.changed_in(engine, what, sparse)
    context.announce()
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
    upstream=(),
    package="deepspeed",
    affected=Releases("0.14.2", "0.20.3"),
    hooks=(
        Hook("deepspeed.runtime.engine", "DeepSpeedEngine.sparse_allreduce", _sparse_allreduce),
    ),
)
