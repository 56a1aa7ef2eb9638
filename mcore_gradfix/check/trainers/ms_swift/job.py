"""From a command to its shrunk job: the files that it reads, and its flags on each layout.

The one-rank run gets the same micro-batches as the layout. InfoNCE, KTO's KL term and
`global_aux_loss` combine the samples of all DP ranks, so with those it takes them as one.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift.model import get_matched_model_meta, get_model_name

from ....harness.language_model import TABLES_AS_WEIGHTS
from ....harness.layout import Layout
from ...disclosure import shown_value
from ...errors import CheckError
from ...inputs import fields as f
from ...inputs.command_line import ranks_of_the_job
from ...inputs.files import read_settings
from ...inputs.layout import as_flags, edge_stages, real_layout, validate_split
from ...inputs.swift_command import SwiftCommand
from ...options import CommandOptions
from ...results import Change, Description, UnjudgedSetting, Wording
from ...runs import alone
from ...shrink.layout import shrunk_layout
from ...shrink.tokenizer import VOCAB_SIZE
from ..megatron import in_a_few_words
from ..megatron.unjudged import TOP_K_IN_BF16, of_swifts_flags, of_the_machine
from . import overrides as o
from . import samples
from .arguments import Flags, read_flags
from .isolation import isolate
from .model_files import find_model
from .rollouts import REWARD
from .tiny_model import RealModel, ShrunkModel, read_model, write_tiny_model

_SAMPLES_IN_A_PACK = 4
_MORE_TOKENS = 128
_WITH_AUDIO = dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe"), (samples.IMAGES, samples.AUDIO))
_SMALL_TILES = {"internvl_chat": {"INPUT_SIZE": "56"}}  # or any image is hundreds of tokens


@dataclass(frozen=True)
class SwiftJob:
    pipeline: str
    flags: Flags
    """On the shrunk layout."""
    variables: Mapping[str, str]
    model: RealModel
    tiny: ShrunkModel
    folder: Path
    about: Description
    for_updates: Flags
    """What the runs that judge the optimizer have in place of `flags`."""
    loads_safetensors: bool

    @property
    def merges_micro_batches(self) -> bool:
        """Whether one rank has to take the DP ranks' micro-batches as one."""
        return o.couples_dp_ranks(self.flags, self.variables)

    def flags_on(self, layout: Layout) -> Flags:
        if layout == self.about.layout:
            return self.flags
        size = self.flags["micro_batch_size"] * (
            self.about.layout.dp if self.merges_micro_batches else 1
        )
        changes = {**as_flags(layout), **o.LAYOUT_ONLY, "micro_batch_size": size}
        if self.flags["moe_token_dispatcher_type"] == "flex":  # it needs several ranks
            changes["moe_token_dispatcher_type"] = "alltoall"
        return {name: changes.get(name, value) for name, value in self.flags.items()}


def shrink_job(command: SwiftCommand, options: CommandOptions, folder: Path) -> SwiftJob:
    given, variables = read_flags(command), {**os.environ, **command.variables}
    o.refuse_what_cannot_be_judged(given)
    read = functools.partial(_read_model, given, variables, options, folder)
    model = read(_model_name(command, given), given["model_revision"])
    real = _real_layout(command, given, model)
    layout = shrunk_layout(real, has_middle_stage=not o.has_uneven_stages(given))

    tiny, teacher_shrunk, files = _write_models(
        given, model, read, real, layout, folder, options.bf16
    )
    new = o.overrides(given, layout, variables, options)
    new |= {} if options.device != "cpu" and options.bf16 else _without_a_gpu(given, model)
    missing = [
        path for path in new["external_plugins"] if not os.path.exists(os.path.expanduser(path))
    ]
    new["external_plugins"] = [path for path in new["external_plugins"] if path not in missing]
    if isinstance(kinds := given.get("cp_comm_type"), list):
        new["cp_comm_type"] = f.for_each_layer(kinds, tiny.layers)
    flags = {
        **given,
        **o.HOUSEKEEPING,
        **o.on_the_device(options),
        **new,
        **as_flags(layout),
        **files,
    }
    flags |= {"train_iters": o.steps_of(flags), "output_dir": str(folder / "output")}
    flags["task_type"] = flags["task_type"] or _task_type(flags)
    flags["dataset"], about_samples = _write_samples(given, flags, model, options, folder)
    tiles = _SMALL_TILES.get(model.config["model_type"], {})
    flags = {name: flags[name] for name in given}
    settings = _settings(command.pipeline, flags)
    how = in_a_few_words(settings["lora"], settings["packed"], options.bf16)
    chooses = options.bf16 and bool(f.sizes(model.text, *f.EXPERTS, "index_topk"))
    about = Description(
        model=model.name,
        model_type=model.config["model_type"],
        layout=layout,
        real_layout=real,
        settings=settings,
        wording=Wording(how, f"{settings['trainer']}, at {real} on {real.world_size} ranks"),
        shrunk=tiny.shrunk + teacher_shrunk,
        changed=tuple(
            Change(k, shown_value(k, given[k]), shown_value(k, v))
            for k, v in new.items()
            if given[k] != v
        ),
        left_out=(*_left_out(given, model, options), about_samples),
        unjudged=(*_unjudged(given, new, missing, options.device), *[TOP_K_IN_BF16] * chooses),
    )
    variables = {**command.variables, **TABLES_AS_WEIGHTS, **tiles}
    updates = o.for_updates(given), not given["mcore_model"]
    return SwiftJob(command.pipeline, flags, variables, model, tiny, folder, about, *updates)


