import functools

import pytest

from benchmarks.examples import models as stand_ins

from . import support


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder for the name of a config."""
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(
        lambda name: stand_ins.model_folder(folder / name, vars(stand_ins)[name])
    )


@pytest.fixture
def command(models, tmp_path):
    """The words after a launcher, for `user_script.py`."""
    rows = support.rows_in(tmp_path / "rows.jsonl", lambda q, a: {"question": q, "answer": a})

    def words(*flags, model="LLAMA"):
        paths = "--base", models(model), "--rows", rows, "--out", tmp_path / "out"
        return support.SCRIPT, *paths, *flags

    return words
