"""How a patch describes itself. The engine, `status` and the command line all read this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .context import Context
from .examination import Examination
from .harms import Harm
from .releases import Releases


class Unsupported(Exception):
    """The installed code has a shape that the patch does not know. The message says what."""


@dataclass(frozen=True)
class Hook:
    """A wrapper around one upstream function or method."""

    module: str
    attribute: str
    """`function` or `Class.method`."""
    wrapper: Callable[..., Any]
    """Called as `wrapper(context, wrapped, *args, **kwargs)`."""
    optional: bool = False
    """The patch does not wait for this hook's module, which some jobs never import."""
    takes: tuple[str, ...] = ()
    """Parameters by which the target is recognised, among them all that the wrapper reads."""
    releases: Releases | None = None
    """If only these releases of the package have the target, others may lack it."""


Sign = Literal["factor", "replicas", "direction", "norm"]
"""A gradient is a multiple of the right one, differs between replicas, or is wrong in another
way; or only their norm is wrong."""


@dataclass(frozen=True)
class Symptom:
    """How the fault shows in a recording, from which `diff` suggests the patch."""

    signs: tuple[Sign, ...]
    needs: tuple[str, ...] = ()
    """Each is an axis above 1 or a mode of the job. `"TP|CP"` takes either."""
    tensors: tuple[str, ...] = ("*",)
    """Patterns of the names of the gradients that it reaches."""


@dataclass(frozen=True)
class Patch:
    name: str
    fault: str
    """What goes wrong."""
    trigger: str
    """Who is hit."""
    upstream: tuple[str, ...]
    """Links to reports."""
    package: str
    """The distribution that has the fault."""
    affected: Releases
    """The releases known to have it. This informs the user; the code itself is probed."""
    harm: Harm | Mapping[Harm, str] = field(default_factory=dict, compare=False)
    """What the fault does to a run. Or several, each with the condition under which it holds."""
    modules: tuple[str, ...] = ()
    """The patch takes hold once these, and the modules of its hooks, are imported."""
    probe: Callable[[], None] | None = None
    """Runs at that moment, and raises `Unsupported` if the code is not what the patch expects."""
    examine: Callable[[], Examination] | None = None
    """Whether the installed code is faulty, fixed or unknown, by a trial or `is_as_measured`. The
    hooks and `fix_model` run on faulty code alone. It is asked in every step, so it remembers what
    is slow to find. Any error that it raises means unknown."""
    idempotent: bool = False
    """It compares each model or call with the right state, and sets that: it multiplies by nothing
    and adds no reduction. No fix in any words can make it wrong, so it acts on unknown code too,
    and needs no `examine`."""
    hooks: tuple[Hook, ...] = ()
    fix_model: Callable[[Context, Any], None] | None = None
    """Gets each model in its data-parallel wrapper, before gradients are reduced. It may get one
    twice, so it sets the right state rather than adjusting the present one."""
    after: tuple[str, ...] = ()
    """Patches whose `fix_model` has to run before this one's."""
    catch_up: Callable[[Context], None] | None = None
    """Runs if the modules were imported before `apply()`, to look at what was built without us."""
    oldest: str | None = None
    """The patch is unsupported before this release. A framework's folder sets it, as `OLDEST`."""
    opt_in: bool = False
    """Off unless named, because sound jobs may rely on the fault. While it is off by default its
    hooks still run, to stop a job that has to choose: they must heed `context.is_on`."""
    found_by_feature: bool = False
    """Versions say nothing about this package, so a missing module means that it has no fault."""
    acts_on_sound_jobs: bool = False
    """Its acting is no sign of a fault, so `check` spends no run on asking what it fixed."""
    framework: str | None = None
    """Whose models it gets, by its name in `frameworks`. Its folder sets it, as `FRAMEWORK`."""
    symptom: Symptom | None = None
    """A fault has none if it ends the job, or if a recording cannot tell who is hit."""

    @property
    def harms(self) -> Mapping[Harm, str]:
        return {self.harm: ""} if isinstance(self.harm, Harm) else self.harm

    @property
    def required_modules(self) -> set[str]:
        return {*self.modules, *(hook.module for hook in self.hooks if not hook.optional)}


def service(name: str, package: str = "", **fields: Any) -> Patch:
    """Hooks that are installed as a patch is, but mend no fault of their own."""
    return Patch(name, "", "", (), package, Releases("0", "0"), **fields)
