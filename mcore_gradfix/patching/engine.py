"""All the patches of this process, behind `apply()`, `status()` and `revert()`."""

import atexit
import functools
import graphlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import agreement
from .changes import Changes
from .context import Context, GradfixError, logger, own_rank, stops
from .declaration import Patch
from .framework import Framework, Lifecycle, revisit_models, stepped
from .gate import Gate, RankSetup
from .installation import Installation
from .introspection import installed_version
from .options import ApplyOptions
from .status import PatchStatus, State
from .wrapping import Decision

_RELEASE = "mcore-gradfix"


class Engine:
    """`services` are hooked as patches are, but each is turned on by the option of its name.

    `reset` takes back what they did to a model, or to all if it is given `None`.
    """

    def __init__(
        self,
        discover: Callable[[], Iterable[Patch]],
        frameworks: Sequence[Framework] = (),
        services: Iterable[Patch] = (),
        reset: Callable[[Any], None] = lambda _: None,
        version: str = "",
    ) -> None:
        self._version, self._has_greeted = version, False
        self._gate = Gate(Context("all patches"), self._setup)
        self._discover, self.frameworks, self._reset = discover, frameworks, reset
        self._quiet = {each.name for each in frameworks if each.is_often_only_imported}
        self._services = [Installation(each, each.framework in self._quiet) for each in services]
        self._lifecycles = {each.name: self._lifecycle_of(each) for each in frameworks}
        self._options: ApplyOptions | None = None
        self._changes = Changes(frameworks, self._choices, self._adopt)
        atexit.register(self.announce)  # for a job that never takes a training step

    def _lifecycle_of(self, framework: Framework) -> Installation:
        ready, step = (functools.partial(each, framework) for each in (self._visit, self._in_step))
        stages = Lifecycle(self._restore, ready, step, self._gate.before_forward)
        return Installation(framework.lifecycle(stages), framework.name in self._quiet)

    @functools.cached_property
    def patches(self) -> dict[str, Patch]:
        """By name, each after those that it depends on."""
        found = {patch.name: patch for patch in self._discover()}
        order = graphlib.TopologicalSorter({name: found[name].after for name in sorted(found)})
        return {name: found[name] for name in order.static_order()}

    @functools.cached_property
    def _installations(self) -> list[Installation]:
        return [Installation(p, p.framework in self._quiet) for p in self.patches.values()]

    @property
    def _all(self) -> list[Installation]:
        """In the order of their fixes: the user's `sync` has the last word."""
        return [*self._installations, *self._services, *self._lifecycles.values()]

    def apply(self, options: ApplyOptions) -> None:
        self._changes.request(self._options, options)

    def revert(self) -> None:
        self._changes.request(self._options, None)

    def _adopt(self, options: ApplyOptions | None) -> None:
        before, self._options = self._options, options
        changed = options != before
        self._gate.context.options = options or ApplyOptions(off={})
        for name in self.patches if before else ():
            if options is None or (before and options.off.get(name) != before.off.get(name)):
                stops.pop(name, None)
                self._gate.release(name)
        if options is None:
            agreement.withdraw()
            for each in reversed(self._all):
                each.turn_off()
                each.context.options = ApplyOptions(off={})
            return
        # What one patch has to raise must not keep the others from being applied.
        errors = []
        for step in self._steps_to_apply(options, changed):
            try:
                step()
            except GradfixError as error:
                errors.append(str(error))
        if errors:
            raise GradfixError("\n".join(dict.fromkeys(errors)))

    def _steps_to_apply(self, options: ApplyOptions, changed: bool) -> Iterable[Callable[[], None]]:
        wanted = [each for each in self._installations if options.runs_hooks(each.patch.name)]
        wanted += [each for each in self._services if getattr(options, each.patch.name)]
        served = {each.patch.framework for each in wanted}
        wanted += [each for name, each in self._lifecycles.items() if name in served]
        working_before = [each for each in wanted if each.working]
        if changed:
            agreement.withdraw()
            self._reset(None)
        for each in self._all:
            each.context.options = options
            yield each.turn_on if each in wanted else each.turn_off
        for each in wanted:
            yield each.warn_if_unsupported

        newcomers = [each for each in wanted if each.installed and each not in working_before]
        for each in newcomers:
            yield each.catch_up
        for framework in self.frameworks:
            if self._lifecycles[framework.name].installed and (newcomers or changed):
                revisit_models()
                for model in framework.existing_models():
                    agreement.publish(self._choices(self._options))
                    yield from self._fixes_for(framework, model)

    def status(self) -> dict[str, PatchStatus]:
        found = {}
        for each in self._installations:
            patch, context = each.patch, each.context
            version = installed_version(patch.package)
            state, why = each.state()
            if patch.found_by_feature and state is State.NOT_NEEDED:
                version = None  # of a package that only shares the name
            if patch.fix_model and patch.framework and state is State.ACTIVE:
                state, why = self._lifecycles[patch.framework].state()
            found[patch.name] = PatchStatus(
                name=patch.name,
                state=state,
                why=why,
                fault=patch.fault,
                trigger=patch.trigger,
                upstream=patch.upstream,
                package=patch.package,
                version=version,
                affected=str(patch.affected),
                known_affected=version is not None and version in patch.affected,
                changes=tuple(context.changes),
                notes=tuple(context.notes),
                warnings=tuple(context.warnings),
            )
        return found

    def _fixes_for(self, framework: Framework, model: Any) -> Iterable[Callable[[], None]]:
        yield functools.partial(self._reset, model)
        for each in self._patches_on(framework):
            yield functools.partial(self._gate.about, model, each.fix)

    def _patches_on(self, framework: Framework) -> list[Installation]:
        return [each for each in self._all if each.patch.framework == framework.name]

    def _restore(self) -> None:
        for each in self._all:
            each.restore_if_displaced()

    def _choices(self, options: ApplyOptions | None) -> list[str]:
        """What has to be the same on every rank. Imports need not be: stages differ."""
        if options is None:
            return []
        choices = [name for name in self.patches if name not in options.off]
        choices.append(f"{_RELEASE} {self._version}")
        for name in ("average_in_collective", "guard", "guard_every"):
            if (value := getattr(options, name)) is not None:
                choices.append(f"{name}={value}")
        choices += [f"sync[{pattern!r}]={policy}" for pattern, policy in options.sync]
        choices += [
            f"{each.patch.name} unsupported"
            for each in self._services
            if each.on and not each.installed and each.state()[0] is State.UNSUPPORTED
        ]
        if options.guard:  # patches act by what is installed
            served = {each.patch.framework for each in self._services}
            packages = [p for each in self.frameworks if each.name in served for p in each.packages]
            choices += [f"{p} {installed_version(p)}" for p in packages]
        return choices

    def _setup(self) -> RankSetup:
        in_use = [each for each in self._installations if each.installed]

        def matters(choice: str) -> bool:
            if choice.startswith("sync["):
                return any(e.has_acted for e in self._services if e.patch.name == "sync")
            if choice.startswith("average_in_collective="):
                return True
            named = (
                in_use
                if choice.startswith(_RELEASE)
                else [e for e in in_use if e.patch.name == choice]
            )
            return any(each.state()[0] is State.ACTIVE for each in named)

        def has_acted() -> bool:
            return any(each.has_acted for each in (*in_use, *self._services))

        return RankSetup(self._choices(self._options), matters, has_acted)

    def _in_step(self, framework: Framework, models: list[Any]) -> None:
        Decision.updates += 1
        new = [model for model in models if model not in stepped]
        for model in new:
            self._visit(framework, model)
        if new:
            self.announce()  # only now are all the pipeline chunks counted
        self._gate.before_update(
            models, lambda: framework.groups(models[0]).values(), framework.synchronize
        )
        stepped.update(new)

    def _greet(self) -> None:
        """So that a log shows a patched job from an unpatched one."""
        if not self._has_greeted and own_rank() == 0 and self._options is not None:
            self._has_greeted = True
            count = len(self.patches) - len(self._options.off)
            state = f"{count} of {len(self.patches)} patches are on" if count else "no patch is on"
            logger.info("version %s: %s", self._version, state)

    def _visit(self, framework: Framework, model: Any) -> None:
        agreement.publish(self._choices(self._options))
        if self._version:
            self._greet()
        self._restore()
        for each in self._patches_on(framework):
            each.speak_up()
        # Also catches a strict error that was swallowed where it was raised, inside an import.
        for each in self._all:
            each.warn_if_unsupported()
        for fix in self._fixes_for(framework, model):
            fix()

    def announce(self) -> None:
        for each in (*vars(self).get("_installations", ()), *self._services):
            each.context.announce()
