from mcore_gradfix.check import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.harness.weights import random_weights
from mcore_gradfix.rigs.suites import VERL


def test_the_expert_bias_counts_the_tokens_that_one_rank_does():
    VERL.load()
    import torch.distributed as dist

    from mcore_gradfix.rigs.verl import packed_job

    job = packed_job(
        "qwen3_moe", moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid"
    )

    def weights():
        Layout().initialize()
        return random_weights(job.build(Layout()))

    (whole,) = run_patched(weights, 1, None)

    def counted(layout, patches):
        def work():
            trainer = Trainer(job, layout, whole)
            job.token_losses(trainer.ddp, 0)
            counts = trainer.model.decoder.layers[0].mlp.router.local_tokens_per_expert
            dist.all_reduce(counts)
            return counts.tolist()

        return run_patched(work, layout.world_size, patches)[0]

    expected, layout = counted(Layout(), None), Layout(2, sp=True)
    assert counted(layout, None) != expected
    assert counted(layout, {"strict": True}) == expected
