"""Fixes for the cases on transformers and TRL."""

import importlib

from ..rewriting import edit

_TRAINER = "transformers.trainer"


def bert_says_that_it_takes_no_count() -> None:
    from transformers import BertPreTrainedModel

    BertPreTrainedModel.accepts_loss_kwargs = False


def only_a_gathered_count_is_divided() -> None:
    sizes = "self.get_tp_size() * self.get_cp_size()"
    if_gathered = (
        "self.get_tp_size() ** self.args.average_tokens_across_devices * self.get_cp_size()"
    )
    edit(_TRAINER, "Trainer._get_num_items_in_batch", {sizes: if_gathered})


def hook_sums_what_is_new() -> None:
    """It remembers the gradient as it left it, which serves for one step."""
    line = "dist.all_reduce(param.grad, group=mesh.get_group())"
    lines = ("param.grad -= (old := getattr(param, 'summed', 0))", line, "param.grad += old")
    edit(
        "transformers.distributed.tensor_parallel",
        "ReplicatedWithGradAllReduce.install_forward",
        {line: "\n".join((*lines, "param.summed = param.grad.clone()"))},
    )


def plan_names_the_norms() -> None:
    from transformers import Glm4MoeConfig

    for norm in ("q_norm", "k_norm"):
        Glm4MoeConfig.base_model_tp_plan[f"layers.*.self_attn.{norm}"] = (
            "replicated_with_grad_allreduce"
        )


def gemma3n_gathers_its_gate() -> None:
    from transformers import Gemma3nTextConfig

    plan = Gemma3nTextConfig.base_model_tp_plan
    plan |= {f"layers.*.mlp.{each}_proj": "colwise_gather_output" for each in ("gate", "up")}
    plan["layers.*.mlp.down_proj"] = "rowwise_split_input"


def adapters_are_averaged_in_every_micro_batch() -> None:
    method = "Trainer._sync_replicated_trainable_parameters"
    edit(_TRAINER, method, {"if self.accelerator.sync_gradients:": "if True:"})


def gkd_divides_by_a_ranks_share_of_the_tokens() -> None:
    share = "num_items_in_batch=num_items_in_batch / self.accelerator.num_processes,"
    module = importlib.import_module("trl.experimental.gkd.gkd_trainer").__name__
    edit(module, "GKDTrainer.compute_loss", {"num_items_in_batch=num_items_in_batch,": share})


def online_dpo_divides() -> None:
    module = importlib.import_module("trl.experimental.online_dpo.online_dpo_trainer").__name__
    divided = "backward(loss / self.current_gradient_accumulation_steps,"
    edit(module, "OnlineDPOTrainer.training_step", {"backward(loss,": divided})


def model_says_that_it_takes_the_count() -> None:
    from transformers import Qwen3VLForConditionalGeneration

    Qwen3VLForConditionalGeneration.accepts_loss_kwargs = True
