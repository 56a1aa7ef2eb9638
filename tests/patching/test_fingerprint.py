"""A fingerprint sees any change of meaning in a function, and no other change."""

import ast
import importlib
import linecache
import time
import zipfile

import pytest

from mcore_gradfix.patching import is_as_measured, source
from mcore_gradfix.patching.fingerprint import fingerprint
from tools import fingerprints as tool

MEASURED = """
def gradient(x, scale=2, *, group=None):
    def share(y):
        return y / size(group)
    total = reduce(x, key=lambda each: each.grad)
    return share(total) * scale * getattr(group, f"{x}_size")
"""
IN_OTHER_WORDS = '''
def gradient(
    x: "Tensor",  # a comment
    scale: int = 2,
    *,
    group=None,
) -> "Tensor":
    """A docstring."""

    def share(y):
        "Another."
        return (y / size(group))

    total = reduce(
        x, key=lambda each: each.grad
    )
    return share(total) * scale * getattr(group, f'{x}_' 'size')
'''
EDITS = {
    "an operator": ("* scale", "/ scale"),
    "a default": ("scale=2", "scale=1"),
    "a default's type": ("scale=2", "scale=2.0"),
    "a keyword's default": ("group=None", "group=False"),
    "a default taken away": ("group=None", "group"),
    "a nested function": ("y / size(group)", "y"),
    "a lambda": ("each.grad", "each.main_grad"),
    "an f-string's value": ("{x}", "{total}"),
    "an f-string's text": ("_size", "_rank"),
    "an f-string's format": ("{x}", "{x:02}"),
    "an f-string's conversion": ("{x}", "{x!r}"),
    "a decorator": ("def gradient", "@same\ndef gradient"),
    "a nested decorator": ("    def share", "    @same\n    def share"),
    "a further statement": ("    return share", "    all_reduce(total)\n    return share"),
}
HEAD = "def same(function): return function\n"


def of(text):
    return fingerprint(ast.parse(text).body[0])


def install(toy, text):
    (toy.folder / "leaf.py").write_text(HEAD + text)
    return toy.load()


def is_known(toy, *texts, name="gradient"):
    return is_as_measured(toy.module, name, *map(of, texts or [MEASURED]))


@pytest.fixture(params=["old file", "new file"])
def either_age(request, monkeypatch):
    """A file that is older than the process is trusted, and a newer one is compiled."""
    monkeypatch.setattr(source, "_STARTED", time.time() + 60 if request.param == "old file" else 0)


def test_recorded_fingerprints_stay_valid():
    assert of("def gradient(x, scale=2):\n    return x * scale") == "b7370a4b39"
    assert of(MEASURED) == "019219c8da-8435fb"


def test_layout_comments_docstrings_and_annotations_do_not_count(toy, either_age):
    install(toy, IN_OTHER_WORDS)
    assert is_known(toy)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_of_meaning_does(toy, edit):
    install(toy, edited := MEASURED.replace(*edit))
    assert not is_known(toy)
    assert is_known(toy, MEASURED, edited)


AWKWARD = '''
class Layer:
    @staticmethod
    @same
    def gradient(
        x,
    ):
        x.__private = """
at the margin
"""
# at the margin
        return [
            x,
    ]
        "unreachable".split()

    def other(self): pass
'''


def test_a_method_is_read_to_its_end_as_the_tool_reads_it(toy, either_age):
    install(toy, AWKWARD)
    (found,) = tool.fingerprints_in(toy.folder.parent, toy.module, "Layer.gradient")
    assert is_as_measured(toy.module, "Layer.gradient", found)


@pytest.mark.parametrize(
    "text",
    [
        "gradient = lambda: 0" + MEASURED.replace("gradient", "other"),
        "async def gradient():" + MEASURED.replace("\n", "\n    "),
        f"exec({MEASURED!r})",
    ],
    ids=["a lambda", "a coroutine around it", "no source"],
)
def test_what_cannot_be_read_is_not_known(toy, either_age, text):
    install(toy, text)
    assert not is_known(toy, MEASURED, MEASURED.replace("gradient", "other"))


def test_a_file_that_is_gone_is_not_known(toy):
    install(toy, MEASURED)
    (toy.folder / "leaf.py").unlink()
    assert not is_known(toy)


@pytest.mark.parametrize("edit", ["an operator", "a default", "a nested function"])
def test_a_file_that_changed_after_the_import_does_not_speak_for_the_running_code(toy, edit):
    install(toy, MEASURED.replace(*EDITS[edit]))
    install(toy, MEASURED)
    assert not is_known(toy)


def test_nor_does_a_file_whose_name_other_code_has_borrowed(toy, either_age):
    leaf = install(toy, MEASURED)
    assert is_known(toy)
    edited = HEAD + MEASURED.replace("reduce(", "all_gather(")
    exec(compile(edited, leaf.__file__, "exec"), vars(leaf))
    assert not is_known(toy)


def test_functions_that_differ_only_outside_their_code_are_told_apart(toy):
    leaf = install(toy, MEASURED)
    assert is_known(toy)
    (toy.folder / "leaf.py").write_text(HEAD + MEASURED.replace("scale=2", "scale=-20"))
    linecache.checkcache(leaf.__file__)
    importlib.reload(leaf)
    assert not is_known(toy)


def test_the_tool_groups_folders_and_wheels_by_fingerprint(tmp_path, capsys):
    edited = MEASURED.replace(*EDITS["an operator"])
    under_an_if = "if True:" + IN_OTHER_WORDS.replace("\n", "\n    ")
    for name, text in {"1.whl": MEASURED, "2.whl": under_an_if, "3.whl": "other = 1"}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as wheel:
            wheel.writestr("kit/leaf.py", text)
    (tmp_path / "4/kit/leaf").mkdir(parents=True)
    (tmp_path / "4/kit/leaf/__init__.py").write_text(edited)
    tool.main("kit.leaf", "gradient", *map(str, sorted(tmp_path.iterdir())))
    assert capsys.readouterr().out.splitlines() == [
        f"{of(MEASURED)} 1.whl 2.whl",
        "absent 3.whl",
        f"{of(edited)} 4",
    ]
