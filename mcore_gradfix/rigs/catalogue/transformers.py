"""Cases on transformers' `Trainer` and on TRL. Each has eight samples of unequal length."""

from functools import partial

from ...harness.layout import Layout
from ..backports import transformers as backports
from ..cases import Case, Gradients, Norm, Rig
from ..suites import TRAINER

model = partial(Rig, TRAINER, "trainer.model")
llama = partial(model, model_type="llama")
_QWEN3_VL = {"model_type": "qwen3_vl", "head": "ImageTextToText"}
_ALL, _QK_NORMS = ("*", "loss"), ("*.q_norm.weight", "*.k_norm.weight")
_TP2, _DP2 = Layout(2), Layout(dp=2)
_STYLE = "transformers.distributed.tensor_parallel", "ReplicatedWithGradAllReduce.install_forward"

CASES = (
    Case(
        "trainer_loss_weight", "BERT as a classifier, DP=2, two micro-batches",
        model(model_type="bert", head="SequenceClassification", labels="classes"), _DP2,
        Gradients(*_ALL, factor=4), backport=backports.bert_says_that_it_takes_no_count,
    ),
    Case(
        "trainer_loss_weight", "T5, four micro-batches", model(model_type="t5", head="Seq2SeqLM"),
        Layout(), Gradients(*_ALL), variant="tokens",
    ),
    Case(
        "trainer_loss_weight", "Qwen3-VL, four micro-batches", model(**_QWEN3_VL), Layout(),
        Gradients(*_ALL), variant="means",
    ),
    Case(
        "trainer_loss_weight", "Qwen3-MoE's balancing loss, DP=2, two micro-batches",
        Rig(TRAINER, "trainer.balanced"), _DP2,
        Gradients("*.embed_tokens.*", "*.self_attn.*", "*layernorm.*", "*.gate.weight", "loss"),
        variant="balancing",
    ),
    Case(
        "trainer_loss_weight", "Label smoothing, four micro-batches†",
        llama(arguments={"label_smoothing_factor": 0.1}), Layout(), Gradients(*_ALL),
        variant="smoothing", faulty_on="trainer-5.12.1", fixed_on=TRAINER.base,
    ),
    Case(
        "trainer_divides_twice", "Llama, four micro-batches†", llama(), Layout(),
        Gradients("*", factor=1 / 4), faulty_on="trainer-5.3.0", fixed_on=TRAINER.base,
    ),
    Case(
        "trainer_tp_count", "Llama, TP=2, tokens not averaged across devices",
        llama(arguments={"average_tokens_across_devices": False}), _TP2,
        Gradients(*_ALL, factor=2),
        backport=backports.only_a_gathered_count_is_divided, state_with_the_fix="not_needed",
    ),
    Case(
        "trainer_tp_count", "Llama, TP=2†", llama(), _TP2, Gradients(*_ALL, factor=2),
        variant="default", faulty_on="trainer-5.3.0",
    ),
    Case(
        "tp_accumulated_sum", "Qwen3, TP=2, four micro-batches", model(model_type="qwen3"), _TP2,
        Gradients(*_QK_NORMS), reads=(_STYLE,),
        backport=backports.hook_sums_what_is_new, state_with_the_fix="not_needed",
    ),
    Case(
        "tp_head_weights", "GLM-4-MoE with q and k norms, TP=2", model(model_type="glm4_moe"), _TP2,
        Gradients(*_QK_NORMS, factor=1 / 2), backport=backports.plan_names_the_norms,
    ),
    Case(
        "gemma3n_tp_sparsity", "Gemma 3n, TP=2", model(model_type="gemma3n_text", micro_batch=8),
        _TP2, Gradients(*_ALL), backport=backports.gemma3n_gathers_its_gate,
    ),
    Case(
        "tp_clip_norm", "Llama, TP=2†", llama(), _TP2, Norm(),
        faulty_on="trainer-5.12.1", fixed_on=TRAINER.base,
    ),
    Case(
        "ep_router_grad", "Qwen3-MoE with frozen norms, EP=2†",
        model(model_type="qwen3_moe", micro_batch=8, frozen="norm"), Layout(2, ep=2),
        Gradients("*.embed_tokens.*", "*.self_attn.*", "*.gate.weight"),
        faulty_on="trainer-5.12.1", fixed_on=TRAINER.base, state_with_the_fix="not_needed",
        reads=(("transformers.integrations.tensor_parallel", "RouterParallel._prepare_output_fn"),),
        refused_with="has no EP for",
    ),
    Case(
        "idle_adapter_average", "LLaVA with LoRA, FSDP2, no image in the last micro-batch",
        Rig(TRAINER, "trainer.adapter_for_images", with_image=(0, 2)), _DP2,
        Gradients("*vision_tower*"), backport=backports.adapters_are_averaged_in_every_micro_batch,
        refused_with="cannot adapt a model that loads in shards",
    ),
    Case(
        "gkd_loss_weight", "GKDTrainer, DP=2", Rig(TRAINER, "trainer.gkd"), _DP2,
        Gradients(*_ALL, factor=1 / 2),
        backport=backports.gkd_divides_by_a_ranks_share_of_the_tokens,
        state_with_the_fix="unsupported",
    ),
    Case(
        "gkd_loss_weight", "GKDTrainer, four micro-batches†", Rig(TRAINER, "trainer.gkd"), Layout(),
        Gradients(*_ALL), variant="accumulation", faulty_on="trainer-5.3.0",
    ),
    Case(
        "online_dpo_accumulation", "OnlineDPOTrainer, four micro-batches†",
        Rig(TRAINER, "trainer.online_dpo"), Layout(), Gradients("*", factor=4),
        faulty_on="trainer-5.12.1", refused_with="have no online DPO",
        backport=backports.online_dpo_divides, state_with_the_fix="unsupported",
    ),
    Case(
        "sft_token_mean", "SFTTrainer, Qwen3-VL, four micro-batches",
        Rig(TRAINER, "trainer.sft", **_QWEN3_VL), Layout(), Gradients(*_ALL),
        backport=backports.model_says_that_it_takes_the_count,
    ),
)  # fmt: skip
