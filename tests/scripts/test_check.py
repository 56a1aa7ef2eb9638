"""`check -- COMMAND` on a script of the user's own."""

import json
import shlex

import pytest

from tests import two_devices

from .support import checked, fixes_in, full, is_right

TORCHRUN = "torchrun", "--nproc-per-node", "8"
FSDP2 = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
"""


def test_a_sound_job_is_not_affected(command):
    report = checked(*TORCHRUN, *command("--lora"), updates=True)
    assert len(report["updates"]) == 5
    assert is_right(report, "unpatched")
    assert (report["layout"]["dp"], report["real_layout"]["dp"]) == (2, 8)
    assert all("lora_" in row["name"] for row in report["gradients"])
    assert not any("zero or mostly rounding" in each for each in report["left_out"])


def test_a_fault_of_the_framework_is_named_with_its_patch(command):
    report = checked(*TORCHRUN, *command("--tp", "8", model="QWEN3_8B"))
    assert (report["layout"]["tp"], report["layout"]["dp"]) == (2, 1)
    assert fixes_in(report) & {"tp_accumulated_sum", "tp_head_weights"}


def test_a_balancing_loss_is_judged_by_its_weight(command):
    flags = "--balance", "--steps", "1", "--later", "8"
    report = checked("python", *command(*flags, model="QWEN3_MOE"))
    assert (report["layout"]["dp"], fixes_in(report)) == (1, {"trainer_loss_weight"})


def test_accelerates_config_shards_the_model(command, tmp_path):
    (config := tmp_path / "fsdp.yaml").write_text(FSDP2)
    first = "import os; assert trainer.accelerator.is_fsdp2 == (os.environ['WORLD_SIZE'] == '2')"
    report = checked("accelerate", "launch", "--config_file", config, *command("--first", first))
    assert is_right(report, "unpatched")
    assert report["settings"]["sharding"] == "FSDP2"


OWN_OPTIMIZER = """
class Own(torch.optim.SGD):
    def step(self, closure=None):
        {step}
        super().step()
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        {load}
trainer.optimizer = None
trainer.optimizer_cls_and_kwargs = Own, dict(lr=0.5, momentum=0.9)
"""


@pytest.mark.parametrize(
    ("step", "load", "wrong"),
    [
        full(
            "pass",
            "self.state.clear()",
            ["optimizer's state after a resume", "update after a resume"],
        ),
        full(
            "model.lm_head.weight.grad *= int(os.environ['WORLD_SIZE'])", "pass", ["update by Own"]
        ),
    ],
)
def test_a_fault_in_the_users_optimizer_is_found(step, load, wrong, command):
    first = "import os" + OWN_OPTIMIZER.format(step=step, load=load)
    report = checked(*TORCHRUN, *command("--first", first), updates=True, exit_code=1)
    assert is_right(report, "patched")
    assert [row["name"] for row in report["updates"] if row["patched"]["diagnosis"]] == wrong


@pytest.mark.full
def test_a_checkpoint_that_cannot_be_written_keeps_the_job_from_passing(command):
    first = "trainer._save_optimizer_and_scheduler = lambda _: 1 / 0"
    report = checked("python", *command("--first", first), updates=True, exit_code=2)
    assert "a resume, which fails with ZeroDivisionError" in report["error"]
    assert [row["name"] for row in report["updates"]] == ["update by Adam"]


@pytest.mark.full
@pytest.mark.parametrize("rate", [0.0, 1e-12])
def test_steps_that_are_too_small_to_see_keep_the_job_from_passing(rate, command):
    first = f"trainer.optimizer = torch.optim.AdamW(model.parameters(), {rate})"
    report = checked("python", *command("--first", first), updates=True, exit_code=2)
    assert "lost in the weights' rounding" in report["error"]


@pytest.mark.full
def test_settings_that_are_built_again_do_not_change_the_job(command):
    report = checked(*TORCHRUN, *command("--again"))
    assert report["settings"]["micro_batches"] == 2


def test_a_fault_in_the_users_loss_is_found(command):
    report = checked("python", *command("--loss", "sum_of_means"), exit_code=1)
    assert not is_right(report, "patched")
    assert report["grad_norm"]["patched"]["ratio"] > 1.5


@pytest.mark.full
def test_a_fault_in_the_users_callback_is_found(command):
    drops = (
        "class Drops(transformers.TrainerCallback):\n"
        "    def on_substep_end(self, *_, **__): model.lm_head.zero_grad()\n"
        "trainer.add_callback(Drops())"
    )
    report = checked("python", *command("--first", drops), exit_code=1)
    wrong = [row["name"] for row in report["gradients"] if row["patched"]["diagnosis"]]
    assert wrong == ["lm_head.weight"]


@pytest.mark.full
def test_a_loss_that_couples_its_samples_is_held_to_the_mean_over_micro_batches(command):
    report = checked("python", *command("--loss", "contrastive"))
    assert any("defined on a micro-batch" in each for each in report["left_out"])


@pytest.mark.full
def test_a_loss_that_indexes_the_logits_gets_the_real_vocabulary(command):
    report = checked("python", *command("--loss", "indexed"), flags=("--timeout", "300"))
    assert "vocab_size" not in {change["field"] for change in report["shrunk"]}


@pytest.mark.full
def test_what_cannot_run_is_not_judged(command):
    settings = json.dumps({"fsdp": "full_shard", "fsdp_config": {"version": 1}})
    report = checked(*TORCHRUN, *command("--settings", settings), exit_code=2)
    assert "FSDP1" in report["error"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('hello')", "ends without a training step"),
        (
            "import torch\nstep = torch.optim.SGD([torch.ones(1)]).step\nwhile True: step()",
            "trains in a loop of its own",
        ),
        full("from megatron.core import mpu", "imports Megatron"),
        full("import sys; sys.exit('no data')", "ended with no data"),
        full("import argparse; argparse.ArgumentParser().parse_args(['--x'])", "refuses its flags"),
    ],
)
def test_a_script_that_reaches_no_trainer_is_not_judged(source, words, tmp_path):
    (script := tmp_path / "train.py").write_text(source)
    assert words in checked("python", script, exit_code=2)["error"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("python", "absent.py"), "there is no script 'absent.py'"),
        (("python", "-c", "pass"), "needs python to be given a script"),
        (("accelerate", "config"), "takes only `accelerate launch`"),
        (("torchrun", "--nproc-per-node"), "torchrun: argument --nproc-per-node"),
    ],
)
def test_a_bad_command_is_refused(words, message):
    assert message in checked(*words, exit_code=2)["error"]


@pytest.mark.full
def test_bf16_finds_a_fault_and_passes_a_sound_job(command):
    report = checked(*TORCHRUN, *command(), flags=["--bf16"])
    assert report["settings"]["bf16"]
    assert 1e-3 < report["loss"]["patched"]["tolerance"] < 0.2
    checked("python", *command("--loss", "sum_of_means"), flags=["--bf16"], exit_code=1)


@pytest.mark.full
def test_on_a_device(command, monkeypatch):
    two_devices.emulate(monkeypatch.setattr, count=2)
    report = checked(*TORCHRUN, *command(), flags=["--device", "cuda"])
    assert report["settings"]["device"] == "cuda"


@pytest.mark.full
def test_a_shell_script_and_the_config_that_it_writes(command, tmp_path):
    words = shlex.join(map(str, command()))
    script = f"cd {tmp_path}\ncat >fsdp.yaml <<END{FSDP2}END\n"
    script += f"accelerate launch --config_file fsdp.yaml {words}"
    (tmp_path / "train.sh").write_text(script)
    assert checked("bash", tmp_path / "train.sh")["settings"]["sharding"] == "FSDP2"
    assert not (tmp_path / "fsdp.yaml").exists()