def _settings(pipeline: str, flags: Flags) -> Flags:
    has_lora = flags["tuner_type"] != "full"
    task = flags["rlhf_type"] or flags["task_type"] or "causal_lm"
    return {
        "trainer": f"megatron {pipeline}, {task}",
        "lora": has_lora and (flags["target_regex"] or flags["target_modules"]),
        "modules_to_save": flags["modules_to_save"],
        "packed": (flags["padding_free"] or flags["packing"])
        and flags["attention_backend"] != "unfused",
        "bf16": flags["bf16"],
        "distributed_optimizer": flags["use_distributed_optimizer"],
        "overlap_grad_reduce": flags["overlap_grad_reduce"],
        "config": {},
    }


def _model_name(command: SwiftCommand, flags: Flags) -> str:
    if command.saved and flags["model"] == command.saved.values.get("model"):
        flags = flags | {"model": command.saved.model}
    checkpoints = (flags["mcore_model"], flags["mcore_adapter"], *flags["adapters"])
    if not (name := next(filter(None, (flags["model"], *checkpoints)), None)):
        raise CheckError("the command has no --model")
    return str(name)


def _read_model(
    flags: Flags,
    variables: Mapping[str, str],
    options: CommandOptions,
    folder: Path,
    name: str,
    revision: str | None,
) -> RealModel:
    use_hf = flags["use_hf"] or variables.get("USE_HF", "").lower() in ("1", "true")
    trust = options.trust_remote_code
    find = functools.partial(
        find_model, name, revision, use_hf, flags["hub_token"], trust, folder / "hub"
    )
    return read_model(name, alone(f"looking for the model {name!r}", find, options), trust, folder)


def _real_layout(command: SwiftCommand, flags: Flags, model: RealModel) -> Layout:
    ranks = ranks_of_the_job({**os.environ, **command.variables})
    if command.saved and not command.words:
        ranks = command.saved.get("world_size", int)
    layout = real_layout(flags, ranks)
    if not f.sizes(model.text, *f.EXPERTS):  # ms-swift then ignores them
        layout = dataclasses.replace(layout, ep=1, etp=1)
    if layout.world_size == 1:
        raise CheckError(
            "the command has one rank, so there is nothing to compare. "
            "If it has more, put NPROC_PER_NODE=N in front of it"
        )
    validate_split(model.text, layout, edge_stages(flags))
    return layout


def _write_models(
    flags: Flags,
    model: RealModel,
    read: Any,
    real: Layout,
    layout: Layout,
    folder: Path,
    coarse: bool,
) -> tuple[ShrunkModel, tuple[Change, ...], Flags]:
    """The student, what was shrunk in a teacher, and the flags that name the models."""
    stages = layout.pp * layout.vpp * (2 if o.has_uneven_stages(flags) else 1)

    def write(role: str, which: RealModel, other: RealModel) -> ShrunkModel:
        # Vocabularies that differ in size still do.
        is_larger = which.text["vocab_size"] > other.text["vocab_size"]
        vocab_size = VOCAB_SIZE + _MORE_TOKENS * is_larger
        place = folder / role / _folder_name(which, flags["model"] if which is model else None)
        return write_tiny_model(which, real, layout, stages, vocab_size, place, coarse)

    teacher, name = model, flags["teacher_model"]
    if has_own := name not in (None, flags["model"]):
        teacher = read(name, flags["teacher_model_revision"])
        validate_split(teacher.text, dataclasses.replace(real, ep=1, etp=1), None)
    tiny = write("model", model, teacher)
    files: Flags = {"model": str(tiny.folder), "teacher_model": name and str(tiny.folder)}
    if flags["ref_adapters"] or flags["mcore_ref_adapter"]:
        files["ref_adapters"] = [str(folder)]  # it is only asked for, and given random weights
    if flags["rlhf_type"] == "grpo":
        has_gym = bool(flags.get("use_gym_env") or flags.get("gym_env"))
        files["reward_funcs"] = [REWARD] * (len(flags["reward_funcs"]) + has_gym)
    if not (has_own or flags.get("teacher_model_server")):
        return tiny, (), files
    other = write("teacher", teacher, model)
    shrunk = tuple(Change(f"teacher.{c.field}", c.real, c.tiny) for c in other.shrunk)
    return tiny, shrunk * has_own, files | {"teacher_model": str(other.folder)}


