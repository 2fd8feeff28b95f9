"""A class name means one thing throughout the package."""

import ast
from collections import defaultdict
from pathlib import Path

import nlpbridge as nb

PACKAGE = Path(nb.__file__).parent


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        place = path.relative_to(PACKAGE)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(place))
    assert len(places) > 100
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
