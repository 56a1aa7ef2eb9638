from mcore_gradfix.harness.runs import run_patched


def record(folder, work, ranks=1, steps=None, patches=None):
    """`work` on each rank, recorded, and unpatched unless `patches` are given."""
    arguments = {"only": ()} if patches is None else patches
    run_patched(work, ranks, {**arguments, "record": folder, "record_steps": steps})
    return folder


def wrong(report):
    return {each.tensor: each.diagnosis for each in report.tensors if not each.ok}


def unjudged(report):
    return {name: each.why for each in report.unjudged for name in each.tensors}
