import site
import venv


def new_environment(folder):
    """Its Python and site-packages. It borrows this one's frameworks, but not our package."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python", packages
