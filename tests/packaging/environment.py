import sys

from tests.support import run

# `site` reads it after our own `.pth` file, which must cope with dependencies that come later.
BORROWED = "zz_borrowed.pth"


def new_environment(folder, python=sys.executable):
    """Its Python and site-packages. It borrows `python`'s frameworks, but not our package."""
    code = "import site, sys, venv; venv.create(sys.argv[1], symlinks=True); "
    code += "print(*site.getsitepackages(), sep='\\n')"
    lent = run(python, "-c", code, folder).stdout
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / BORROWED).write_text(lent)
    return folder / "bin" / "python", packages
