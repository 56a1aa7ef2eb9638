"""ms-swift's real Megatron SFT trainer, switched on from outside its script."""

import functools
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mcore_gradfix import cpu
from mcore_gradfix.diff import diff
from tests.docs.blocks import code_blocks, shows
from tests.forked import mcore_gradfix_command
from tests.support import run_python

from . import launch
from .inputs import write_chats, write_model

# Beyond the job itself, these turn off what needs a GPU kernel or the network.
ARGUMENTS = """
    --model_type qwen3_moe --template qwen3 --micro_batch_size 2 --global_batch_size 4
    --train_iters 3 --save_steps 2 --logging_steps 1 --lr 1e-2 --add_version false
    --torch_dtype float32 --bf16 false --fp16 false --ddp_backend gloo --check_model false
    --padding_free false --attention_backend unfused --dataloader_num_workers 0
    --gradient_accumulation_fusion false --masked_softmax_fusion false --bias_dropout_fusion false
    --bias_activation_fusion false --cross_entropy_loss_fusion false --moe_permute_fusion false
"""
TUNERS = {
    "full": "--tuner_type full",
    "lora": "--tuner_type lora --target_modules all-linear --lora_dropout 0 --merge_lora false",
}
COMMAND = Path(sys.executable).with_name("mcore-gradfix")
MANUAL = Path(__file__).parents[2] / "docs" / "record.md"
# megatron-core 0.16.1's distributed optimizer cannot load fp32 parameters.
BF16 = ("--torch_dtype", "bfloat16", "--bf16", "true")
TP2 = "--tensor_model_parallel_size 2 --sequence_parallel true"


@dataclass
class Training:
    folder: Path
    refusals: list = ()

    @property
    def log(self):
        return self.folder / "output.txt"

    @property
    def recording(self):
        return self.folder / "recording"

    def file(self, name):
        assert not any(self.refusals), self.refusals
        return self.folder / name

    @property
    def logged(self):
        """Each step's loss and gradient norm."""
        lines = map(json.loads, self.file("logging.jsonl").read_text().splitlines())
        return [line[key] for line in lines if "grad_norm" in line for key in ("loss", "grad_norm")]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    cpu.run_ranks(lambda: write_model(folder / "model"), 1)
    write_chats(folder / "chats.jsonl")
    return folder


