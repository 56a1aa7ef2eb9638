import importlib.metadata
import os
import typing

import pytest
import typing_extensions

from mcore_gradfix import check, cpu


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "npu"),
        default="cpu",
        help="run the tests that take the `device` fixture, and only those, on an accelerator",
    )
    parser.addoption("--megatron-core", help="fail unless this release is the one under test")


def pytest_configure(config):
    wanted = config.getoption("megatron_core")
    if wanted and wanted != (found := importlib.metadata.version("megatron-core")):
        raise pytest.UsageError(f"megatron-core {found} is on the path, not {wanted}")
    # All that keeps megatron-core 0.19 and later from running on Python 3.11.
    vars(typing).setdefault("override", typing_extensions.override)
    if config.getoption("device") == "cpu":
        cpu.preload(*check.MEGATRON)
    else:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerance is fp32's


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cpu":
        config.hook.pytest_deselected(items=[i for i in items if "device" not in i.fixturenames])
        items[:] = [item for item in items if "device" in item.fixturenames]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter.stats.get("skipped") or reporter.stats.get("xfailed"):
        reporter.write_line("\nA skipped test proves nothing, so this run fails.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def device(request):
    return request.config.getoption("device")
