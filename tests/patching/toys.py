"""A toy framework on disk, and patches for it, to test the engine without the real stack."""

import importlib
import itertools
import sys

from mcore_gradfix.patching import Hook, Patch, Releases, faulty
from mcore_gradfix.patching.engine import Engine
from mcore_gradfix.patching.options import parse_options

SOURCE = """
def gradient(x):
    return 2 * x

class Base:
    def gradient(self, x):
        return 2 * x

class Layer(Base):
    pass
"""
_numbers = itertools.count()


def halve(context, wrapped, *args):
    if not context.is_on:
        context.note("affected")
        return wrapped(*args)
    context.changed("halved", 1)
    return wrapped(*args) / 2


class Toy:
    """Each has a new name, because import hooks last as long as the process."""

    def __init__(self, folder):
        self.name = f"toy_{next(_numbers)}"
        self.module = f"{self.name}.leaf"
        self.folder = folder / self.name
        self.folder.mkdir()
        (self.folder / "__init__.py").touch()
        (self.folder / "leaf.py").write_text(SOURCE)
        self.declare()

    def patch(self, **fields):
        defaults = {
            "name": "halve",
            "fault": "twice the gradient",
            "trigger": "everyone",
            "upstream": (),
            "package": self.name,
            "affected": Releases("1.0", "1.2"),
            "examine": lambda: faulty("it doubles"),
            "hooks": (Hook(self.module, "gradient", halve),),
        }
        return Patch(**{**defaults, **fields})

    def declare(self, *others, **fields):
        self.engine = Engine(lambda: [self.patch(**fields), *others])

    def install_as(self, version):
        metadata = self.folder.with_name(f"{self.name}-{version}.dist-info")
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {self.name}\nVersion: {version}\n")

    def load(self):
        importlib.invalidate_caches()
        return importlib.import_module(self.module)

    @property
    def is_loaded(self):
        return self.name in sys.modules

    def apply(self, only=None, skip=None, enable=None, strict=False):
        importlib.invalidate_caches()
        self.engine.apply(parse_options(self.engine.patches, only, skip, enable, strict, None))

    @property
    def status(self):
        return self.engine.status()["halve"]
