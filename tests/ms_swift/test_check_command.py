"""`check -- COMMAND`, with ms-swift's own trainers."""

import functools
import json
import sys

import pytest

from mcore_gradfix import check, cpu, status
from mcore_gradfix.check import CheckError, Layout
from mcore_gradfix.rigs.model_folders import NAMES, write_model_folder
from tests import two_devices
from tests.check.inputs import config_file, fixes, parametrize, row
from tests.forked import mcore_gradfix_command

from .inputs import write_chats

TP2 = "--tensor_model_parallel_size 2 --sequence_parallel true"
CP2 = "--context_parallel_size 2"
DP2 = ""
LORA = "--tuner_type lora --lora_dropout 0"
SINCE_4_6 = [pytest.mark.stack("swift-4.6.0", "swift-4.6.0-mcore-0.19.2")]
check_command = functools.partial(check.check_command, gradients_only=True)


@pytest.fixture(scope="module", autouse=True)
def ms_swift_is_imported():
    cpu.preload("mcore_gradfix.check.trainers.ms_swift.plan")


@pytest.fixture
def command(tmp_path):
    def command(words, family="qwen3", ranks=2, dataset="team/samples"):
        model = write_model_folder(tmp_path, family)
        files = f"--model {model} --dataset {dataset} --output_dir {tmp_path / 'output'}"
        return f"NPROC_PER_NODE={ranks} megatron {words} {files}"

    return command


def job(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.full, *marks])


@parametrize(
    "words",
    dpo=f"rlhf --rlhf_type dpo {CP2}",
    grpo=f"rlhf --rlhf_type grpo --reward_funcs accuracy --use_vllm true --vllm_mode server {CP2}",
    kto=job(f"rlhf --rlhf_type kto {DP2}"),
    reward=job(f"rlhf --rlhf_type rm {DP2}"),
    pretraining=job("pt --pipeline_model_parallel_size 2 --packing true --max_length 8192"),
    classes=job(f"sft --task_type seq_cls --num_labels 1000000000 {LORA} {DP2}"),
    reranker=job(f"sft --task_type generative_reranker --loss_type pointwise_reranker {DP2}"),
    overlap=job(f"sft --overlap_grad_reduce true --overlap_param_gather true {DP2}"),
    per_layer=job(f"sft --cp_comm_type p2p a2a {CP2}", marks=SINCE_4_6),
)
def test_a_sound_job_matches_with_its_own_loss(words, command):
    report = check_command(command(words), unpatched=True)
    assert report.ok, str(report)
    assert len(report.gradients) > 5


def test_a_fault_is_named_with_its_patch_and_the_report_says_what_changed(command, tmp_path):
    words = "sft --tensor_model_parallel_size 4 --sequence_parallel true --language_model_only true"
    words += " --packing true --max_length 8192 --fp8_format e4m3 --report_to wandb --hub_token abc"
    arguments = command(words, "qwen3_5", ranks=4).split()
    output = mcore_gradfix_command(
        "check", "--gradients-only", "--unpatched", "--json", "--", *arguments, exit_code=1
    )
    found = json.loads(output)
    assert (found["real_layout"]["tp"], found["layout"]["tp"]) == (4, 2)
    named = {(fix["patch"], fix["diagnosis"]) for r in found["gradients"] for fix in r["fixes"]}
    assert named == {("gdn_tp_average", "counted TP times")}
    assert {"field": "fp8_format", "real": "e4m3", "tiny": None} in found["changed"]
    assert any("samples are made up" in line for line in found["left_out"])
    assert "token abc" not in output and not (tmp_path / "output").exists()


