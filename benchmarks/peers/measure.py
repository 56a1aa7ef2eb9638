"""One suite's faults on the stack that is on the path, each with its patch off and on."""

import argparse
import importlib
from typing import Any

from benchmarks import results
from benchmarks.record import monitor
from mcore_gradfix.harness.output import silence
from mcore_gradfix.rigs.cases import Case, WholeModel
from mcore_gradfix.rigs.suites import SUITES

from .cases import by_process, result_name
from .guard_alone import under_the_guard

_TOOLS = ("traincheck.infer_engine", "traincheck.checker", monitor.MODULE)


def _measure(case: Case) -> dict[str, Any]:
    if not isinstance(case.rig, WholeModel):
        return {"faulty": under_the_guard(case, False), "sound": under_the_guard(case, True)}
    from .every_tool import Study  # it imports Megatron

    study = Study(case)
    return {"faulty": study.alarms(is_on=False), "sound": study.alarms(is_on=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("stack")
    parser.add_argument("--new", action="store_true", help="keep the figures that are saved")
    arguments = parser.parse_args()
    suite, cases = SUITES[arguments.suite], by_process()[arguments.suite, arguments.stack]
    packages = ["torch", *suite.packages]
    suite.load()
    if any(isinstance(case.rig, WholeModel) for case in cases):
        packages += ["traincheck", monitor.PACKAGE]
        for tool in _TOOLS:  # once, not in each rank
            importlib.import_module(tool)
    name = result_name(suite.name, arguments.stack)
    figures = results.load(name).figures if arguments.new else {}
    for case in [case for case in cases if case.name not in figures]:
        with silence(errors_too=True):
            figures[case.name] = found = _measure(case)
        alarmed = ([tool for tool, alarms in each.items() if alarms] for each in found.values())
        print(case.name, *alarmed, flush=True)
    results.save(name, figures, packages)


if __name__ == "__main__":
    main()
