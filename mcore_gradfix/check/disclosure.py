"""Which of a user's values a report may repeat. People attach reports to bug reports.

A list of secrets would always miss one, so this lists what is known to decide the job.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

WITHHELD = "***"

_FLAGS = re.compile(
    r"""(model|model_type|model_name_or_path|config_file|num_processes|num_gpus|fsdp|model_revision|template|(teacher|ref|mcore|mcore_ref)_(model|adapter)
    |(ref_)?adapters|(val_)?dataset|external_plugins|deepspeed|deepspeed_autotp_size|use_hf
    |(task|tuner|train|rlhf|loss|problem)_type|num_labels|loss_scale|beta|lmbda|calculate_KL
    |\w+_parallel(_size|_layout)?|decoder_(first|last)_pipeline_num_layers|cp_comm_type
    |nproc_per_node|nnodes|account_for_\w+_in_pipeline_split|microbatch_group_size_per_vp_stage
    |(micro|global|per_device_train)_batch_size|gradient_accumulation_steps|max_length
    |packing|padding_free|num_generations|steps_per_generation|calculate_per_token_loss
    |(moe|mtp|dsa|lora|recompute|overlap|freeze|fp8|fp4|muon|quant)_\w+|\w+_fusion|use_rslora
    |target_(modules|regex)|modules_to_save|trainable_parameters|(vit_)?attn_impl|attention_backend
    |torch_dtype|bf16|fp16|(main_grads|main_params|exp_avg|exp_avg_sq)_dtype|router_replay_mode
    |num_(layers|experts|attention_heads|query_groups)|(ffn_)?hidden_size|seq_length|kv_channels
    |max_position_embeddings|normalization|position_embedding_type|\w+_sharding_strategy
    |num_(layers_per_virtual_pipeline_stage|distributed_optimizer_instances)|hybrid_\w+_pattern
    |optimizer|use_distributed_optimizer|lr|(min|vit|aligner)_lr|clip_grad|max_grad_norm)""",
    re.VERBOSE,
)
_VARIABLES = re.compile(
    r"""NPROC_PER_NODE|NNODES|USE_HF|(CUDA|ASCEND_RT)_VISIBLE_DEVICES|NGRAM_EMBEDDING_CPU_OFFLOAD
    |INFONCE_(USE_BATCH|HARD_NEGATIVES|TEMPERATURE|MASK_FAKE_NEGATIVE)
    |MCORE_GRADFIX(_ONLY|_SKIP|_ENABLE|_SYNC|_AVERAGE_IN_COLLECTIVE)?""",
    re.VERBOSE,
)
_FIELDS = re.compile(  # of `--set`. Those without a section are Megatron's
    r"""\w+|(lora|zero_optimization|fp16|bf16|torch_autocast|data_types|tensor_parallel)\.[\w.]+
    |optimizer\.type""",
    re.VERBOSE,
)
_PROGRAMS = re.compile(
    r"""([\w.~/-]*/)?(env|nohup|bash|torchrun|python[\d.]*|megatron|swift|sft|pt|rlhf|export|infer
    |accelerate|launch|deepspeed|trl|dpo|grpo|kto|reward|llamafactory-cli|lmf|train|[\w.-]+\.(py|sh))
    |[\w.~/-]*(swift|torch)[./][\w./]+|[\w.~/-]+\.(json|ya?ml)""",
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"(--[A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_MAY_HOLD_MORE = re.compile(r"://|[@{]")  # a URL's password or signature, or JSON of any keys


def shown_value(flag: str, value: Any) -> Any:
    """Of one of the trainer's flags, as its parser gives it."""
    if value in (None, [], {}, "") or isinstance(value, bool | int | float):
        return value
    is_known = _FLAGS.fullmatch(flag) and not _MAY_HOLD_MORE.search(str(value))
    return value if is_known else WITHHELD


def shown_command(words: Sequence[str]) -> list[str]:
    """A training command, with whatever starts it."""
    return [shown for shown, _ in _judged(words)]


def shown_options(words: Sequence[str]) -> list[str]:
    """Our own, which all decide the job, apart from what `--set` gives DeepSpeed's trackers."""

    def shown(word: str) -> str:
        flag, setting = ("--set=", word[6:]) if word.startswith("--set=") else ("", word)
        if (found := _ASSIGNMENT.fullmatch(setting)) and not _FIELDS.fullmatch(found[1]):
            return f"{flag}{found[1]}={WITHHELD}"
        return WITHHELD if "://" in word else word

    return [*map(shown, words)]


def without_withheld(text: str, words: Sequence[str]) -> str:
    """For another library's message, which may quote any value of the command."""
    values = {value for _, value in _judged(words) if len(value) >= 4}
    for value in sorted(values, key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", WITHHELD, text)
    return re.sub(r"://[^\s/'\"]*@", f"://{WITHHELD}@", text)


def _judged(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word as it is shown, and what was withheld of it."""
    flag, has_value = None, False
    for word in words:
        prefix, value = "", word
        if found := _FLAG.fullmatch(word):
            flag, has_value = found[1][2:].replace("-", "_"), found[2] is not None
            prefix, value = found[1] + "=" * has_value, found[2] or ""
            is_known = bool(_FLAGS.fullmatch(flag))
        elif found := _ASSIGNMENT.fullmatch(word):
            prefix, value = f"{found[1]}=", found[2]
            if not (is_known := bool(_VARIABLES.fullmatch(found[1]))) and flag:
                prefix, value = "", word  # it may be a value that ends in base64's padding
        elif _PROGRAMS.fullmatch(word) and (flag is None or has_value):
            flag, is_known = None, True
        else:
            is_known, has_value = bool(flag and _FLAGS.fullmatch(flag)), True
        is_switch = value.lower() in ("", "true", "false")
        if is_switch or (is_known and not _MAY_HOLD_MORE.search(value)):
            yield word, ""
        else:
            yield prefix + WITHHELD, value
