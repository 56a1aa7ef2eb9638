"""Every setting on one release."""

import importlib
import sys
from typing import Any

from benchmarks import results
from mcore_gradfix.cpu import accelerate, deepspeed
from mcore_gradfix.harness.output import silence
from mcore_gradfix.rigs import accumulation
from stacks.deepspeed_releases import COMMON, OTHERS, PATCHES, folder_of

from .saved import PACKAGES, problems, result_name

# The last is in no table. Up to 0.17.5, ZeRO-3 does not have the fault of autocast that it shows.
_JOBS = [*(setting.words for setting in (*COMMON, *OTHERS)), "zero2 autocast"]
_SHARED = ("torch._dynamo", "functorch.compile", "transformers.trainer")


def preload(any_release: str) -> None:
    """What no release changes. accelerate has to see that there is a DeepSpeed."""
    sys.path.insert(0, str(folder_of(any_release)))
    deepspeed.install()
    deepspeed.hide_what_needs_a_gpu()
    accelerate.install()
    for module in (*_SHARED, "transformers.models.qwen3.modeling_qwen3"):
        importlib.import_module(module)
    for words in _JOBS:
        accumulation.reference_of(words)
    assert "deepspeed" not in sys.modules
    del sys.path[0]


def measure(release: str, save: bool) -> None:
    from mcore_gradfix.patching.introspection import version_in_metadata

    sys.path.insert(0, str(folder_of(release)))
    version_in_metadata.cache_clear()
    deepspeed.preload_deepspeed()
    assert version_in_metadata("deepspeed") == release
    by_default = [name for name, patch in PATCHES.items() if not patch.opt_in]
    with silence(errors_too=True):
        off = accumulation.run_together(_JOBS, None)
        on = accumulation.run_together(_JOBS, {"only": by_default})
    runs = [each for each in on.values() if not isinstance(each, str)]
    statuses = [ranks[name] for run in runs for ranks in run.statuses for name in by_default]
    figures = {
        "settings": {words: _outcome(words, off[words], on[words]) for words in _JOBS},
        "acted": sorted({each.name for each in statuses if each.acts}),
        "warnings": sorted({text for each in statuses for text in each.warnings}),
    }
    if save:
        results.save(result_name(release), figures, PACKAGES)
    found = [*problems(release, figures)]
    print(f"{release}: {'; '.join(found) or 'ok'}", flush=True)
    sys.exit(int(bool(found)))


def _outcome(words: str, off: Any, on: Any) -> dict[str, Any]:
    both_ran = not isinstance(off, str) and not isinstance(on, str)
    return {
        "off": _describe(words, off),
        "on": _describe(words, on),
        "identical": both_ran and on.is_identical_to(off, norm=True),
    }


def _describe(words: str, run: Any) -> dict[str, Any]:
    from mcore_gradfix.harness.deepspeed.steps import shares

    if isinstance(run, str):
        return {"error": run[:100]}
    found, reference = run.comparison, accumulation.reference_of(words)
    return {
        "gradient": max(each.error for each in found.grads.values()),
        "norm": min(found.grad_norm.error, 1e9),  # JSON has no infinity
        "shares": [round(each, 6) + 0.0 for each in shares(run, reference, 1)],
    }
