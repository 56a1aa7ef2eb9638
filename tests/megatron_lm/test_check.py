"""`check -- torchrun SCRIPT` on `megatron.training`, which is in the wheel from 0.17.1 on."""

import functools
import json
import random
import sys
from pathlib import Path

import pytest

from mcore_gradfix import check, cpu, status
from mcore_gradfix.check import CheckError, Layout
from tests import two_devices
from tests.check.inputs import parametrize
from tests.forked import mcore_gradfix_command
from tests.support import ROOT, run

SCRIPT = ROOT / "examples" / "pretrain.py"
LARGE = (
    "--num-layers 80 --hidden-size 8192 --num-attention-heads 64 --seq-length 4096 --bf16 "
    "--max-position-embeddings 4096 --micro-batch-size 4 --global-batch-size 1024 --lr 1e-4 "
    "--train-iters 9999 --data-path absent --tokenizer-type HuggingFaceTokenizer "
    "--tokenizer-model absent --position-embedding-type rope"
)
TP = "--tensor-model-parallel-size 8 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
MOE = "--num-experts 64 --moe-aux-loss-coeff 1e-3 --disable-bias-linear --swiglu"
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --use-distributed-optimizer"
OFFLOAD = "--use-distributed-optimizer --use-precision-aware-optimizer --optimizer-cpu-offload"
WITH_MUON = pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")
check_command = functools.partial(check.check_command, gradients_only=True)


@pytest.fixture(autouse=True)
def in_a_folder_of_the_users(tmp_path, monkeypatch):
    cpu.preload("megatron.training.training", "megatron.core.tokenizers.text")
    monkeypatch.chdir(tmp_path)


def command(flags, ranks=8):
    return f"torchrun --nproc-per-node {ranks} {SCRIPT} {LARGE} {flags}"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def test_a_shell_script_gets_a_verdict_and_nothing_is_written(tmp_path):
    text = f"mkdir -p out\n{command(TP)} --save out --save-interval 1 --load $NONE >out.log"
    Path("train.sh").write_text(text)
    report = json.loads(
        mcore_gradfix_command("check", "--json", "--", "bash", "-c", f"cd {tmp_path}; . train.sh")
    )
    assert (report["layout"]["tp"], report["real_layout"]["tp"]) == (2, 8)
    assert {"field": "num_layers", "real": 80, "tiny": 2} in report["shrunk"]
    assert not any("dataset" in each for each in report["left_out"])
    assert [each.name for each in tmp_path.iterdir()] == ["train.sh"]
    assert len(report["updates"]) == 5


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "row", "patch"),
    [
        (
            f"{OFFLOAD} --optimizer-offload-fraction 0.5",
            "update after a resume",
            "offload_step_count",
        ),
        ("--decoupled-lr 1e-2", "learning rates after a resume", "resumed_group_rates"),
        pytest.param(
            "--tensor-model-parallel-size 2 --optimizer muon --muon-tp-mode duplicated "
            "--group-query-attention --num-query-groups 1",
            "update by Muon",
            "muon_qkv_split",
            marks=WITH_MUON,
        ),
    ],
)
def test_a_fault_of_the_optimizer_is_named_with_its_patch(flags, row, patch):
    report = check.check_command(command(flags, ranks=2))
    assert report.ok, str(report)
    (found,) = (each for each in report.updates if each.name == row)
    assert [fix.patch for fix in found.fixes] == [patch] * status()[patch].known_affected


@pytest.mark.full
@WITH_MUON
def test_blockwise_muon_is_named_as_intended_with_the_flag_that_ends_it():
    text = mcore_gradfix_command(
        "check", "--", *command(f"{TP} --optimizer muon").split(), exit_code=1
    )
    assert "DEPENDS ON THE LAYOUT BY DESIGN" in text
    assert "Next      pass --muon-tp-mode duplicated" in text
    assert "github.com" not in text


@pytest.mark.full
@parametrize(
    "flags",
    overlap="--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    uncounted="--uncounted --eod-mask-loss --clip-grad 0",
    uneven=f"{PP} --decoder-first-pipeline-num-layers 30 --recompute-activations",
    virtual=f"{PP} --num-layers-per-virtual-pipeline-stage 10",
    mtp=f"{PP} --mtp-num-layers 1 --pipeline-model-parallel-layout Et*40|t*40mL",
    experts=f"{MOE} --expert-model-parallel-size 2 --moe-layer-freq 2 --calculate-per-token-loss",
    balanced_over_dp=f"{MOE} --moe-router-load-balancing-type global_aux_loss --eod-mask-loss",
    latent="--multi-latent-attention --tensor-model-parallel-size 2 --sequence-parallel",
    for_a_gpu="--fp8-format hybrid --cuda-graph-impl local --cross-entropy-loss-fusion",
)
def test_a_job_matches_with_the_patches(flags):
    report = check_command(command(flags, ranks=2))
    assert report.ok, str(report)
    assert len(report.gradients) > 5


