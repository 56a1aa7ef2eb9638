"""A loss is judged by its gradient, whatever words it has."""

import pytest

from mcore_gradfix import apply
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.rewriting import edit
from mcore_gradfix.rigs.suites import SWIFT

_TRAINERS = "swift.megatron.trainers"
LOSSES = {
    "dapo_micro_batches": (
        (f"{_TRAINERS}.grpo_trainer", "MegatronGRPOTrainer.loss_func"),
        "normalizer = num_items_in_batch / dp_size",
    ),
    "gkd_cp_loss": (
        (f"{_TRAINERS}.gkd_trainer", "MegatronGKDTrainer.loss_func"),
        "loss = loss / mpu.get_context_parallel_world_size()",
    ),
    "infonce_dp_batch": (
        ("swift.loss.embedding", "InfonceLoss.__call__"),
        "all_sentences[rank] = sentences",
    ),
}
_LABELS, _SCALE = "labels = labels.repeat(world_size)", "sentences.register_hook(lambda g: 2 * g)"


@pytest.mark.stack("swift-4.5.2")
@pytest.mark.parametrize(
    ("patch", "added", "state"),
    [
        ("dapo_micro_batches", "self.args.num_microbatches", "active"),
        (
            "dapo_micro_batches",
            "normalizer /= vars(self.args)['num_micro' 'batches']",
            "not_needed",
        ),
        ("dapo_micro_batches", "normalizer *= 3", "unsupported"),
        ("gkd_cp_loss", "num_tokens = jsd_num_valid", "active"),
        ("gkd_cp_loss", "loss = loss * self.args.context_parallel_size", "not_needed"),
        ("gkd_cp_loss", "loss = loss / self.args.context_parallel_size", "unsupported"),
        ("infonce_dp_batch", "all_labels = gradient_scale = None", "active"),
        ("infonce_dp_batch", f"{_LABELS}; {_SCALE}", "not_needed"),
        ("infonce_dp_batch", _LABELS, "unsupported"),
    ],
)
def test_with_a_line_added_to_the_loss(patch, added, state):
    def work():
        function, line = LOSSES[patch]
        edit(*function, {line: f"{line}\n{added}"})
        return apply(only=patch)[patch]

    SWIFT.load()
    (found,) = run_ranks(work, 1)
    assert found.state == state, found.why


@pytest.mark.stack("swift-4.5.2")
def test_a_fix_in_the_count_of_dapos_tokens_is_not_corrected_again():
    def work():
        count = "total_token_count_tensor / rollout_group_size"
        method = "MegatronGRPOTrainer._generate_and_score_completions"
        edit(f"{_TRAINERS}.grpo_trainer", method, {count: f"{count} / self.args.num_microbatches"})
        return apply(only="dapo_micro_batches")["dapo_micro_batches"]

    SWIFT.load()
    assert run_ranks(work, 1)[0].state == "unsupported"