@pytest.fixture(scope="module", autouse=True)
def ms_swift_is_imported_and_offline(inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELSCOPE_CACHE", str(inputs / "cache"))
        cpu.preload("swift.megatron.pipelines.train.sft")
        import datasets
        import huggingface_hub

        assert datasets.config.HF_HUB_OFFLINE and huggingface_hub.constants.HF_HUB_OFFLINE
        yield


def arguments_for(inputs, training, tuner, layout, *more):
    files = ("--model", inputs / "model", "--dataset", inputs / "chats.jsonl")
    words = f"{ARGUMENTS} {TUNERS[tuner]} {layout}".split()
    return [*words, *files, *more, "--output_dir", training.folder]


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    @functools.cache
    def train(tuner, layout="", *more, patched=False):
        training = Training(tmp_path_factory.mktemp("training"))
        arguments = arguments_for(inputs, training, tuner, layout, *more)
        ranks, patches = 2 if layout else 1, {} if patched else {"only": ()}
        patches |= {"record": training.recording, "record_steps": 3}
        training.refusals = launch.fork(arguments, training.log, ranks, patches)
        return training

    return train


@pytest.mark.full  # the forked runs train the same job, and tests/record starts torchrun
def test_torchrun_on_two_nodes_under_record_logs_what_one_rank_does(train, inputs, tmp_path):
    expected = train("full").logged
    assert len(expected) == 6
    assert train("full", TP2).logged != pytest.approx(expected, rel=1e-3)
    patched = Training(tmp_path)
    recorded = (COMMAND, "record", patched.recording, "--steps", "3", "--cpu", "--")
    launch.torchrun(recorded, arguments_for(inputs, patched, "full", TP2), patched.log, nodes=2)
    assert patched.logged == pytest.approx(expected, rel=1e-3)
    assert patched.log.read_text().count("[mcore_gradfix] expert_dp_group:") == 1
    report = diff(train("full").recording, patched.recording)
    assert (report.ok, report.steps, report.unjudged, report.warnings) == (True, 3, (), ())


@pytest.mark.full
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_diff_names_the_fault_of_an_unpatched_run_and_its_patch(tuner, train, adapter):
    start = adapter if tuner == "lora" else ()
    one = train(tuner, *(("", *start) if start else ()))
    report = diff(one.recording, train(tuner, TP2, *start).recording)
    rows = [row for row in report.gradients if not row.worst.ok]
    assert rows == [row for row in report.gradients if ".experts." in row.name] != []
    assert {row.worst.diagnosis for row in rows} == {"never reduced across TP"}
    assert all("expert_dp_group" in row.patches for row in rows)
    if tuner == "full":
        (excerpt, *_) = (text for kind, text in code_blocks(MANUAL) if kind == "text")
        assert shows(f"{report}\n", excerpt), str(report)


@pytest.fixture(scope="module")
def adapter(train):
    """A start that unpatched layouts share too."""
    return "--adapters", train("lora").file("checkpoint-3")


@pytest.mark.parametrize("layout", [TP2, "--pipeline_model_parallel_size 2"])
@pytest.mark.full  # the catalogue has `lora_seed` too
def test_a_new_adapter_starts_alike_on_every_layout(layout, train):
    expected = train("lora", patched=True).logged
    assert train("lora", layout, patched=True).logged == pytest.approx(expected, rel=1e-3)
    assert train("lora", layout).logged != pytest.approx(train("lora").logged, rel=1e-2)


@pytest.mark.full
def test_a_new_head_starts_alike_and_loads_again_at_tp_2(train, inputs):
    rows = (
        {"messages": [{"role": "user", "content": "a" * n}], "label": n % 3} for n in range(1, 17)
    )
    (labelled := inputs / "labelled.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = ("--task_type", "seq_cls", "--num_labels", "3", "--dataset", labelled)
    one, two = (train("full", layout, *task, patched=True) for layout in ("", TP2))
    assert two.logged == pytest.approx(one.logged, rel=1e-3) and len(one.logged) == 6
    again = (*task, "--model", one.file("checkpoint-3"))
    assert len(train("full", TP2, *again, patched=True).logged) == 6


@pytest.mark.full
def test_lora_logs_what_one_rank_does(train, adapter):
    expected = train("lora", "", *adapter).logged
    assert len(expected) == 6
    assert train("lora", TP2, *adapter).logged != pytest.approx(expected, rel=1e-3)
    assert train("lora", TP2, *adapter, patched=True).logged == pytest.approx(expected, rel=1e-3)
    assert diff(
        train("lora", "", *adapter).recording, train("lora", TP2, *adapter, patched=True).recording
    )


def test_an_adapter_trained_through_the_plugin_is_whole_and_loads_without_us(train, inputs):
    plugin = mcore_gradfix_command("plugin-path").strip()
    trained = train("lora", TP2, "--external_plugins", plugin)
    saved = trained.file("checkpoint-3")
    assert "[mcore_gradfix] expert_dp_group:" in trained.log.read_text()
    weights = load_file(saved / "adapter_model.safetensors")
    factors = [weight for name, weight in weights.items() if "lora_B" in name]
    assert len(factors) == 2 * (4 + 4 * 3)
    assert all(factor.any() for factor in factors)

    code = f"""
import sys; sys.modules["mcore_gradfix"] = sys.modules["transformer_engine"] = None
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained({str(inputs / "model")!r})
model = peft.PeftModel.from_pretrained(base, {str(saved)!r})
factors = [p for name, p in model.named_parameters() if "lora_B" in name]
print(all(p.any() for p in factors), sum(p.square().sum().item() for p in factors))
"""
    all_non_zero, squares = run_python(code).stdout.split()[-2:]
    assert all_non_zero == "True"
    assert float(squares) == pytest.approx(sum(f.square().sum().item() for f in factors), rel=1e-4)


def test_an_unpatched_checkpoint_resumes_with_its_moments_and_its_schedule(train):
    before = train("full", TP2, *BF16)
    resume = ("--finetune", "false", "--mcore_model", before.file("checkpoint-2"))
    resumed = train("full", TP2, *BF16, *resume, patched=True)
    assert resumed.log.read_text().count("replicas had drifted apart") == 1
    # The third step, on the saved weights. Only one replica of each drifted expert was saved.
    assert resumed.logged[0] == pytest.approx(before.logged[4], rel=1e-2)
    assert resumed.logged[0] != pytest.approx(before.logged[0], rel=1e-1)

    def weights(training, step):
        return load_file(training.file(f"checkpoint-{step}/model.safetensors"))["lm_head.weight"]

    start = weights(before, 2).float()
    anew = train("full", TP2, *BF16, *resume, "--no_load_optim", "true", patched=True)
    expected, *updates = (weights(each, 3) - start for each in (before, resumed, anew))
    with_the_moments, with_a_new_adam = ((each - expected).norm() for each in updates)
    assert with_the_moments < with_a_new_adam / 4


@pytest.mark.full
def test_an_rslora_adapter_resumes_as_the_model_that_was_saved(train):
    def first_loss(saved, patched):
        return train(
            "lora", "", "--use_rslora", "true", "--adapters", saved, patched=patched
        ).logged[0]

    ignored, honoured = (
        train("lora", "", "--use_rslora", "true", patched=patched).file("checkpoint-3")
        for patched in (False, True)
    )
    assert first_loss(ignored, True) == pytest.approx(first_loss(ignored, False), rel=1e-5)
    assert first_loss(honoured, True) != pytest.approx(first_loss(honoured, False), rel=1e-3)
    # As the first release with `lora_options` saved it.
    unmarked = shutil.copytree(honoured, honoured.with_name("unmarked"))
    (unmarked / "mcore_gradfix.json").unlink()
    assert first_loss(unmarked, True) == first_loss(honoured, True)


def test_a_patched_checkpoint_resumes_whole(train):
    before = train("full", TP2, *BF16, patched=True)
    resume = ("--finetune", "false", "--mcore_model", before.file("checkpoint-2"))
    resumed = train("full", TP2, *BF16, *resume, patched=True)
    assert resumed.logged == pytest.approx(before.logged[4:], rel=1e-5)
    weights = (load_file(t.file("checkpoint-3/model.safetensors")) for t in (before, resumed))
    torch.testing.assert_close(*weights)


@pytest.mark.full  # the next test, and tests/check, read such a file too
@pytest.mark.parametrize("tuner", TUNERS)
def test_check_reads_the_arguments_of_a_run(tuner, train, adapter):
    job = train(tuner, TP2, *(adapter if tuner == "lora" else ()))
    command = ("check", "--from-args", job.folder, "--unpatched", "--json")
    found = json.loads(mcore_gradfix_command(*command, exit_code=1))
    assert (found["layout"]["tp"], found["layout"]["sp"]) == (2, True)
    assert not found["settings"]["packed"] and bool(found["settings"]["lora"]) == (tuner == "lora")
    assert {fix["patch"] for row in found["gradients"] for fix in row["fixes"]} == {
        "expert_dp_group"
    }
    assert all(row["patched"]["diagnosis"] is None for row in found["gradients"])


@pytest.mark.full
def test_check_runs_the_trainer_from_the_arguments_of_a_run(train):
    command = ("check", "--json", "--", train("full", TP2).file("args.json"))
    found = json.loads(mcore_gradfix_command(*command))
    assert (found["settings"]["trainer"], found["layout"]["tp"]) == ("megatron sft, causal_lm", 2)
    assert {"update by Adam", "update after a resume"} <= {row["name"] for row in found["updates"]}
    assert "expert_dp_group" in {fix["patch"] for row in found["gradients"] for fix in row["fixes"]}
