"""Checking Python expressions that a library takes from a file and passes to `eval`."""

import ast
import re

from rlaudit.storage.pickles import LimitExceededError

_MAX_CHARACTERS = 2**22
_ALLOWED_NODES = (
    *(ast.Module, ast.Expr, ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Subscript, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Call, ast.keyword, ast.Slice),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def parse(source: str) -> ast.Module:
    if len(source) > _MAX_CHARACTERS:
        raise LimitExceededError(f"its code is over the limit of {_MAX_CHARACTERS:,} characters")
    return ast.parse(source)


def disallowed_names(source: str, allowed: re.Pattern[str], *, text_pattern: str = "") -> list[str]:
    """What `source` uses besides values, arithmetic, and the names that `allowed` matches.

    An attribute is matched with its dot. `text_pattern` is for SymPy, whose functions evaluate
    any text that they are given: text must then match it, and be a name, a key or a number.
    """
    nodes = list(ast.walk(parse(source.strip())))
    found = []
    labels = {label for node in nodes for label in _labels(node)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            name = node.id if isinstance(node, ast.Name) else f".{node.attr}"
            if not allowed.fullmatch(name):
                found.append(name.lstrip("."))
        elif not isinstance(node, _ALLOWED_NODES):
            found.append(f"Python's {type(node).__name__}")
        elif text_pattern and isinstance(node, ast.Constant):
            is_label = node in labels and re.fullmatch(text_pattern, str(node.value))
            if isinstance(node.value, str | bytes) and not is_label:
                found.append(repr(node.value))
    return found


def _labels(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Name("Symbol" | "Float"), arguments):
            return arguments[:1]
        case ast.Subscript(ast.Name("L") | ast.Subscript(ast.Name("L")), key):
            return [key]
    return []
