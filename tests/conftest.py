import importlib.metadata
import os
import typing

import pytest
import typing_extensions

from mcore_gradfix import check, cpu
from mcore_gradfix.cpu.deepspeed import preload_deepspeed


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "npu"),
        default="cpu",
        help="run the tests that take the `device` fixture, and only those, on an accelerator",
    )
    parser.addoption("--megatron-core", help="fail unless this release is the one under test")
    parser.addoption("--deepspeed", help="run the DeepSpeed tests alone, on this release")


def pytest_configure(config):
    for package in ("megatron-core", "deepspeed"):
        wanted = config.getoption(f"--{package}")
        if wanted and wanted != (found := importlib.metadata.version(package)):
            raise pytest.UsageError(f"{package} {found} is on the path, not {wanted}")
    # All that keeps megatron-core 0.19 and later from running on Python 3.11.
    vars(typing).setdefault("override", typing_extensions.override)
    if config.getoption("deepspeed"):
        preload_deepspeed()
    elif config.getoption("device") == "cpu":
        cpu.preload(*check.MEGATRON)
    else:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerance is fp32's


def pytest_ignore_collect(collection_path, config):
    """DeepSpeed runs on its own CPU accelerator, so it gets a process without the emulated GPU."""
    if collection_path.match("test_*.py"):
        return (collection_path.parent.name == "deepspeed") != bool(config.getoption("deepspeed"))
    return None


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
