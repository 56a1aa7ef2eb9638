"""A class name has one meaning in the package."""

import ast
import json
from collections import defaultdict

from tests.support import ROOT


def test_no_two_classes_share_a_name():
    """Except one that users know, such as `Report` in `check` and in `diff`."""
    pinned = json.loads((ROOT / "tests/released_interface.json").read_text())["names"]
    released = {name.rpartition(".")[2] for name in pinned}
    places = defaultdict(list)
    for path in (ROOT / "mcore_gradfix").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and node.name not in released:
                places[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
