"""Turn a row of the catalogue into a run. Its suite's stack must be on the path."""

import functools
import importlib
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import apply
from ..check import CheckError
from ..compare.step import Step
from ..cpu import RankError
from ..harness import accelerator
from ..harness.runs import Patches, Run
from ..patches import discover
from .cases import Case, Crash, Rig, WholeModel
from .suites import Suite

if TYPE_CHECKING:
    from ..harness.trainer import Job

_OPT_IN = frozenset(patch.name for patch in discover() if patch.opt_in)
_IDLE_SECONDS = 3

ALL_ON: Mapping[str, Any] = {"enable": _OPT_IN}


@functools.cache
def _load(suite: Suite) -> None:
    if accelerator.in_use() == "cpu":  # or whoever chose the device has loaded it
        suite.load()


def all_but(patch: str) -> Mapping[str, Any]:
    """Every other patch is on, so what differs from `ALL_ON` is this one's doing."""
    return {"skip": patch, "enable": _OPT_IN - {patch}}


def run_case(case: Case, patches: Patches) -> Run:
    _load(case.suite)
    if case.prepare:
        patches = functools.partial(_prepare_and_patch, case.prepare, patches)
    if not isinstance(case.rig, WholeModel):
        run: Run = _call(case.rig, case.layout, patches)
        return run
    from ..harness.jobs import run_on_layout

    job, reference, _ = job_and_reference(case)
    return run_on_layout(job, case.layout, patches, reference, idle=_IDLE_SECONDS)


def outcome(case: Case, patches: Patches) -> Run | Crash:
    """The run, or a crash that the row foresees, in the error's words. Any other is raised."""
    try:
        return run_case(case, patches)
    except (RankError, CheckError) as error:
        words = str(error.raised or error.summary if isinstance(error, RankError) else error)
        for foreseen in (isinstance(case.wrong, Crash) and case.wrong.error, case.refused_with):
            if foreseen and (found := re.search(foreseen, words)):
                return Crash(found[0])
        raise


def _prepare_and_patch(prepare: Any, patches: Patches) -> None:
    prepare()
    if callable(patches):
        patches()
    else:
        apply(**{"only": ()} if patches is None else patches)


def _call(rig: Rig, *first: Any) -> Any:
    module, function = rig.function.split(".")
    found = importlib.import_module(f".{module}", __package__)
    return getattr(found, function)(*first, **rig.arguments)


def recorded_reference(case: Case) -> Path | None:
    """The folder that holds its recording. A closed form has none."""
    _load(case.suite)
    if isinstance(case.rig, WholeModel):
        return job_and_reference(case)[2]
    if case.rig.function != "ulysses.run":
        return None
    from .ulysses import UlyssesJob

    folder = new_folder()
    UlyssesJob(case.layout.cp, case.layout.dp, **case.rig.arguments).reference(folder)
    return folder


def new_folder() -> Path:
    """It lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mcore-gradfix-")


def job_and_reference(case: Case) -> tuple["Job", Step, Path]:
    """Of a whole model, with the folder of the reference's recording."""
    return _job_and_reference(case.rig, (case.patch,) if case.reference_needs_patch else ())


@functools.cache
def _job_and_reference(model: Rig, only: tuple[str, ...]) -> tuple["Job", Step, Path]:
    from ..harness.jobs import run_on_one_rank

    job, folder = _call(model), new_folder()
    return job, run_on_one_rank(job, {"only": only, "record": folder}), folder
