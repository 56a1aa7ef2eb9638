"""Let real token ids index a small vocabulary, by taking them modulo its size.

So the script keeps its tokenizer, its special tokens and data that are tokens already.
"""

import functools
from typing import Any

import torch
import transformers
from torch.nn import functional


def fold_ids(size: int) -> None:
    def folded(ids: Any) -> Any:
        is_ids = isinstance(ids, torch.Tensor) and not ids.is_floating_point()
        return torch.where(ids < 0, ids, ids % size) if is_ids else ids

    def fold(owner: Any, name: str, place: int, keyword: str, is_due: Any) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_due(*args, **kwargs):
                if keyword in kwargs:
                    kwargs[keyword] = folded(kwargs[keyword])
                else:
                    args = (*args[:place], folded(args[place]), *args[place + 1 :])
            return original(*args, **kwargs)

        setattr(owner, name, call)

    def has_classes(input: Any, *_: Any, **__: Any) -> bool:
        return bool(input.shape[min(1, input.dim() - 1)] == size)

    def is_along_it(input: Any, dim: int, *_: Any, **__: Any) -> bool:
        return bool(input.dim() and input.shape[dim] == size)

    for loss in ("cross_entropy", "nll_loss"):
        fold(functional, loss, 1, "target", has_classes)
    for owner in (torch, torch.Tensor):
        fold(owner, "gather", 2, "index", is_along_it)

    init = torch.nn.Embedding.__init__

    @functools.wraps(init)
    def init_embedding(
        self: Any,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: Any = None,
        *a: Any,
        **k: Any,
    ) -> None:
        is_folded = num_embeddings == size
        padding_idx = padding_idx % size if is_folded and padding_idx else padding_idx
        init(self, num_embeddings, embedding_dim, padding_idx, *a, **k)
        if is_folded:  # before a hook that shards it
            self.register_forward_pre_hook(lambda _, ids: tuple(map(folded, ids)))

    torch.nn.Embedding.__init__ = init_embedding  # type: ignore[method-assign]

    def keep_size(model: Any, *_: Any, **__: Any) -> Any:
        return model.get_input_embeddings()

    transformers.PreTrainedModel.resize_token_embeddings = keep_size
