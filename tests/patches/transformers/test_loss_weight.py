"""`trainer_loss_weight` beside code that replaces the loss, and on jobs that it must not change."""

import dataclasses
import functools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import Trainer

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.trainer.jobs import job_of, on_layout
from mcore_gradfix.rigs.trainer.on_trl import sft_job
from tests.patches.rows import is_right

NAME = "trainer_loss_weight"
OFF, ON = {"skip": NAME}, {}
DP2 = Layout(dp=2)
CLASSIFIER = {"model_type": "llama", "head": "SequenceClassification", "labels": "classes"}


def has_the_same_bits(run, other):
    return all(run.steps[0].grads[name].equal(grad) for name, grad in other.steps[0].grads.items())


def next_token_loss(logits, labels, reduction="mean"):
    return functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction=reduction)


def with_loss(loss, **attributes):
    class Own(Trainer):
        def __init__(self, **fields):
            super().__init__(**fields)
            vars(self).update(attributes)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            stock = functools.partial(super().compute_loss, model, inputs)
            return loss(self, model, inputs, num_items_in_batch, stock)

    return Own


def counted(trainer, model, inputs, count, _):
    total = next_token_loss(model(inputs["input_ids"]).logits, inputs["labels"], "sum")
    return total / count * trainer.accelerator.num_processes


def weighted_by_hand(trainer, model, inputs, count, _):
    share = (inputs["labels"] != -100).sum() / count
    return model(**inputs).loss * share * trainer.accelerator.num_processes


def divided_by_hand(trainer, _, __, ___, stock):
    """As ms-swift's trainer of classifiers does."""
    return stock() / trainer.args.gradient_accumulation_steps


def made_up_for(trainer, _, __, count, stock):
    each = trainer.args.gradient_accumulation_steps * trainer.accelerator.num_processes
    return stock(num_items_in_batch=count) / each


def counted_function(outputs, labels, num_items_in_batch):
    return next_token_loss(outputs.logits, labels, "sum") / num_items_in_batch


def summing_on_its_own(**fields):
    """As Liger does: its kernel is none of torch's loss functions."""

    def fused(logits, labels, num_items_in_batch=None, **_):
        chosen = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
        counts = labels[:, 1:] != -100
        return -chosen[counts].sum() / (num_items_in_batch or counts.sum())

    fields["model"].loss_function = lambda logits, labels, *_, **more: fused(logits, labels, **more)
    return Trainer(**fields)


def llama(trainer, **fields):
    return job_of("llama", trainer=trainer, **fields)


def accepting_the_count(trainer):
    return with_loss(trainer, model_accepts_loss_kwargs=True)