@pytest.mark.parametrize(
    ("flags", "patch"),
    [
        full("--context-parallel-size 2 --eod-mask-loss", "cp_mean_loss"),
        (f"{FSDP} --data-parallel-sharding-strategy optim_grads_params", "fsdp_fused_wgrad"),
    ],
)
def test_a_fault_of_the_framework_is_named_with_its_patch(flags, patch):
    report = check_command(command(flags, ranks=2))
    assert (report.ok, report.outcome("unpatched")) == (True, "differs")
    assert patch in {fix.patch for row in report.gradients for fix in row.fixes}


@pytest.mark.parametrize(
    ("slip", "diagnosis"),
    [
        ("untagged", "never reduced across TP"),
        full("forgetful", "part of it is wrong"),
        full("sound", None),
    ],
)
def test_a_fault_in_the_users_layer_is_named(slip, diagnosis):
    report = check_command(command(f"{TP} --own-norm {slip}"))
    wrong = {row.name: row.patched.diagnosis for row in report.gradients if not row.patched.ok}
    assert wrong == ({"final_layernorm.weight": diagnosis} if diagnosis else {})
    assert ("Look at your own Scale (pretrain.py:" in str(report)) == bool(diagnosis)
    assert "github.com" not in str(report)


@pytest.mark.full
def test_the_scripts_own_dataset_is_read_where_it_is():
    flags = f"--own-rows rows.json {PP} --tokenizer-type NullTokenizer --vocab-size 50000"
    with pytest.raises(CheckError, match=r"own dataset failed .*FileNotFoundError.* no 'own'"):
        check_command(command(flags, ranks=2))
    rows = [random.Random(n).choices(range(50000), k=4097) for n in range(8)]
    Path("rows.json").write_text(json.dumps(rows))
    assert check_command(command(flags, ranks=2)).ok


@pytest.mark.full
def test_a_command_with_too_few_nodes_is_checked_as_if_it_had_enough():
    report = check_command(command(f"{MOE} --expert-model-parallel-size 16"))
    assert (report.real_layout, report.layout) == (Layout(ep=16, dp=16), Layout(ep=2, dp=2))
    assert "more nodes" in report.warnings[0]


@pytest.mark.full
def test_what_cannot_run_keeps_the_job_from_passing():
    report = check_command(command(f"{MOE} --moe-expert-capacity-factor 1.0", ranks=2))
    assert report.verdict == "not_judged"


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--skip-train", "takes no training step"),
        ("--no-such-flag", "refuses its flags: unrecognized arguments"),
        ("--tensor-model-parallel-size 0", "TP must be a whole number"),
    ],
)
def test_a_job_that_cannot_be_checked_is_refused(flags, words):
    with pytest.raises(CheckError, match=words):
        check_command(command(flags))


@pytest.mark.full
@pytest.mark.parametrize("options", ["--bf16", "--device cuda", "--device cuda --bf16"])
def test_a_fault_shows_in_bf16_and_on_a_device(options, monkeypatch):
    two_devices.emulate(monkeypatch.setattr, count=2)
    words = *options.split(), "--", *command(f"{TP} --own-norm untagged").split()
    report = json.loads(mcore_gradfix_command("check", "--json", *words, exit_code=1))
    wrong = [row["name"] for row in report["gradients"] if row["patched"]["diagnosis"]]
    assert wrong == ["final_layernorm.weight"]
    assert report["loss"]["patched"]["tolerance"] > 1e-3


@pytest.mark.full
def test_the_script_runs_unedited_under_record_on_the_cpu(tmp_path):
    small = (
        "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --lr 1e-3 "
        "--max-position-embeddings 8 --micro-batch-size 1 --train-iters 2 --eval-iters 0 "
        "--eval-interval 9 --mock-data --tokenizer-type NullTokenizer --vocab-size 100"
    )
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    ours = sys.executable, "-m", "mcore_gradfix", "record", "recorded", "--cpu", "--"
    run(*ours, *launch, SCRIPT, *small.split(), cwd=tmp_path)
    assert len([*tmp_path.glob("recorded/rank-*.jsonl")]) == 2
