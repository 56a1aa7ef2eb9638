"""A tokenizer with one token for each byte, and the real model's special tokens.

The real vocabulary would make the output layer most of the work.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..inputs.fields import Fields
from ..inputs.files import read_settings

VOCAB_SIZE = 512
_MAX_BYTES = 200_000_000
_MAX_UNNAMED = 128
_NEVER_USED = re.compile(r"reserved|unused|place.?holder|SPECIAL_\d", re.IGNORECASE)
_ID_FIELD = re.compile(r"_token_(id|index)$")
_NAMED_TOKENS = ("extra_special_tokens", "model_specific_special_tokens")
_KEPT = ("chat_template", "processor_class", "padding_side")
# For a model that has only its config. These are Qwen's, and another chat format is spelled out.
_USUAL = {
    "eos_token_id": "<|im_end|>",
    "pad_token_id": "<|endoftext|>",
    "bos_token_id": "<|im_start|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_ANSWERS = ("yes", "no")  # of a generative reranker, which needs each to be one token


def write_tokenizer(source: Path, config: Fields, folder: Path) -> dict[int, int]:
    """Renumbers the special tokens in `config`, and returns the new number for each real one."""
    settings = _read_if_there(source / "tokenizer_config.json")
    real = _added_tokens(source, settings)
    kept = {name: settings[name] for name in _KEPT if name in settings}
    named = {k: _text(v) for k, v in settings.items() if k.endswith("_token") and _text(v)}
    for key in _NAMED_TOKENS:
        if isinstance(settings.get(key), dict):
            kept[key] = {name: _text(token) for name, token in settings[key].items()}
    named = {"eos_token": _USUAL["eos_token_id"], **named}
    named.setdefault("pad_token", _USUAL["pad_token_id"] if not real else named["eos_token"])

    for _, name, number in _token_ids(config):
        real.setdefault(number, _USUAL.get(name, f"<|{number}|>"))
    in_config = (real[number] for _, _, number in _token_ids(config))
    others = [token for token in real.values() if not _NEVER_USED.search(token)][:_MAX_UNNAMED]
    by_name = (token for key in _NAMED_TOKENS for token in kept.get(key, {}).values())
    special = [*named.values(), *by_name, *in_config, *others, *_USUAL.values()]

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*dict.fromkeys(special)])
    tokenizer.add_tokens([*_ANSWERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    written = {**kept, **named, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(written), "utf-8")

    found = {number: tokenizer.token_to_id(token) for number, token in real.items()}
    numbers = {number: new for number, new in found.items() if new is not None}
    for fields, name in {(id(f), name): (f, name) for f, name, _ in _token_ids(config)}.values():
        old = fields[name]
        fields[name] = [numbers.get(n, n) for n in old] if isinstance(old, list) else numbers[old]
    return numbers


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_settings(path, _MAX_BYTES) if path.exists() else {}


def _text(token: Any) -> Any:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _added_tokens(source: Path, settings: dict[str, Any]) -> dict[int, str]:
    if listed := settings.get("added_tokens_decoder"):
        return {int(number): _text(token) for number, token in listed.items()}
    listed = _read_if_there(source / "tokenizer.json").get("added_tokens", ())
    return {token["id"]: _text(token) for token in listed}


def _token_ids(config: Fields) -> Iterator[tuple[Fields, str, int]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _token_ids(value)
        elif _ID_FIELD.search(str(name)):
            numbers = value if isinstance(value, list) else [value]
            yield from ((config, name, n) for n in numbers if type(n) is int and n >= 0)
