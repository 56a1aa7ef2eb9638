"""Run ms-swift's trainer on this rank, from given weights, and take its last step's gradients."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from mcore_bridge import GPTBridge
from megatron.core.transformer.module import Float16Module, MegatronModule
from swift.megatron.pipelines.train import pretrain, rlhf, sft
from swift.megatron.trainers import base
from torch import Tensor
from torch.nn import Dropout
from torch.utils.data import Subset
from transformers import PretrainedConfig

from ....compare.step import Step
from ....harness import accelerator
from ....harness.layout import Layout
from ....harness.trainer import whole_gradients
from ....harness.weights import load_shards, random_weights, stacked_sections
from ...scripts.running import Finished, set_variables
from ...updates.runs import InLegs
from ...updates.trajectory import SAVED_AFTER, SCHEDULE, Leg, Trajectory
from ..megatron import BUCKET_SIZE, GROWING_SCALE, OF_THE_OPTIMIZERS_MEMORY, PACKAGES
from ..megatron.updates import follow
from ..one_rank import AgainstOneRank
from . import rollouts
from .arguments import CLASSES
from .isolation import isolate
from .job import SwiftJob, samples_in_a_run
from .loading import load_nothing, load_once

_PIPELINES = {"sft": sft.MegatronSft, "pt": pretrain.MegatronPretrain, "rlhf": rlhf.MegatronRLHF}
_OTHER_MODELS = {"reference.": "ref_models", "teacher.": "teacher_models"}
_DROPOUTS = ("attention_dropout", "hidden_dropout")


class SwiftTraining(AgainstOneRank):
    """What it changes in ms-swift is for good, so call `step` only on a rank."""

    packages = (*PACKAGES, "ms-swift")

    def __init__(self, job: SwiftJob) -> None:
        self._job, self.about = job, job.about
        self.micro_batches = job.flags["global_batch_size"] // job.flags["micro_batch_size"]
        self._weights: dict[str, Tensor] = {}
        self._is_set_up = False

    def step(self, layout: Layout, weights: Mapping[str, Tensor] | None) -> Step:
        self._weights = dict(weights or {})
        return self._train(*self._trainer(layout))

    def updates(self) -> InLegs:
        return InLegs(self._take_leg, self.about.layout.world_size, self._job.folder)

    def _take_leg(self, leg: Leg, run: Path) -> Trajectory:
        job, loaded = self._job, dict[str, Tensor]()
        flags = job.flags | job.for_updates | {"output_dir": str(run), "save_steps": SCHEDULE}
        if not leg.reference:
            flags |= dict.fromkeys(OF_THE_OPTIMIZERS_MEMORY, False)
        elif leg.saves:
            flags |= {"output_dir": str(leg.checkpoints), "save_steps": SAVED_AFTER}
        elif leg.resumes:
            kind = "mcore_model" if flags["tuner_type"] == "full" else "mcore_adapter"
            flags |= {kind: f"{leg.checkpoints}/checkpoint-{SAVED_AFTER}", "finetune": False}
        self._job = dataclasses.replace(job, flags=flags)
        self._weights = dict(leg.reference.start if leg.reference else {})
        load_weights = GPTBridge.load_weights
        self._set_up()
        if job.loads_safetensors and not leg.resumes:
            folder = job.folder / "safetensors"
            load_once(load_weights, folder, self._weights, loaded)
        trainer, dataset = self._trainer(job.about.layout if leg.reference else Layout())
        start = self._own("")
        trajectory = follow(
            leg, trainer.wrapped_models, trainer.optimizer, start, "--muon_tp_mode "
        )
        trajectory.loaded, trajectory.keeps_state = loaded, not flags["no_save_optim"]
        with contextlib.suppress(Finished):
            trainer.train(dataset, None)
        if not leg.reference:
            trajectory.start = {**self._weights, **start}
        return trajectory

    def _trainer(self, layout: Layout) -> tuple[Any, Any]:
        """With its samples."""
        self._set_up()
        pipeline = self._pipeline(layout)
        dataset, _ = pipeline._prepare_dataset()
        dataset = self._in_the_layouts_order(dataset, layout)
        pipeline.args.init_iters(dataset, None)
        trainer = pipeline.prepare_trainer()
        for prefix, name in _OTHER_MODELS.items():
            self._load(getattr(trainer, name, None) or [], prefix)
        return trainer, dataset

    def _set_up(self) -> None:
        if self._is_set_up:
            return
        self._is_set_up = True
        set_variables(self._job.variables)
        isolate(self._job.folder)
        if self._job.flags["rlhf_type"] in ("grpo", "gkd"):
            rollouts.install()
        GPTBridge.load_weights = load_nothing
        # transformers spells a config out for a log line that is off: for Omni, half the run.
        PretrainedConfig.__repr__ = object.__repr__
        wrap_model = base.wrap_model

        def wrap_with_our_weights(args: Any, models: list[Any], *more: Any, **options: Any) -> Any:
            self._load(models, "")
            is_half = args.bf16 or args.fp16
            for model in models:
                # Only now, so that an adapter is built as the job asks.
                for dropout in (each for each in model.modules() if isinstance(each, Dropout)):
                    dropout.p = 0.0
                if not is_half:
                    model.register_forward_pre_hook(_widen_pixels, with_kwargs=True)
            return wrap_model(
                args, models if is_half else [*map(_InFp32, models)], *more, **options
            )

        base.wrap_model = wrap_with_our_weights

    def _pipeline(self, layout: Layout) -> Any:
        flags = copy.deepcopy(self._job.flags_on(layout))
        args = CLASSES[self._job.pipeline](**flags)
        # ms-swift turns it off for want of apex, whose kernel the CPU stack supplies.
        if accelerator.in_use() == "cpu":
            args.gradient_accumulation_fusion = flags["gradient_accumulation_fusion"]
        vars(args).update(dict.fromkeys(_DROPOUTS, 0.0), bucket_size=BUCKET_SIZE, **GROWING_SCALE)
        args.dataset_num_proc = None  # with 1, `datasets` starts a pool, which doubles the time
        pipeline = _PIPELINES[self._job.pipeline](args)
        template, token_ids = pipeline.template, self._job.tiny.token_ids
        for name in (name for name in dir(type(template)) if name.endswith("_token_id")):
            if type(real := getattr(type(template), name)) is int:  # some are written in
                setattr(template, name, getattr(template.config, name, token_ids.get(real, real)))
        if args.packing:
            _pack_a_few_samples(pipeline)
        return pipeline

    def _load(self, models: list[Any], prefix: str) -> None:
        """The first run draws them. A reference model gets others than the policy."""
        if not any(name.startswith(f"{prefix}/") for name in self._weights):
            drawn = random_weights(models, salt=prefix)
            self._weights |= {f"{prefix}/{name}": weight for name, weight in drawn.items()}
        load_shards(models, self._own(prefix))

    def _own(self, prefix: str) -> dict[str, Tensor]:
        named = ((name.partition("/"), weight) for name, weight in self._weights.items())
        return {name: weight for (first, mark, name), weight in named if mark and first == prefix}

    def _in_the_layouts_order(self, dataset: Any, layout: Layout) -> Any:
        """ms-swift deals samples out to DP ranks in turn. One rank gets the same micro-batches."""
        job = self._job
        order = [*range(samples_in_a_run(job.flags))]
        if layout != job.about.layout and not job.merges_micro_batches:
            dp, size = job.about.layout.dp, job.flags["micro_batch_size"]
            order.sort(key=lambda number: (number // (dp * size), number % dp))
        return Subset(dataset, [number % len(dataset) for number in order])

    def _train(self, trainer: Any, dataset: Any) -> Step:
        grads: dict[str, Tensor] = {}
        logs: dict[str, float] = {}
        update = trainer.optimizer.step

        def note_and_update(*args: Any, **kwargs: Any) -> Any:
            grads.update(whole_gradients(trainer.wrapped_models, trainer.unwrapped_models))
            return update(*args, **kwargs)

        trainer.optimizer.step = note_and_update
        trainer.save_checkpoint = lambda: None
        printer, *_ = trainer.callbacks
        printer.on_log = lambda logs, into=logs: into.update(logs)
        trainer.train(dataset, None)

        of_the_last_stage = [logs.get("loss", math.nan)]
        dist.broadcast_object_list(of_the_last_stage, dist.get_world_size() - 1)
        # GRPO's advantages add up to zero, and so nearly does its loss.
        loss = of_the_last_stage[0] + (trainer.args.rlhf_type == "grpo")
        sections = stacked_sections(trainer.unwrapped_models)
        return Step(dist.get_rank(), loss, logs["grad_norm"], grads, self._weights, sections)


class _InFp32(Float16Module):  # type: ignore[misc]
    """Before 4.6, ms-swift counts on the wrapper that a model in half precision has."""

    def __init__(self, model: Any) -> None:
        MegatronModule.__init__(self, model.config)
        self.module, self.vp_stage = model, getattr(model, "vp_stage", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _widen_pixels(_: Any, args: Any, inputs: dict[str, Any]) -> None:
    """Llama 4's processor gives them in bf16, whatever the model's dtype."""
    if isinstance(pixels := inputs.get("pixel_values"), Tensor):
        inputs["pixel_values"] = pixels.float()


def _pack_a_few_samples(pipeline: Any) -> None:
    """Their length is known only once the template has encoded them."""
    post_process = pipeline._post_process_datasets

    def with_a_packing_length(datasets: list[Any]) -> Any:
        lengths = (n if isinstance(n, int) else sum(n) for n in datasets[0]["lengths"])
        pipeline.args.packing_length = 2 * max(lengths)
        # A spawned worker would import the stack again, and the caller's script.
        pipeline.args.dataloader_multiprocessing_context = "fork"
        packed = post_process(datasets)
        pipeline.args.dataloader_multiprocessing_context = None
        return packed

    pipeline._post_process_datasets = with_a_packing_length
