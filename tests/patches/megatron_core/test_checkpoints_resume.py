"""Patches that change what an optimizer does leave its checkpoint as it was."""

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

from mcore_gradfix.harness.jobs import unpatched_reference
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.fsdp import FsdpTrainer
from mcore_gradfix.rigs.gpt import gpt_job
from mcore_gradfix.rigs.optimizers import staged_mtp_trainer

PP2 = Layout(pp=2)


def sharded(trainer, is_loading=False):
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    model = trainer.model.sharded_state_dict(metadata=metadata)
    return {"model": model, "optimizer": trainer.optimizer.sharded_state_dict(model, is_loading)}


def embedding(trainer):
    return trainer.model.embedding.word_embeddings.weight.detach()


@pytest.mark.full  # Megatron writes it from a new interpreter
def test_mtp_under_adam_resumes_across_the_patch(tmp_path):
    def train_and_save():
        trainer = staged_mtp_trainer(PP2)
        trainer.step()
        dist_checkpointing.save(sharded(trainer), str(tmp_path))
        return embedding(trainer)

    def resume():
        trainer = staged_mtp_trainer(PP2)
        trainer.step()  # the optimizer makes its state
        saved = dist_checkpointing.load(sharded(trainer), str(tmp_path))
        trainer.model.load_state_dict(saved["model"])
        trainer.optimizer.load_state_dict(saved["optimizer"])
        resumed = embedding(trainer).clone()
        trainer.step()
        return resumed, embedding(trainer)

    first, _ = run_patched(train_and_save, 2, {"skip": "mtp_embedding_optimizer"})
    (resumed, stepped), (its_copy, stepped_copy) = run_patched(resume, 2, {"strict": True})
    assert resumed.equal(first) and its_copy.equal(first)
    assert stepped.equal(stepped_copy) and not torch.equal(stepped, first)


def test_megatron_fsdp_places_each_tensor_as_before():
    job = gpt_job(perform_initialization=False)
    weights = unpatched_reference(job).weights

    def places():
        (fsdp,) = FsdpTrainer(job, Layout(tp=2, sp=True), weights).ddps
        tensors = fsdp.state_dict().items()
        return {n: (t.shape, str(t.placements)) for n, t in tensors if hasattr(t, "placements")}

    before = run_patched(places, 2, None)
    assert before[0] and run_patched(places, 2, {"strict": True}) == before
