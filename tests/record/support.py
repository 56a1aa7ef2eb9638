import contextlib

import torch

import mcore_gradfix
from mcore_gradfix.compare.shards import shard_of
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.patching.framework import LocalParameter
from mcore_gradfix.record import file
from mcore_gradfix.record.fingerprint import addressed, fingerprint
from mcore_gradfix.rigs.runner import new_folder


def record(folder, work, ranks=1, steps=None, patches=None, floor=False, **more):
    """`work` on each rank, recorded, and unpatched unless `patches` are given."""
    arguments = {"only": ()} if patches is None else patches
    arguments = {**arguments, "record": folder, "record_steps": steps, **more}

    def until_it_exits():
        with contextlib.suppress(SystemExit):
            work()
        mcore_gradfix._recording._recorder.at_exit()  # a forked rank skips `atexit`

    if floor:
        run_patched(until_it_exits, ranks, {**arguments, "record_noise": True})
    run_patched(until_it_exits, ranks, arguments)
    return folder


def wrong(report):
    return {each.tensor: each.diagnosis for each in report.tensors if not each.ok}


def unjudged(report):
    return {name: each.why for each in report.unjudged for name in each.tensors}


def replayed(run):
    """Recordings of the reference and the ranks of a run that has gradients but no optimizer."""
    generator = torch.Generator().manual_seed(0)
    weights = {n: torch.randn(g.shape, generator=generator) for n, g in run.reference.grads.items()}

    def shard(name, shape, rank):
        return shard_of(weights[name], name, shape, rank, run.reference.sections.get(name, (1,)))

    for steps in ([run.reference], run.steps):
        folder = new_folder()
        for rank, step in enumerate(steps):
            held = (
                LocalParameter(n, shard(n, grad.shape, rank), True, grad)
                for n, grad in step.grads.items()
            )
            header = file.Header(rank, len(steps), 1, "torch", {}, [], {}, [], [], [], [])
            path = file.create(folder, header)
            file.append(
                path,
                file.Update(
                    1, parts=[fingerprint(e, addressed(e))._replace(is_shard=None) for e in held]
                ),
            )
            file.finish(path)
        yield folder
