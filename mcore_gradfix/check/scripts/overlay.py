"""Let a user's script write, move and delete files, and leave the real ones as they are.

What it writes goes to the same path under a scratch folder, where it also finds it again. This
prevents accidents, such as a script that empties its output folder. It is no sandbox.
"""

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = ("remove", "rmdir", "mkdir", "chmod", "chown", "utime", "truncate")
_CHANGES_TWO = {"os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)}


class Overlay:
    """Files under `free` folders are written where they are."""

    def __init__(self, scratch: str, free: Iterable[str]) -> None:
        self._root = os.path.join(scratch, "files")
        self._free = tuple(os.path.join(os.path.realpath(each), "") for each in (scratch, *free))
        self._lstat, self._is_inside, self._is_on = os.lstat, False, True

    def install(self) -> None:
        vars(builtins)["open"] = vars(io)["open"] = self._opening(io.open)
        os.open = self._opening(os.open)
        os.mkdir = self._on_first(os.mkdir, self.for_writing)
        for name in ("stat", "lstat", "listdir", "scandir", "access"):
            setattr(os, name, self._on_first(getattr(os, name), self.for_reading))
        for name in ("remove", "unlink", "rmdir", "chmod", "utime"):
            setattr(os, name, self._on_our_own(getattr(os, name)))
        shutil.rmtree = self._on_our_own(shutil.rmtree)
        for name in ("rename", "replace", "symlink", "link"):
            setattr(os, name, self._moving(getattr(os, name), name in ("rename", "replace")))
        sys.addaudithook(self._refuse_what_is_left)

    def lift(self) -> None:
        self._is_on = False

    def _ours(self, path: Any) -> str | None:
        """`None` for one that needs no stand-in."""
        if isinstance(path, int) or path is None or self._is_inside or not self._is_on:
            return None
        self._is_inside = True  # `realpath` calls `lstat`
        try:
            real = os.path.realpath(os.fsdecode(path))
        finally:
            self._is_inside = False
        return None if f"{real}{os.sep}".startswith(self._free) else self._root + real

    def _exists(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._lstat(path))
        return False

    def for_writing(self, path: Any) -> Any:
        if (ours := self._ours(path)) is None:
            return path
        os.makedirs(os.path.dirname(ours), exist_ok=True)
        return ours

    def for_reading(self, path: Any) -> Any:
        """A real folder holds over ours, which has only what was written into it."""
        if isinstance(path, int) or path is None or not self._exists(self._root):
            return path
        if (ours := self._ours(path)) is None or not self._exists(ours):
            return path
        return path if os.path.isdir(ours) and self._exists(ours.removeprefix(self._root)) else ours

    def _opening(self, function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(file: Any, *args: Any, **kwargs: Any) -> Any:
            mode = args[0] if args else kwargs.get("mode", kwargs.get("flags", "r"))
            if kwargs.get("dir_fd") is not None:
                return function(file, *args, **kwargs)
            writes = mode & _WRITING if isinstance(mode, int) else {*mode} & {*"wax+"}
            return function(
                (self.for_writing if writes else self.for_reading)(file), *args, **kwargs
            )

        return call

    def _on_first(self, function: Callable[..., Any], place: Callable[[Any], Any]) -> Any:
        @functools.wraps(function)
        def call(path: Any = ".", *args: Any, **kwargs: Any) -> Any:
            return function(
                path if kwargs.get("dir_fd") is not None else place(path), *args, **kwargs
            )

        return call

    def _on_our_own(self, function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is not None or (ours := self._ours(path)) is None:
                return function(path, *args, **kwargs)
            if self._exists(ours) or not os.path.lexists(path):
                function(ours, *args, **kwargs)
            return None

        return call

    def _moving(self, function: Callable[..., Any], removes: bool) -> Any:
        @functools.wraps(function)
        def call(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if removes and (ours := self._ours(src)) and not self._exists(ours):
                os.stat(src)  # a real file stays where it is, and its new name leads to it
                return os.symlink(ours.removeprefix(self._root), dst)
            source = (self._ours(src) or src) if removes else src
            return function(source, self.for_writing(dst), *args, **kwargs)

        return call

    def _refuse_what_is_left(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A function that was imported by name before we came, for one."""
        places: tuple[int, ...] = _CHANGES_TWO.get(event, ())
        if event == "open":
            places = (0,) if arguments[2] & _WRITING else ()
        elif event.startswith("os.") and event[3:] in _CHANGES:
            is_in_a_folder = event != "os.truncate" and arguments[-1] not in (None, -1)
            places = () if is_in_a_folder else (0,)
        for path in (arguments[place] for place in places):
            if self._ours(path):
                raise PermissionError(f"a check changes no file of the user's, such as {path!r}")
