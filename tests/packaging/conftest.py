import shutil

import pytest

from tests.support import ROOT, run

NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


@pytest.fixture(scope="package")
def checkout(tmp_path_factory):
    copy = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "checkout", ignore=NOT_SOURCE)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "test")):
        run(*git, *command, cwd=copy)
    return copy