def test_a_fault_in_a_plugins_loss_is_seen_and_the_plugin_gets_no_network(command, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("""
import socket
import pytest
from swift.megatron.trainers import dpo_trainer
from megatron.core import parallel_state

with pytest.raises(PermissionError):
    socket.socket().connect(("127.0.0.1", 0))
real = dpo_trainer.MegatronDPOTrainer.loss_func

def times_dp(*args, **kwargs):
    loss, *rest = real(*args, **kwargs)
    return loss * parallel_state.get_data_parallel_world_size(), *rest

dpo_trainer.MegatronDPOTrainer.loss_func = times_dp
""")
    report = check_command(command(f"rlhf --rlhf_type dpo --external_plugins {plugin}"))
    assert not report.ok
    assert {found.patched.diagnosis for found in report.gradients} == {"counted DP times"}


def test_a_setting_that_cannot_run_keeps_the_job_from_passing(command):
    words = command("sft --moe_expert_capacity_factor 2 --external_plugins absent.py", "qwen3_moe")
    output = mcore_gradfix_command("check", "--gradients-only", "--", *words.split(), exit_code=2)
    assert "Unjudged  --moe_expert_capacity_factor; --external_plugins that" in output
    assert "NOT JUDGED IN FULL" in output


@pytest.mark.full
def test_fused_rope_runs(command):
    report = check_command(command("sft --apply_rope_fusion true --freeze_vit true", "qwen2_5_vl"))
    assert report.ok and not any(each.field == "apply_rope_fusion" for each in report.changed)


def patches_named(report):
    assert report.ok, str(report)
    return {patch for found in report.rows for patch in fixes(found)}


@pytest.mark.full
@parametrize(
    ("words", "family", "patch"),
    padding=(f"sft --moe_aux_loss_coeff 1e-6 {CP2}", "qwen3_moe", "moe_packed_padding"),
    deepstack=job(f"sft --freeze_vit false {TP2}", "qwen3_vl", "deepstack_tp_sum"),
    deepstack_lora=job(
        f"sft --freeze_vit false --tuner_type lora {TP2}", "qwen3_vl", "deepstack_tp_sum"
    ),
)
def test_a_fault_of_the_trainers_batches_is_mended(words, family, patch, command):
    assert patch in patches_named(check_command(command(words, family)))


def where_affected(patch):
    return {patch} if status()[patch].known_affected else set()


@pytest.mark.full
def test_embeddings_with_the_other_ranks_samples_as_negatives(command):
    report = check_command(command(f"sft --task_type embedding --loss_type infonce {DP2}"))
    assert patches_named(report) == where_affected("infonce_dp_batch")
    assert len(report.gradients) > 5


@pytest.mark.full
def test_a_policys_loss_over_the_whole_batchs_tokens(command):
    words = "rlhf --rlhf_type grpo --reward_funcs accuracy --use_vllm true --vllm_mode server"
    report = check_command(command(f"{words} --loss_type dapo {DP2}"))
    assert patches_named(report) == where_affected("dapo_micro_batches")


@pytest.mark.full
def test_a_teacher_is_shrunk_too_and_its_larger_vocabulary_is_aligned(command, tmp_path):
    (teacher := tmp_path / "Qwen3-32B").mkdir()
    config_file(teacher, "qwen3", hidden_size=5120, vocab_size=152064)
    report = check_command(command(f"rlhf --rlhf_type gkd --teacher_model {teacher} {TP2}"))
    assert "gkd_vocab_shards" in patches_named(report)
    assert ("teacher.hidden_size", 5120) in [(c.field, c.real) for c in report.shrunk]


@pytest.mark.full
def test_an_odd_number_of_heads_is_fitted_to_the_smaller_layout(command, tmp_path):
    words = command("sft --tensor_model_parallel_size 3", ranks=3)
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
    config_file(tmp_path / NAMES["qwen3"], **sizes)
    assert check_command(words).ok


@pytest.mark.full
def test_a_tower_is_trained_on_images_and_resumed_at_its_own_rate(command):
    words = "sft --freeze_vit false --freeze_aligner false --lr 1e-4 --vit_lr 1e-6"
    report = check.check_command(command(words, "qwen2_5_vl"))
    assert report.ok and row(report, "patch_embed.proj.weight")
    assert not any("zero or mostly rounding" in line for line in report.left_out)
    (rates,) = (each for each in report.updates if each.name == "learning rates after a resume")
    assert {*fixes(rates)} == where_affected("resumed_group_rates")


@pytest.mark.full
def test_a_loader_that_is_wrong_on_the_layout_fails_the_check(command, monkeypatch):
    from mcore_bridge import GPTBridge

    split = GPTBridge._split_tp
    monkeypatch.setattr(GPTBridge, "_split_tp", lambda *a, **k: split(*a, **k).roll(a[0].tp_rank))
    report = check.check_command(command(f"sft {TP2} --no_save_optim true"))
    assert [each.name for each in report.wrong_rows("patched")] == ["weights as loaded"]
    assert any("saves no state" in each for each in report.left_out)


@pytest.mark.full
@parametrize(
    ("words", "family"),
    lora=(f"sft {LORA} {TP2}", "qwen3_moe"),
    stages=(
        "sft --pipeline_model_parallel_size 2 --overlap_grad_reduce true",
        "qwen3",
    ),
    hybrid=(f"sft {TP2}", "qwen3_5"),
    experts=("sft --expert_model_parallel_size 2", "qwen3_moe"),
    mtp=("sft --mtp_num_layers 1", "glm4_moe"),
    fp16=("sft --fp16 true", "qwen3"),
    offload=("sft --optimizer_cpu_offload true --use_precision_aware_optimizer true", "qwen3"),
    dpo=(f"rlhf --rlhf_type dpo {LORA}", "qwen3"),
    grpo=("rlhf --rlhf_type grpo --reward_funcs accuracy --use_vllm true", "qwen3"),
    classes=("sft --task_type seq_cls --num_labels 3", "qwen3"),
)
def test_the_loader_the_optimizer_and_a_resume_match(words, family, command):
    report = check.check_command(command(words, family))
    assert report.ok, str(report)
    assert len(report.updates) == 6


@pytest.mark.stack("swift-4.4.0-bridge-1.6.3", "swift-4.6.0-mcore-0.19.2")  # they have librosa
def test_audio_reaches_a_tower_that_is_trained(command):
    words = f"sft --freeze_vit false --freeze_aligner false {TP2}"
    report = check_command(command(words, "qwen3_omni_moe"))
    assert "deepstack_tp_sum" in patches_named(report)
    assert row(report, "audio_tower.conv2d1.weight")
    assert not any("zero" in line and "conv2d" in line for line in report.left_out)


@pytest.mark.full
def test_a_yaml_config_with_local_samples_and_lora_on_experts(command, tmp_path):
    write_chats(chats := tmp_path / "chats.jsonl")
    (config := tmp_path / "sft.yaml").write_text(
        "tensor_model_parallel_size: 2\nsequence_parallel: true\ntuner_type: lora\n"
    )
    before = {*tmp_path.rglob("*")}
    report = check_command(command(f"sft {config}", "qwen3_moe", dataset=f"{chats}#500"))
    assert report.ok and report.layout == Layout(tp=2, sp=True)
    named = {patch for found in report.gradients for patch in fixes(found)}
    assert named == where_affected("expert_dp_group")
    assert [fix.patch for fix in report.ignored_settings] == ["lora_options"]
    assert "lora_dropout=0.05 now takes effect" in str(report)
    assert not report.warnings
    assert any(str(chats) in line for line in report.left_out)
    assert {path.name for path in {*tmp_path.rglob("*")} - before} == {
        "Qwen3-30B-A3B",
        "config.json",
    }


@parametrize(
    ("words", "cause"),
    mistyped=("sft --tensor_paralel 2", r"does not know '--tensor_paralel \*\*\*'"),
    not_a_number=("sft --micro_batch_size two", "invalid int value: 'two'"),
    ray=("rlhf --rlhf_type grpo --use_ray true", "runs on Ray"),
    fsdp=pytest.param("sft --use_megatron_fsdp true", "cannot be checked", marks=SINCE_4_6),
    ranks=("sft --tensor_model_parallel_size 4", "does not divide the job's 2 ranks"),
    teacher=("rlhf --rlhf_type gkd --teacher_model team/absent", "no folder and in no cache"),
)
def test_what_cannot_be_judged_gets_a_reason(words, cause, command):
    with pytest.raises(CheckError, match=cause):
        check_command(command(words))
    assert "ray" not in sys.modules


def test_a_dataset_that_cannot_be_read_is_named(command, tmp_path):
    (broken := tmp_path / "broken.jsonl").write_text('{"messages": [')
    with pytest.raises(CheckError, match=r"cannot read the dataset .*broken"):
        check_command(command("sft", dataset=broken))


def test_a_variable_that_comes_too_late_for_the_import_is_refused(command):
    with pytest.raises(CheckError, match="set USE_MCORE_GDN before Python starts"):
        check_command(f"USE_MCORE_GDN=0 {command('sft', 'qwen3_5')}")


@pytest.mark.full
def test_in_bf16(command):
    report = check_command(command(f"sft {TP2} --calculate_per_token_loss true"), bf16=True)
    assert report.ok, str(report)
    assert 1e-3 < report.loss.patched.tolerance < 0.2


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--bf16",)])
def test_on_a_device(flags, command, monkeypatch):
    two_devices.emulate(monkeypatch.setattr, count=2)
    words = command(f"sft {TP2}").split()
    printed = mcore_gradfix_command("check", "--json", "--device", "cuda", *flags, "--", *words)
    assert json.loads(printed)["settings"]["device"] == "cuda"
