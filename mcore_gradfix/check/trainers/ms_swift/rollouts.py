"""Made-up completions and rewards, in place of an inference engine and the reward functions.

Each depends only on its prompt and its number within the group, so every layout gets the same.
"""

import math
import random
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from swift.infer_engine import protocol
from swift.megatron.trainers import rollout_mixin
from swift.rewards import ORM, orms

from ...shrink.tokenizer import VOCAB_SIZE
from .samples import made_up_text

REWARD = "made_up"


class _Reward(ORM):  # type: ignore[misc]
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [random.Random(str(completion)).random() for completion in completions]


def install() -> None:
    """For good, so call it on a rank."""
    mixin = rollout_mixin.MegatronRolloutMixin
    prepare = mixin._init_rollout_engine

    def without_an_engine(trainer: Any) -> None:
        wanted, trainer.args.use_vllm = trainer.args.use_vllm, False
        prepare(trainer)
        trainer.args.use_vllm = trainer.use_vllm = wanted
        # Before 4.5, ms-swift asks even so whether the engine sleeps.
        trainer.engine = SimpleNamespace(inner_model_executor=SimpleNamespace(is_sleeping=False))

    mixin._init_rollout_engine = without_an_engine
    mixin._move_model_to_vllm = lambda _: None
    mixin._rollout = _rollout
    # A new engine also gives log-probabilities.
    rollout_mixin.check_vllm_version_ge = lambda _: True
    orms[REWARD] = _Reward


def _rollout(trainer: Any, samples: list[Any]) -> list[Any]:
    first = dist.get_rank(trainer._get_rollout_group()) * len(samples)
    return [
        _completion(trainer, sample.messages, number % trainer.args.num_generations)
        for number, sample in enumerate(samples, first)
    ]


def _completion(trainer: Any, prompt: list[Any], number: int) -> Any:
    generator = random.Random(f"{[message['content'] for message in prompt]} {number}")
    text = made_up_text(generator)
    tokens = trainer.template.tokenizer.encode(text, add_special_tokens=False)
    near_the_policy = [{"logprob": generator.gauss(-math.log(VOCAB_SIZE), 0.1)} for _ in tokens]
    message = protocol.ChatMessage(role="assistant", content=text)
    choice = protocol.ChatCompletionResponseChoice(
        0, message, "stop", {"content": near_the_policy}, tokens
    )
    usage = protocol.UsageInfo(0, len(tokens), len(tokens))
    return protocol.RolloutOutput(response=protocol.ChatCompletionResponse("", [choice], usage))
