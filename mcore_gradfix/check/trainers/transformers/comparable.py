"""Take out what rightly depends on chance, or on how a step's batch is cut."""

import functools
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import RandomSampler

from ...scripts.running import remove_dropout, seed_all
from .job import Survey

_ANSWER_LENGTHS = range(2, 10)
_ORDINARY_TOKENS = range(10, 60)


def digest(tokens: Any) -> int:
    return zlib.crc32(str(tokens if isinstance(tokens, list) else tokens.tolist()).encode())


def remove_chance() -> None:
    remove_dropout()
    RandomSampler.__iter__ = lambda self: iter(range(len(self)))  # type: ignore[method-assign]
    transformers.GenerationMixin.generate = made_up_answers
    collator = transformers.DataCollatorForLanguageModeling
    mask = collator.torch_mask_tokens

    def mask_each_row(self: Any, inputs: Any, special_tokens_mask: Any = None, **more: Any) -> Any:
        """Half of the tokens, so that even a short sample has some."""
        self.generator, self.mlm_probability, labels = None, 0.5, torch.full_like(inputs, -100)
        for row, kept in enumerate(inputs != self.tokenizer.pad_token_id):
            seed_all(digest(tokens := inputs[row, kept]))
            special = None if special_tokens_mask is None else special_tokens_mask[row, kept][None]
            inputs[row, kept], labels[row, kept] = (e[0] for e in mask(self, tokens[None], special))
        return inputs, labels

    collator.torch_mask_tokens = mask_each_row


def made_up_answers(model: Any, inputs: Any = None, *_: Any, **given: Any) -> Any:
    """They follow from the prompt, and differ among its copies."""
    prompts = given["input_ids"] if inputs is None else inputs
    mask, config = (
        given.get("attention_mask"),
        given.get("generation_config") or model.generation_config,
    )
    end, *_ = np.atleast_1d(
        config.eos_token_id or model.config.get_text_config().eos_token_id
    ).tolist()
    pad = end if config.pad_token_id is None else config.pad_token_id
    answers, seen = prompts.new_full((len(prompts), max(_ANSWER_LENGTHS) + 1), pad), list[int]()
    for row, prompt in enumerate(prompts):
        seen.append(digest(prompt if mask is None else prompt[mask[row].bool()]))
        chance = random.Random(seen[-1] + seen.count(seen[-1]))
        tokens = [*chance.choices(_ORDINARY_TOKENS, k=chance.choice(_ANSWER_LENGTHS)), end]
        answers[row, : len(tokens)] = torch.tensor(tokens)
    sequences = torch.cat([prompts, answers], dim=1)
    if given.get("return_dict_in_generate") or config.return_dict_in_generate:
        return transformers.generation.GenerateDecoderOnlyOutput(sequences=sequences)
    return sequences


def vary_rewards(trainer: Any) -> None:
    """Made-up answers would all get the same, and so no gradient."""
    if (calculate := getattr(trainer, "_calculate_rewards", None)) is None:
        return

    def rewards(inputs: Any, prompts: Any, completions: Any, ids: Any, *more: Any, **k: Any) -> Any:
        found = calculate(inputs, prompts, completions, ids, *more, **k)
        own = torch.tensor([digest(each) % 97 / 97 for each in ids])
        return found.nan_to_num() + trainer.accelerator.gather(own)[:, None]

    trainer._calculate_rewards = rewards


def balance_each_sample(model: Any, survey: Survey) -> None:
    """A balancing loss is defined on a micro-batch. As a mean over samples it keeps its weight,
    and is the same however they are grouped."""
    samples: list[Any] = []

    def note(_: Any, args: Any, inputs: Any) -> None:
        tokens = next(
            (inputs[k] for k in ("input_ids", "inputs_embeds") if inputs.get(k) is not None), None
        )
        rows, length = (args[0] if tokens is None else tokens).shape[:2]
        starts = (torch.arange(length) == 0).expand(rows, -1)
        if (positions := inputs.get("position_ids")) is not None and rows == 1:
            starts = starts | (positions.reshape(-1, length)[:1] == 0)
        samples[:] = [starts.flatten().cumsum(0)]

    def by_sample(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def loss(logits: Any, experts: int, top_k: int = 2, attention_mask: Any = None) -> Any:
            if not isinstance(logits, tuple) or not samples or len(samples[0]) != len(logits[0]):
                return original(logits, experts, top_k, attention_mask)
            survey.is_balanced = True
            owner = samples[0] if attention_mask is None else samples[0] * attention_mask.flatten()
            own = (tuple(layer[owner == n] for layer in logits) for n in owner.unique() if n)
            return torch.stack([original(each, experts, top_k) for each in own]).mean()

        return loss

    name = "load_balancing_loss_func"
    owners = [m for n, m in [*sys.modules.items()] if ".modeling_" in n and name in vars(m)]
    for module in owners:
        setattr(module, name, by_sample(getattr(module, name)))
    if owners:
        model.register_forward_pre_hook(note, with_kwargs=True)
        model.base_model.register_forward_pre_hook(note, with_kwargs=True)
