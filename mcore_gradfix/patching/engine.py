"""All the patches of this process, behind `apply()`, `status()` and `revert()`."""

import atexit
import functools
import graphlib
from collections.abc import Callable, Iterable
from typing import Any

from . import agreement
from .changes import Changes
from .context import GradfixError
from .declaration import Patch
from .installation import Installation
from .introspection import installed_version
from .models import existing_models, model_watch, revisit_models
from .options import Options
from .overrides import Overrides
from .status import PatchStatus, State

_PACKAGES = ("mcore-gradfix", "megatron-core", "mcore-bridge")


class Engine:
    def __init__(self, discover: Callable[[], Iterable[Patch]], guard: Patch | None = None) -> None:
        self._discover = discover
        self._overrides = Overrides()
        # These are hooked as patches are, but each is turned on by the option of its name.
        self._services = [Installation(each) for each in (self._overrides.patch, guard) if each]
        self._watch = Installation(
            model_watch(self._restore, self._visit, self._before_first_reduction, self.announce)
        )
        self._options: Options | None = None
        self._changes = Changes(self._choices, self._adopt)
        atexit.register(self.announce)  # for a job that never takes a training step

    @functools.cached_property
    def patches(self) -> dict[str, Patch]:
        """By name, each after those that it depends on."""
        found = {patch.name: patch for patch in self._discover()}
        order = graphlib.TopologicalSorter({name: found[name].after for name in sorted(found)})
        return {name: found[name] for name in order.static_order()}

    @functools.cached_property
    def _installations(self) -> list[Installation]:
        return [Installation(patch) for patch in self.patches.values()]

    @property
    def _all(self) -> list[Installation]:
        """In the order of their fixes: the user's `sync` has the last word."""
        return [*self._installations, *self._services, self._watch]

    def apply(self, options: Options) -> None:
        self._changes.request(self._options, options)

    def revert(self) -> None:
        self._changes.request(self._options, None)

    def _adopt(self, options: Options | None) -> None:
        self._options = options
        if options is None:
            agreement.withdraw()
            for each in reversed(self._all):
                each.turn_off()
                each.context.options = Options(off={})
            return
        # What one patch has to raise must not keep the others from being applied.
        errors = []
        for step in self._steps_to_apply(options):
            try:
                step()
            except GradfixError as error:
                errors.append(str(error))
        if errors:
            raise GradfixError("\n".join(dict.fromkeys(errors)))

    def _steps_to_apply(self, options: Options) -> Iterable[Callable[[], None]]:
        wanted = [each for each in self._installations if options.runs_hooks(each.patch.name)]
        services = [each for each in self._services if getattr(options, each.patch.name)]
        if services or any(e.patch.fix_model or e.patch.package in _PACKAGES for e in wanted):
            wanted += [*services, self._watch]
        working_before = [each for each in wanted if each.working]
        changed = options != self._watch.context.options
        if changed:
            agreement.withdraw()
            self._overrides.release_all()
        for each in self._all:
            each.context.options = options
            yield each.turn_on if each in wanted else each.turn_off
        for each in wanted:
            yield each.warn_if_unsupported

        newcomers = [each for each in wanted if each.installed and each not in working_before]
        for each in newcomers:
            yield each.catch_up
        if self._watch.installed and (newcomers or changed):
            revisit_models()
            for model in existing_models():
                agreement.publish(self._choices(self._options))
                yield from self._fixes_for(model)

    def status(self) -> dict[str, PatchStatus]:
        found = {}
        for each in self._installations:
            patch, context = each.patch, each.context
            version = installed_version(patch.package)
            state, why = each.state()
            if patch.found_by_feature and state is State.NOT_NEEDED:
                version = None  # of a package that only shares the name
            if patch.fix_model and state is State.ACTIVE:
                state, why = self._watch.state()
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

    def _fixes_for(self, model: Any) -> Iterable[Callable[[], None]]:
        yield functools.partial(self._overrides.release, model)
        for each in self._all:
            yield functools.partial(each.fix, model)

    def _restore(self) -> None:
        for each in self._all:
            each.restore_if_displaced()

    def _choices(self, options: Options | None) -> list[str]:
        """What has to be the same on every rank. Imports need not be: stages differ."""
        if options is None:
            return []
        choices = [name for name in self.patches if name not in options.off]
        for name in ("average_in_collective", "guard", "guard_every"):
            if (value := getattr(options, name)) is not None:
                choices.append(f"{name}={value}")
        choices += [f"sync[{pattern!r}]={policy.value}" for pattern, policy in options.sync]
        choices += [
            f"{each.patch.name} unsupported"
            for each in self._services
            if each.on and not each.installed
        ]
        if options.guard:  # patches act by what is installed
            choices += [f"{package} {installed_version(package)}" for package in _PACKAGES]
        return choices

    def _before_first_reduction(self, model: Any) -> None:
        self._visit(model)
        agreement.compare_with_neighbours(self._watch.context, model)

    def _visit(self, model: Any) -> None:
        agreement.publish(self._choices(self._options))
        self._restore()
        # Also catches a strict error that was swallowed where it was raised, inside an import.
        for each in self._all:
            each.warn_if_unsupported()
        for fix in self._fixes_for(model):
            fix()

    def announce(self) -> None:
        for each in (*vars(self).get("_installations", ()), *self._services):
            each.context.announce()
