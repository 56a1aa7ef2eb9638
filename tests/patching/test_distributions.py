"""`installed_version` agrees with `importlib.metadata`, however a package was installed."""

import importlib.metadata
import zipfile

import pytest

from mcore_gradfix.patching.distributions import installed_version

look_up = installed_version.__wrapped__
METADATA = "Metadata-Version: 2.1\nName: toy-kit\nVersion: 1.2+fork\n\nVersion: 9\n"


def test_on_all_that_is_installed_here():
    names = {each.name for each in importlib.metadata.distributions() if "flash" not in each.name}
    some = sorted(names)[::10]
    assert [*map(look_up, some)] == [*map(importlib.metadata.version, some)]
    assert look_up("toy-kit") is None


@pytest.mark.parametrize(
    ("on_the_path", "file"),
    [
        ("", "toy_kit-1.2_fork.dist-info/METADATA"),
        ("", "Toy.Kit-1.2.dist-info/METADATA"),
        ("", "toy_kit.egg-info/PKG-INFO"),
        ("", "toy_kit-1.2-py3.11.egg-info"),
        ("toy_kit-1.2.egg", "EGG-INFO/PKG-INFO"),
    ],
)
def test_the_first_on_the_path_counts(tmp_path, monkeypatch, on_the_path, file):
    for folder, name, text in (
        (tmp_path / "behind", "toy_kit-3.dist-info/METADATA", "Name: toy-kit\nVersion: 3\n"),
        (tmp_path / "ahead" / on_the_path, file, METADATA),
    ):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
        monkeypatch.syspath_prepend(folder)
    assert look_up("toy-kit") == importlib.metadata.version("toy-kit") == "1.2+fork"


def test_in_a_zip_file(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        archive.writestr("toy_kit-1.2.dist-info/METADATA", METADATA)
    monkeypatch.syspath_prepend(tmp_path / "packages.zip")
    assert look_up("toy-kit") == "1.2+fork"
