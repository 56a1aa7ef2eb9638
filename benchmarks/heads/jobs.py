"""A `TrainerJob` for a model type and a head, from the type's default config."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from mcore_gradfix.check.shrink.any_config import shrink_config
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.transformers.weights import draw_weights
from mcore_gradfix.rigs.trainer.models import LENGTHS, loaded, texts
from mcore_gradfix.rigs.trainer.step import TrainerJob

VOCABULARY = 200
BALANCED = "CausalLM+balancing"
_MAX_PARAMETERS = 12_000_000
_SECOND, _END = 1600, 1
Samples = list[dict[str, Tensor]]


class Head(NamedTuple):
    model_type: str
    head: str

    def __str__(self) -> str:
        return f"{self.model_type}:{self.head}"

    @property
    def model_class(self) -> Any:
        found = _auto(self.head)._model_mapping[transformers.CONFIG_MAPPING[self.model_type]]
        return found[0] if isinstance(found, tuple | list) else found


def _auto(head: str) -> Any:
    return getattr(transformers, f"AutoModelFor{head.partition('+')[0]}")


def _padded(labels: str) -> Samples:
    """All to one length, since some models' outputs depend on their padding."""

    def padded(key: str, value: Tensor) -> Tensor:
        filler, missing = -100 if key == "labels" else 0, max(LENGTHS) - value.numel()
        return torch.nn.functional.pad(value, (0, missing), value=filler) if value.dim() else value

    return [{key: padded(key, value) for key, value in each.items()} for each in texts(labels)]


def _ended(_: Any) -> Samples:
    samples = _padded("classes")
    for length, each in zip(LENGTHS, samples, strict=True):
        each["input_ids"][length - 1] = _END
    return samples


def _spans(_: Any) -> Samples:
    ends = (
        {"start_positions": torch.tensor(n % 2), "end_positions": torch.tensor(2)} for n in LENGTHS
    )
    unlabelled = ({k: v for k, v in each.items() if k != "labels"} for each in _padded("classes"))
    return [text | end for text, end in zip(unlabelled, ends, strict=True)]


def _choices(_: Any) -> Samples:
    def doubled(value: Tensor) -> Tensor:
        return (
            torch.stack([value, (value > 0) * value.roll(1).clamp(min=1)]) if value.dim() else value
        )

    return [{key: doubled(value) for key, value in each.items()} for each in _padded("classes")]


def _with(key: str, shape: tuple[int, ...], labels: str) -> Samples:
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(shape, generator=generator) for _ in LENGTHS)
    return [{key: x, "labels": y["labels"]} for x, y in zip(drawn, _padded(labels), strict=True)]


def _images(config: Any, labels: str = "classes") -> Samples:
    size = getattr(getattr(config, "vision_config", config), "image_size", None) or 32
    size = tuple(size) if isinstance(size, list | tuple) else (size, size)
    return _with("pixel_values", (getattr(config, "num_channels", 3), *size), labels)


def _segments(config: Any) -> Samples:
    samples = _images(config)
    for length, each in zip(LENGTHS, samples, strict=True):
        each["labels"] = (each["pixel_values"][0] > 0).long()
        each["labels"][length:] = getattr(config, "semantic_loss_ignore_index", 255)
    return samples


def _speech(config: Any) -> Samples:
    shape = config.num_mel_bins, 2 * config.max_source_positions
    return _with("input_features", shape, "answers")


SAMPLES: Mapping[str, Callable[[Any], Samples]] = {
    **dict.fromkeys(("CausalLM", BALANCED, "ImageTextToText"), lambda _: _padded("answers")),
    **dict.fromkeys(("MaskedLM", "Seq2SeqLM"), lambda _: _padded("answers")),
    "SequenceClassification": _ended,
    "NextSentencePrediction": lambda _: _padded("classes"),
    "TokenClassification": lambda _: _padded("tags"),
    "QuestionAnswering": _spans,
    "MultipleChoice": _choices,
    "ImageClassification": _images,
    "SemanticSegmentation": _segments,
    "AudioClassification": lambda _: _with("input_values", (_SECOND,), "classes"),
    "CTC": lambda _: _with("input_values", (5 * _SECOND,), "tags"),
    "SpeechSeq2Seq": _speech,
}


def every_head() -> Iterator[Head]:
    for head in SAMPLES:
        for model_type in _auto(head)._model_mapping._model_mapping:
            is_moe = hasattr(transformers.CONFIG_MAPPING[model_type], "router_aux_loss_coef")
            if head != BALANCED or is_moe:
                yield Head(model_type, head)


def _fill_in(text: Any, source: str) -> None:
    """What a published config has, and a default one leaves open."""
    if getattr(text, "num_attention_heads", None) and getattr(text, "hidden_size", None):
        usual = {"head_dim": text.hidden_size // text.num_attention_heads, "num_experts_per_tok": 2}
        usual["num_key_value_heads"] = text.num_attention_heads
        vars(text).update({key: n for key, n in usual.items() if vars(text).get(key, n) is None})
    if "mrope_section" in source and "rope_type" in (getattr(text, "rope_parameters", None) or ()):
        text.rope_parameters.setdefault("mrope_section", [16, 24, 24])


def config_of(head: Head) -> Any:
    config = transformers.AutoConfig.for_model(head.model_type)
    if head.head in ("CausalLM", BALANCED) and head.model_class.config_class is not type(config):
        config = config.get_text_config()
    text = config.get_text_config()
    _fill_in(text, inspect.getsource(inspect.getmodule(head.model_class) or inspect))
    shrink_config(config, Layout(tp=2), VOCABULARY)
    for each in {id(config): config, id(text): text}.values():
        each.pad_token_id, each.eos_token_id, each.use_cache = 0, _END, False
        if getattr(each, "decoder_start_token_id", 0) is None or each.is_encoder_decoder:
            each.decoder_start_token_id = 1
    if head.head == BALANCED:
        text.output_router_logits, text.router_aux_loss_coef = True, 0.5
    for sizes, size in (("conv_dim", 16), ("tdnn_dim", 16)):
        if hasattr(config, sizes):
            setattr(config, sizes, [size] * len(getattr(config, sizes)))
    return config


@functools.cache
def job_of(head: Head) -> TrainerJob:
    config = config_of(head)
    with torch.device("meta"):
        size = sum(each.numel() for each in head.model_class(config).parameters())
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters after shrinking")

    torch.manual_seed(0)
    model = draw_weights(head.model_class(config).float())
    return TrainerJob(
        lambda layout: loaded(copy.deepcopy(model), layout), SAMPLES[head.head](config)
    )
