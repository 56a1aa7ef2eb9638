"""The listings of `docs/adding-a-patch.md`, from the files that CI runs."""

import ast

from .docs import ROOT


def patch() -> str:
    return _listing(_read("patches/mcore_bridge/gdn_tp_average.py"))


def regression_test() -> str:
    return _listing(_read("tests/patches/mcore_bridge/test_gated_delta_net.py"))


def benchmark_case() -> str:
    source = _read("benchmarks/correctness/suites/bridge.py")
    (case,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == "gdn_tp_average")
    return _listing(ast.unparse(case))


def _read(path: str) -> str:
    return (ROOT / path).read_text("utf-8")


def _listing(source: str) -> str:
    return f"```python\n{source.strip()}\n```"
