"""The names that a rank's parameters have on one rank, where numbers do not start again at 0."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

EMBEDDING = "embedding.word_embeddings"
PEFT_COPY = r"\.modules_to_save\.[^.]+|\.original_module"
_OUTPUT_LAYER = re.compile(rf"(.*)output_layer((?:{PEFT_COPY})?\.weight)")
_DECODER_LAYER = re.compile(r"^(.*\bdecoder\.layers\.)\d+(?=\.)")
_LOCAL_EXPERT_NUMBER = re.compile(
    r"(?<=\.local_experts\.)\d+|(?<=\.weight)\d+$|(?<=\.bias)\d+$"  # sequential, then grouped
)


def globally_named(chunks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """`chunks` are unwrapped. The copy of a tied weight has the name of the embedding."""
    for chunk in chunks:
        first_experts = {
            f"{name}.": module.local_expert_indices[0]
            for name, module in chunk.named_modules()
            if "local_expert_indices" in vars(module) and "experts" in module._modules
        }
        is_tied = getattr(chunk, "share_embeddings_and_output_weights", False)
        named = dict(chunk.named_parameters())
        for name, parameter in named.items():
            if first := first_experts.get(name.partition(".experts.")[0] + "."):
                name = _with_experts_from(first, name)
            if layer := _DECODER_LAYER.match(name):
                if number := getattr(chunk.get_submodule(layer[0]), "layer_number", None):
                    name = f"{layer[1]}{number - 1}{name[layer.end() :]}"
            elif is_tied and (output := _OUTPUT_LAYER.fullmatch(name)):
                embedding = f"{output[1]}{EMBEDDING}"
                if any(other.startswith(embedding) for other in named):
                    continue  # MTP gives the last stage an embedding, which leaves this one unused
                name = f"{embedding}{output[2]}"
            yield name, parameter


def _with_experts_from(first: int, name: str) -> str:
    return _LOCAL_EXPERT_NUMBER.sub(lambda number: str(first + int(number[0])), name)
