"""verl's own SFT trainer on its Megatron engine: one rank against a layout, without and with us."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch.distributed as dist

from mcore_gradfix import apply, cpu
from mcore_gradfix.cpu import RankError
from mcore_gradfix.diff import diff
from mcore_gradfix.patching import agreement

from . import launch
from .inputs import FP32, MEGATRON, STEPS, settings_for, write_inputs

COMMAND = Path(sys.executable).with_name("mcore-gradfix")
TP, CP = "engine.tensor_model_parallel_size=2", "engine.context_parallel_size=2"
EP = ("engine.expert_model_parallel_size=2", "engine.expert_tensor_parallel_size=1")
LORA = "model.lora.rank=8"
AUX_LOSS = (
    f"{MEGATRON}.moe_aux_loss_coeff=1.0",
    f"{MEGATRON}.moe_router_load_balancing_type=aux_loss",
)
PER_TOKEN = f"{MEGATRON}.calculate_per_token_loss=true"


@dataclass
class Training:
    folder: Path

    @property
    def log(self):
        return self.folder / "log"

    @property
    def recording(self):
        return self.folder / "recording"

    @property
    def logged(self):
        found = launch.logged(self.log)
        assert len(found) == 2 * STEPS
        return found

    @property
    def as_adapter(self):
        saved = self.folder / f"global_step_{STEPS}" / "model" / "dist_ckpt"
        return LORA, f"model.lora.adapter_path={saved}"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    launch.import_verl()
    folder = tmp_path_factory.mktemp("inputs")
    cpu.run_ranks(lambda: write_inputs(folder), 1)
    return folder


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    @functools.cache
    def train(ranks, *settings, patched=False):
        training = Training(tmp_path_factory.mktemp("training"))
        patches = {"guard": "raise", "strict": True} if patched else {"only": ()}
        patches |= {"record": training.recording, "record_steps": STEPS}
        overrides = [*settings_for(inputs, training.folder), *FP32, *settings]
        launch.fork(overrides, training.log, ranks, patches)
        return training

    return train


@pytest.fixture(scope="module")
def adapter(train):
    """Saved without the patches. A new one is drawn differently on each layout."""
    return train(1, LORA, "model.lora.lora_B_init_method=xavier").as_adapter


def assert_alike(found, expected):
    assert found.logged == pytest.approx(expected.logged, rel=1e-4)
    report = diff(expected.recording, found.recording)
    assert (report.ok, report.steps, report.unjudged) == (True, STEPS, ())


def suggested(expected, found):
    return {name for row in diff(expected.recording, found.recording).rows for name in row.patches}


@pytest.mark.parametrize(
    ("layout", "patches"),
    [((TP, *EP), {"gathered_norm_grad", "adapter_ep_sum"}), ((TP,), {"adapter_expert_tp"})],
    ids=["ep", "etp"],
)
def test_lora_matches_one_rank_only_with_the_patches(layout, patches, train, adapter):
    expected = train(1, *adapter)
    assert suggested(expected, train(2, *adapter, *layout)) >= patches
    assert_alike(train(2, *adapter, *layout, patched=True), expected)


def test_an_adapter_saved_with_the_patches_loads_without_them(train, adapter):
    patched, plain = train(2, *adapter, TP, *EP, patched=True), train(1, *adapter)
    expected = train(1, *plain.as_adapter).logged
    assert train(1, *patched.as_adapter).logged == pytest.approx(expected, rel=1e-3)
    assert expected != pytest.approx(plain.logged, rel=1e-3)


@pytest.mark.parametrize(
    ("layout", "more"),
    [((TP, *EP), ()), ((TP, *EP), (PER_TOKEN,)), ((CP,), ())],
    ids=["ep", "per_token", "cp"],
)
def test_the_auxiliary_loss_matches_one_rank_only_with_the_patches(layout, more, train):
    expected = train(1, *AUX_LOSS, *more, patched=True)
    assert not diff(expected.recording, train(2, *AUX_LOSS, *more, *layout).recording).ok
    assert_alike(train(2, *AUX_LOSS, *more, *layout, patched=True), expected)


def test_a_job_with_one_rank_patched_says_so_before_its_first_forward_pass(inputs, tmp_path):
    def on_the_first_rank():
        agreement._WAIT_SECONDS = 0.2
        if dist.get_rank() == 0:
            apply(strict=True)

    overrides = [*settings_for(inputs, tmp_path), LORA, TP]
    with pytest.raises(RankError, match=r"GradfixError: .*rank 1 has not applied the patches"):
        launch.fork(overrides, tmp_path / "log", 2, on_the_first_rank)


def test_the_users_own_command_under_torchrun(train, inputs, adapter, tmp_path):
    found = Training(tmp_path)
    prefix = (COMMAND, "record", found.recording, "--steps", str(STEPS), "--cpu")
    overrides = [*settings_for(inputs, tmp_path), *FP32, *adapter, TP, *EP]
    launch.torchrun((*prefix, "--guard", "raise", "--"), overrides, found.log, 2)
    assert_alike(found, train(1, *adapter))
    assert "[mcore_gradfix] WARNING" not in found.log.read_text()
