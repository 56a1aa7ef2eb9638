"""Install the newest release of each framework, and say whether each patch is still needed there.

Exits with 1 if a case is wrong with the patches on, or if a framework could not be installed.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import stacks
from mcore_gradfix import State
from mcore_gradfix.patches import discover
from mcore_gradfix.rigs.catalogue import cases_of
from mcore_gradfix.rigs.suites import SUITES, Suite
from mcore_gradfix.selftest.results import CaseResult
from stacks.install import InstallError, fill, install, releases_in


def answer(results: Sequence[CaseResult]) -> tuple[str, str]:
    """For one patch, from all of its cases: what has become of the fault, and the evidence."""
    wrong = [each for each in results if each.verdict == "wrong"]
    mended = [each for each in results if each.verdict == "fixed"]
    runs = [each.on for each in results if each.on]
    if unknown := [run for run in runs if run.state == State.UNSUPPORTED]:
        shows = "the fault shows" if wrong or mended else "no fault shows"
        return "unknown code", f"{shows}; {unknown[0].why}"
    if wrong:
        crash = wrong[0].on and wrong[0].on.crash
        return "WRONG", f"{wrong[0].case.name} with the patches on: {crash or 'it is off'}"
    if mended:
        return "still needed", f"{len(mended)} of {len(results)} cases are right only with it"
    # One case that could not run may be the one that still has the fault.
    not_run = [each for each in results if each.verdict == "not_run" and (each.applies or not runs)]
    if not_run:
        return "cannot run", str(not_run[0].why)
    status = f"{runs[0].state}: {runs[0].why}".removesuffix(": ")
    return "fixed upstream", f"right unpatched; the patch is {status}"


def _judge_here(suite: Suite) -> bool:
    from mcore_gradfix.selftest import machine, workers

    cases = cases_of(suite)
    results = [*workers.results(cases, machine.find("cpu"), verbose=False)]
    width = max(len(case.patch) for case in cases)
    for patch in sorted({case.patch for case in cases}):
        word, evidence = answer([each for each in results if each.case.patch == patch])
        print(f"  {patch:{width}}  {word:14}  {evidence}")
    return all(each.verdict != "wrong" for each in results)


def _judge_the_newest(suite: Suite, folder: Path) -> bool:
    if not suite.latest:
        print(f"{suite.name}: cannot run: {suite.not_measured}")
        return True
    patches = {case.patch for case in cases_of(suite)}
    packages = {*suite.packages, *(each.package for each in discover() if each.name in patches)}
    try:
        install(suite.latest)
        fill(folder, sorted(packages), suite.latest)
    except InstallError as error:
        print(f"{suite.name}: cannot run: {error}")
        return False
    newest = ", ".join(map(" ".join, sorted(releases_in(folder).items())))
    print(f"{suite.name}: {newest}, ahead of {suite.latest}", flush=True)
    command = str(stacks.python_of(suite.latest)), "-m", "tools.latest", "--here", suite.name
    variables = stacks.variables_for(suite.latest, [folder])
    return subprocess.run(command, cwd=stacks.ROOT, env=variables, check=False).returncode == 0


def main() -> int:
    known = {name: suite for name, suite in SUITES.items() if cases_of(suite)}
    parser = argparse.ArgumentParser(prog="python -m tools.latest", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default, all")
    parser.add_argument("--into", type=Path, default=stacks.VENV / "latest", metavar="FOLDER")
    parser.add_argument("--here", action="store_true", help="judge what is on the path instead")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in known]:
        parser.error(f"unknown {', '.join(unknown)}; there are {', '.join(known)}")
    is_right = [
        _judge_here(known[name])
        if arguments.here
        else _judge_the_newest(known[name], arguments.into.resolve() / f"newest-{name}")
        for name in arguments.suites or known
    ]
    return int(not all(is_right))


if __name__ == "__main__":
    sys.exit(main())
