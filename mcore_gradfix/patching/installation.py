"""One patch's life in this process: off, waiting for its imports, and in place."""

import functools
from types import ModuleType
from typing import Any

from .context import Context
from .declaration import Hook, Patch, Unsupported
from .examination import Answer, Examination, faulty, unknown
from .introspection import installed_version, module_exists, target
from .releases import is_older
from .status import RESTORED, State
from .wrapping import Decision, Wrapping

_NOT_ASKED = faulty("it is idempotent, or mends no fault of its own")


class Installation:
    """While it `is_quiet`, only `status()` tells that it is unsupported."""

    def __init__(self, patch: Patch, is_quiet: bool = False) -> None:
        self.patch, self._is_quiet = patch, is_quiet
        self.context = Context(patch.name)
        self.on = False
        self.installed = False
        self._listening = False
        self._imported: set[str] = set()
        self._unsupported: str | None = None
        self._undecided: Examination | None = None
        self._wrappings: dict[Hook, Wrapping] = {}
        self._decision = Decision(self._acts)

    def turn_on(self) -> None:
        """Install now if the modules are imported, and otherwise when the last one is."""
        if not self._listening:
            from wrapt import register_post_import_hook  # it brings asyncio, as torch does

            # Import hooks cannot be taken back, so they are registered once and heed `on`.
            self._listening = True
            for name in {*self.patch.modules, *(hook.module for hook in self.patch.hooks)}:
                register_post_import_hook(functools.partial(self._on_import, name), name)
        if self._displaced():
            self._uninstall()
        self.on, self._unsupported, self._undecided = True, None, None
        self._decision.holds_until = -1
        self._install_if_ready()

    def restore_if_displaced(self) -> None:
        """Wrap whatever took our place, if the probe still knows it."""
        if displaced := self._displaced():
            self.turn_on()
            if self.installed:
                self.context.note(f"{RESTORED} {displaced[0]}", log=True)

    def turn_off(self) -> None:
        self.on, self.context.unsupported = False, None
        self._uninstall()

    def _uninstall(self) -> None:
        self.installed = False
        while self._wrappings:
            self._wrappings.popitem()[1].remove()

    def _on_import(self, name: str, _: ModuleType) -> None:
        self._imported.add(name)
        self._install_if_ready()

    def _install_if_ready(self) -> None:
        if not self.on or self._unsupported or self._awaited():
            return
        try:
            if not self.installed:
                self._probe()
            for hook in self.patch.hooks:
                if self._is_due(hook):
                    self._wrappings[hook] = Wrapping(hook, self.context, self._decision)
        except Exception as error:  # it would otherwise come out of the user's import
            self._uninstall()  # half a patch is worse than none
            self._unsupported = _describe(error)
        else:
            self.installed = True
        if self._unsupported:
            self.warn_if_unsupported()

    def _is_due(self, hook: Hook) -> bool:
        if hook.module not in self._imported or hook in self._wrappings:
            return False
        if hook.releases is None or target(hook.module, hook.attribute) is not None:
            return True
        return (installed_version(self.patch.package) or "") in hook.releases

    def _probe(self) -> None:
        package, oldest = self.patch.package, self.patch.oldest
        if oldest and (version := installed_version(package)) and is_older(version, oldest):
            raise Unsupported(f"{package} {version} is older than {oldest}")
        if self.patch.probe:
            self.patch.probe()

    def _examine(self) -> Examination:
        """Not asked during an import, since it may call code that imports more."""
        if self._undecided:
            return self._undecided
        try:
            finding = self.patch.examine() if self.patch.examine else _NOT_ASKED
            if not isinstance(finding, Examination):
                raise TypeError(f"examine returned {finding!r}")
        except Exception as error:
            finding = unknown(_describe(error))
        if finding.answer is Answer.UNKNOWN:
            # It holds until the next `apply()`: an error is not remembered, and may be slow.
            self._undecided = finding
        return finding

    def _may_act_on(self, answer: Answer) -> bool:
        return answer is Answer.FAULTY or (answer is Answer.UNKNOWN and self.patch.idempotent)

    def _acts(self) -> bool:
        answer = self._examine().answer
        if answer is Answer.UNKNOWN and not self.patch.idempotent:
            self.warn_if_unsupported()
        return self._may_act_on(answer)

    def fix(self, model: Any) -> None:
        if self.installed and self.patch.fix_model and self._acts():
            try:
                self.patch.fix_model(self.context, model)
            except (Unsupported, AttributeError, LookupError, TypeError) as error:
                self.context.give_up(
                    f"not applied to a model, which may have the fault: {_describe(error)}"
                )

    def catch_up(self) -> None:
        if self.patch.catch_up and self._acts():
            self.patch.catch_up(self.context)

    def _awaited(self) -> list[str]:
        return sorted(self.patch.required_modules - self._imported)

    def _displaced(self) -> list[str]:
        return [each.target for each in self._wrappings.values() if not each.in_place]

    @property
    def has_acted(self) -> bool:
        context = self.context
        return bool(context.changes or (context.notes and not self.patch.acts_on_sound_jobs))

    @property
    def working(self) -> bool:
        return self.installed and not self._displaced()

    def state(self) -> tuple[State, str]:
        if not self.on or not self.context.is_on:
            return State.OFF, self.context.options.off.get(self.patch.name, "not applied")
        if awaited := self._awaited():
            return self._state_before_import(awaited)
        answer, evidence = self._examine()
        if answer is Answer.FIXED:
            return State.NOT_NEEDED, evidence
        if not self._unsupported and not self._may_act_on(answer):
            return State.UNSUPPORTED, evidence
        if why := self._unsupported or self.context.unsupported:
            return State.UNSUPPORTED, why
        if displaced := self._displaced():
            return State.DISPLACED, f"another library replaced {', '.join(displaced)}"
        return State.ACTIVE, "in place"

    def _state_before_import(self, awaited: list[str]) -> tuple[State, str]:
        missing = [module for module in awaited if not module_exists(module)]
        if not missing:
            return State.WAITING, f"{awaited[0]} is not imported yet"
        package = self.patch.package
        # Distributions may share a namespace, each with the folder that it is named for.
        folder = package.replace("-", ".")
        root = folder if f"{missing[0]}.".startswith(f"{folder}.") else missing[0].partition(".")[0]
        if not module_exists(root):
            return State.NOT_NEEDED, f"{package} is not installed"
        if self.patch.found_by_feature:
            return State.NOT_NEEDED, f"this {package} has no {missing[0]}"
        version = installed_version(package)
        if version is not None and is_older(version, self.patch.affected.first):
            return State.NOT_NEEDED, f"{package} {version} is older than the fault"
        return State.UNSUPPORTED, f"{missing[0]} does not exist"

    def warn_if_unsupported(self) -> None:
        state, why = self.state()
        if state is State.UNSUPPORTED and why != self.context.unsupported:
            message, is_loud = f"not applied, so the fault may be there: {why}", not self._is_quiet
            self.context.warn(message, log=is_loud, may_raise=is_loud)

    def speak_up(self) -> None:
        if self._is_quiet:
            self._is_quiet = False
            self.context.warnings.clear()


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"the code is unknown ({error!r})"