def _folder_name(model: RealModel, given: str | None) -> str:
    """ms-swift chooses a model's template by it."""
    names = [name for name in (given, model.name, str(model.folder.resolve())) if name]
    known = next((name for name in names if get_matched_model_meta(name)), names[-1])
    return str(get_model_name(known)) or "model"


def _without_a_gpu(flags: Flags, model: RealModel) -> Flags:
    is_flash = flags["attention_backend"].startswith("flash") and "vit_attn_impl" in flags
    return {"vit_attn_impl": "sdpa"} if model.is_multimodal and is_flash else {}


def _task_type(flags: Flags) -> str | None:
    meta = get_matched_model_meta(flags["model"])
    return getattr(meta, "task_type", None) or ("seq_cls" if flags["num_labels"] else None)


def _write_samples(
    given: Flags, flags: Flags, model: RealModel, options: CommandOptions, folder: Path
) -> tuple[list[str], str]:
    count = samples_in_a_run(flags) * (_SAMPLES_IN_A_PACK if flags["packing"] else 1)
    media = _media(flags, model)
    if paths := samples.local_datasets(given):

        def read() -> list[samples.Sample]:
            isolate(folder)
            return samples.read_samples(paths, given, count)

        found = alone("reading the dataset", read, options)
        lacking = dict.fromkeys({samples.IMAGES, samples.AUDIO} - {*media})
        found = [sample | lacking for sample in found]
        about = f"all but the start of {len(found)} samples of {', '.join(paths)}"
        about += ", their own media, and tool calls" if media else ", and tool calls"
    else:
        found = samples.made_up_samples(flags, count, media)
        about = "the dataset, which is not local: the samples are made up"
    samples.write_samples(found, flags, count, folder / "samples.jsonl")
    return [str(folder / "samples.jsonl")], about


def _media(flags: Flags, model: RealModel) -> tuple[str, ...]:
    if not model.is_multimodal or flags.get("language_model_only"):
        return ()
    return _WITH_AUDIO.get(model.config["model_type"], (samples.IMAGES,))


def samples_in_a_run(flags: Flags) -> int:
    steps = max(flags["train_iters"], flags["steps_per_generation"] or 1)
    return int(flags["global_batch_size"] * steps)


def _left_out(flags: Flags, model: RealModel, options: CommandOptions) -> list[str]:
    generates = flags["rlhf_type"] == "grpo" or (
        flags["rlhf_type"] == "gkd" and flags["lmbda"] >= 1
    )
    conditions = {
        "dropout": True,
        "gradients in bf16 and fp16": not options.bf16,
        "evaluation, trackers and callbacks": True,
        "the vocabulary: a token is a byte": True,
        "quantization": "quantization_config" in read_settings(model.folder / "config.json"),
        "the model's remote code": model.has_remote_code and not options.trust_remote_code,
        "video"
        if samples.AUDIO in _media(flags, model)
        else "audio and video": model.is_multimodal,
        "the inference engine: completions are made up": generates,
        "the reward functions: rewards are made up": flags["rlhf_type"] == "grpo",
        "the teacher's server: a local model stands in": flags.get("teacher_model_server"),
    }
    return [what for what, holds in conditions.items() if holds]


def _unjudged(
    flags: Flags, new: Flags, missing_plugins: list[str], device: str
) -> Iterator[UnjudgedSetting]:
    yield from of_swifts_flags(flags)
    yield from of_the_machine(flags["tuner_type"] != "full", device)
    if missing_plugins:
        where = "run the check where the job runs, so that it finds them"
        yield UnjudgedSetting("--external_plugins that are not on this machine", where)
    real, tiny = (o.as_list(each["moe_aux_loss_coeff"]) for each in (flags, new))
    if any(weight and not kept for weight, kept in zip(real, tiny, strict=False)):
        yield UnjudgedSetting("aux_loss, beside a loss that takes in the other DP ranks' samples")
