"""Ray's private names are used in one file, which is all that a new version of Ray can break."""

import ast
import re
from pathlib import Path

import muster

PRIVATE = re.compile(r"ray(\.\w+)*\.(_(?!_)\w+|experimental|core|dashboard)\b|node:__")


def private_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [each.name for each in node.names]
            case ast.ImportFrom():
                names += [f"{node.module}.{each.name}" for each in node.names]
            case ast.Attribute():
                names.append(ast.unparse(node))
            case ast.Constant(value=str()):
                names.append(node.value)
    return [name for name in names if PRIVATE.match(name)]


def test_only_one_file_uses_them():
    files = Path(muster.__file__).parent.rglob("*.py")
    users = [path.name for path in files if "ray" in (source := path.read_text()) and private_names(source)]
    assert users == ["ray_internals.py"]


def test_each_way_to_use_one_is_seen():
    ways = ["import ray._raylet", "from ray import _private", "ray._private.state", "load('ray.experimental.kv')"]
    assert all(map(private_names, ways)) and not private_names("import ray.util; ray.__version__")
