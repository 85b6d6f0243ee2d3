"""During an upgrade two versions talk to each other, and an array's fields are known only by their places."""

import importlib
import pkgutil
from pathlib import Path

import msgspec

from muster import protocol

RECORDED = Path(__file__).with_name("field_order.txt")


def arrays():
    for found in pkgutil.iter_modules(protocol.__path__):
        module = importlib.import_module(f"{protocol.__name__}.{found.name}")
        for name, kind in vars(module).items():
            if not isinstance(kind, type) or kind.__module__ != module.__name__:
                continue
            if issubclass(kind, msgspec.Struct) and kind.__struct_config__.array_like:
                yield f"{found.name}.{name}", kind.__struct_fields__
            elif issubclass(kind, tuple):
                yield f"{found.name}.{name}", kind._fields


def test_a_new_field_of_an_array_goes_last():
    recorded = {name: tuple(fields) for name, *fields in map(str.split, RECORDED.read_text().splitlines())}
    now = dict(arrays())
    assert {name: now[name][: len(fields)] for name, fields in recorded.items()} == recorded
    assert {name: fields for name, fields in now.items() if fields} == recorded, f"add the new ones to {RECORDED.name}"