SOUND = {
    "the count": llama(with_loss(counted)),
    "a share by hand": llama(with_loss(weighted_by_hand)),
    "compute_loss_func": llama(functools.partial(Trainer, compute_loss_func=counted_function)),
    "a fused loss": llama(summing_on_its_own),
    "divided by hand": job_of(**CLASSIFIER, trainer=accepting_the_count(divided_by_hand)),
    "made up for": job_of(**CLASSIFIER, trainer=accepting_the_count(made_up_for)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_loss_that_is_right_is_not_corrected_again(name):
    before, after = (on_layout(SOUND[name], DP2, patches) for patches in (OFF, ON))
    assert is_right(before)
    assert is_right(after)
    assert has_the_same_bits(after, before)


@pytest.mark.parametrize("layout", [Layout(), pytest.param(Layout(dp=3), marks=pytest.mark.full)])
def test_an_unaffected_job_keeps_every_bit_when_three_divides_its_step(layout):
    job = job_of("llama", micro_batch=2 if layout.dp == 1 else 1)
    job = dataclasses.replace(job, samples=job.samples[:6])
    before, after = (on_layout(job, layout, patches) for patches in (OFF, ON))
    assert has_the_same_bits(after, before)
    assert not after.status[NAME].acts


def plain_mean(outputs, labels, num_items_in_batch):
    return next_token_loss(outputs.logits, labels)


def in_a_checkpoint(**fields):
    def loss(logits, labels, *_, **__):
        return checkpoint(next_token_loss, logits, labels, use_reentrant=False)

    fields["model"].loss_function = loss
    return Trainer(**fields)


def passing_on(_, __, ___, count, stock):
    return stock(num_items_in_batch=count).mean()


def saying_no(build):
    def trainer(**fields):
        (built := build(**fields)).model_accepts_loss_kwargs = False  # as LLaMA-Factory does
        return built

    return trainer


WRONG = {
    "the model's mean": llama(with_loss(lambda _, model, inputs, *__: model(**inputs).loss)),
    "the count withheld": llama(with_loss(lambda *given: given[-1]())),
    "a function's mean": llama(functools.partial(Trainer, compute_loss_func=plain_mean)),
    "passed on": job_of("t5", "Seq2SeqLM", trainer=with_loss(passing_on)),
    "a fused mean": llama(saying_no(summing_on_its_own)),
    "recomputed": llama(in_a_checkpoint),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_plain_mean_is_mended_whoever_computes_it(name):
    assert not is_right(on_layout(WRONG[name], DP2, OFF))
    assert is_right(on_layout(WRONG[name], DP2, ON))


def test_a_subclass_that_adds_a_term_is_left_as_it_was_and_told_so():
    def regularised(_, model, __, count, stock):
        return stock(num_items_in_batch=count) + model.score.weight.square().sum()

    job = job_of(**CLASSIFIER, trainer=accepting_the_count(regularised))
    before, after = (on_layout(job, Layout(), patches) for patches in (OFF, ON))
    assert has_the_same_bits(after, before)
    assert "Own.compute_loss changes Trainer's loss" in after.status[NAME].warnings[0]


def test_a_micro_batch_without_labels_counts_for_nothing():
    job = job_of("t5", "Seq2SeqLM")
    for each in job.samples[2:4]:
        each["labels"] = torch.full_like(each["labels"], -100)
    assert is_right(on_layout(job, Layout(), ON))


@pytest.mark.parametrize("regression", [False, True])
def test_a_short_last_micro_batch_weighs_as_its_samples(regression):
    job = job_of(**CLASSIFIER, config={"num_labels": 1 if regression else 2}, micro_batch=3)
    for each in job.samples if regression else ():
        each["labels"] = each["labels"].float()
    job = dataclasses.replace(job, on_ranks={"gradient_accumulation_steps": 4})
    assert is_right(on_layout(job, Layout(), ON))


THREE_STEPS = {"max_steps": 3, "learning_rate": 0.0}


def test_the_third_step_is_mended_too():
    assert is_right(on_layout(job_of("t5", "Seq2SeqLM", arguments=THREE_STEPS), DP2, ON))


def test_an_unaffected_job_stops_counting():
    def counting(**fields):
        trainer, ours = Trainer(**fields), []
        gather, train = trainer.accelerator.gather, trainer.train
        trainer.accelerator.gather = lambda each: ours.append(each.dim() == 2) or gather(each)

        def train_and_count():
            result = train()
            assert sum(ours) == 2
            return result

        if fields["args"].world_size > 1:
            trainer.train = train_and_count
        return trainer

    assert is_right(on_layout(llama(counting, arguments=THREE_STEPS), DP2, ON))


def test_in_bf16_an_unaffected_job_keeps_every_bit():
    job = job_of("llama", arguments={"bf16": True})
    job = dataclasses.replace(job, samples=job.samples[:6])
    assert has_the_same_bits(*(on_layout(job, Layout(), patches) for patches in (OFF, ON)))


def test_trls_trainer_is_mended_once():
    job = sft_job(model_type="qwen3_vl", head="ImageTextToText")
    assert is_right(on_layout(job, DP2, ON))


@pytest.mark.full
def test_a_compiled_model_is_mended_and_compiled_once(monkeypatch):
    graphs = []

    def compiled(**fields):
        def backend(graph, inputs):
            graphs.append(graph)
            assert len(graphs) == 1
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        monkeypatch.delenv("TORCHDYNAMO_DISABLE")
        torch._dynamo.config.disable = False
        torch._C._pop_torch_function_stack()  # the CPU stack's, which cannot be traced
        model = fields["model"]
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
        trainer = Trainer(**fields)
        train = trainer.train
        trainer.train = lambda: (train(), graphs[0])[0]
        return trainer

    job = job_of(
        **CLASSIFIER, trainer=compiled, config={"problem_type": "single_label_classification"}
    )
    for each in job.samples:
        for key, filler in (("input_ids", 0), ("attention_mask", 0)):
            each[key] = functional.pad(each[key], (0, 16 - len(each[key])), value=filler)
    assert is_right(on_layout(job, Layout(), ON))
