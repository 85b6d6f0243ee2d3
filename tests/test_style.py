"""A choice is written with `if`. This finds the cases that show without types."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRUTH_NAME = re.compile(r"_?(is|has|can|may)_|(bool|isinstance|any|all|startswith|endswith)$")
SEQUENCES = (ast.List, ast.ListComp, ast.Tuple, ast.JoinedStr)


def is_truth(node):
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.BoolOp():
            return all(map(is_truth, node.values))
        case ast.Call():
            return is_truth(node.func)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return bool(TRUTH_NAME.match(name))
    return False


def is_sequence(node):
    return isinstance(node, SEQUENCES) or (isinstance(node, ast.Constant) and isinstance(node.value, str | bytes))


def hides_a_choice(node):
    match node:
        case ast.Expr(value=ast.IfExp() | ast.BoolOp()):
            return True
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return (is_sequence(left) and is_truth(right)) or (is_truth(left) and is_sequence(right))
    return False


def hidden_choices(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if hides_a_choice(node)]


@pytest.mark.parametrize("source", ["[a] * (b > 1)", "bool(a) * 's'", "f'{a}' * b.is_on", "a() if b else c()"])
def test_a_hidden_choice_is_found(source):
    assert hidden_choices(source) == [1]


def test_no_file_hides_a_choice():
    files = [file for folder in ("muster", "benchmarks", "examples", "tests") for file in (ROOT / folder).rglob("*.py")]
    assert [f"{file}:{line}" for file in files for line in hidden_choices(file.read_bytes())] == []
