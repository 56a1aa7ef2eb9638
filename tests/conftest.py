import os

import pytest

from mcore_gradfix import check, cpu
from mcore_gradfix.cpu.deepspeed import preload_deepspeed
from rigs import python311, stacks
from tests.support import older_than

# These run only when named, in a process of their own: importing mcore-bridge rewrites parts of
# megatron-core, and DeepSpeed has its own CPU accelerator.
collect_ignore = ["guard", "patches/deepspeed", "patches/megatron_core"]
collect_ignore += ["patches/gemma4"]  # it needs another transformers
collect_ignore += ["matrix", "ms_swift"]  # these are slow


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "npu"),
        default="cpu",
        help="run the tests that take the `device` fixture, and only those, on an accelerator",
    )
    parser.addoption("--spot", action="store_true", help="run only what is marked for this stack")
    parser.addoption("--full", action="store_true", help="run the tests marked `full` too")
    parser.addoption("--stack", help="a name in stacks/: fail unless its releases are on the path")


def pytest_configure(config):
    stack = config.getoption("stack")
    pins = stacks.pinned_in(stack) if stack else {}
    try:
        stacks.require(pins)
    except LookupError as error:
        raise pytest.UsageError(str(error)) from None
    if not older_than("megatron-core", "0.19"):
        python311.backfill()
    if "deepspeed" in pins:
        preload_deepspeed()
    elif config.getoption("device") == "cpu":
        cpu.preload(*check.MEGATRON)
    else:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerance is fp32's


def pytest_collection_modifyitems(config, items):
    stack, on_cpu = config.getoption("stack") or stacks.BASE, config.getoption("device") == "cpu"

    def runs_here(item):
        only_on = item.get_closest_marker("stack")
        if not (on_cpu or "device" in item.fixturenames) or (only_on and stack not in only_on.args):
            return False
        if item.get_closest_marker("full"):
            return config.getoption("full")
        return bool(only_on or item.get_closest_marker("spot") or not config.getoption("spot"))

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    not_run = [*reporter.stats.get("skipped", ()), *reporter.stats.get("xfailed", ())]
    # XTuner v1 is not on PyPI, so nothing can install it.
    if any("patches/xtuner/" not in report.nodeid for report in not_run):
        reporter.write_line("\nA skipped test proves nothing, so this run fails.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def device(request):
    return request.config.getoption("device")
