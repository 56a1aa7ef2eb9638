import atexit
import gc
import importlib
import os
import pkgutil
import sys

import pytest

import stacks
from mcore_gradfix import cpu, guard, harness, record, status
from mcore_gradfix.cpu.deepspeed import preload_deepspeed
from mcore_gradfix.rigs.suites import MAIN, SUITES, TRAINER
from stacks import ROOT
from tests.examining import examine_ahead
from tools.suites.plan import paths

# A bare `pytest` is the main suite. The others cannot share its process, and run only when named.
_IN_MAIN = {ROOT / path for path in paths(MAIN.selections[0].tests)}
collect_ignore = [str(path) for path in (ROOT / "tests").iterdir() if path not in _IN_MAIN]
collect_ignore += [
    path for suite in SUITES.values() for each in suite.selections for path in each.without.split()
]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "npu"),
        default="cpu",
        help="run the tests that take the `device` fixture, and only those, on an accelerator",
    )
    parser.addoption("--spot", action="store_true", help="run only what is marked for this stack")
    parser.addoption("--full", action="store_true", help="run the tests marked `full` too")
    parser.addoption("--rest", action="store_true", help="run only what would be left out")
    parser.addoption("--stack", help="a name in stacks/: fail unless its releases are on the path")


def pytest_configure(config):
    stack = config.getoption("stack")
    pins = stacks.pinned_in(stack) if stack else {}
    try:
        stacks.require(pins)
    except LookupError as error:
        raise pytest.UsageError(str(error)) from None
    if str(stack).startswith(("trainer-", "llamafactory-")):
        TRAINER.load()
    elif "deepspeed" in pins:
        preload_deepspeed()
    elif config.getoption("device") == "cpu":
        cpu.preload(*harness.MEGATRON)
    else:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerance is fp32's
    _warm_up()
    gc.freeze()  # pytest collects garbage several times as it ends
    atexit.register(gc.unfreeze)  # or extension modules report leaks


def _warm_up():
    """Once here, what each of some thousand forked ranks would otherwise import and look up."""
    status()
    for package in (guard, record):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(found.name)


def pytest_collection_modifyitems(config, items):
    stack, on_cpu = config.getoption("stack") or stacks.BASE, config.getoption("device") == "cpu"

    def is_chosen(item):
        if item.get_closest_marker("full"):
            return config.getoption("full")
        is_marked = item.get_closest_marker("stack") or item.get_closest_marker("spot")
        return bool(is_marked) or not config.getoption("spot")

    def runs_here(item):
        only_on = item.get_closest_marker("stack")
        can_run = (on_cpu or "device" in item.fixturenames) and (
            not only_on or stack in only_on.args
        )
        return can_run and is_chosen(item) != config.getoption("rest")

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)


def pytest_runtest_setup(item):
    if item.config.getoption("device") == "cpu":
        examine_ahead(len(sys.modules))


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter.stats.get("skipped") or reporter.stats.get("xfailed"):
        reporter.write_line("\nA skipped test proves nothing, so this run fails.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    elif session.config.getoption("rest") and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


@pytest.fixture
def device(request):
    return request.config.getoption("device")
