"""Checking the operators in TorchScript and `torch.export` archives.

PyTorch has thousands of operators, so they are allowed by a rule. A built-in operator passes if it
takes no string, since it then cannot name a file, or if it is in `_SAFE_STRING_OPERATORS`.
"""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rlaudit.safety.expressions import disallowed_names, parse
from rlaudit.safety.problems import ProblemLog
from rlaudit.storage.allowed_names import is_packed_weights

_NAMESPACES = ("aten", "prim", "quantized")
_SAFE_STRING_OPERATORS = re.compile(
    r"""Delete|Float|Int|RaiseException|ModuleContainerIndex|StringIndex|__contains__|__getitem__
    |__interpolate|__upsample|_(functional_)?assert_\w+|_convolution_mode|_set_item|_?linalg_\w+
    |fft_\w+|stft|conv[123]d|div_?|divide_?|einsum|gelu_?|(index|scatter|segment)_reduce_?|scatter_?
    |meshgrid|(nan)?quantile|pad|pad_sequence|searchsorted|device|get_autocast_dtype|warn
    |add|any|eq|ne|ge|gt|le|lt|len|dict|list|clear|copy|count|get|index|items|keys|values|pop|popitem
    |remove|setdefault|slice|sort|sorted|update|format|percentFormat|join|split|find|replace|lower
    |upper|strip|startswith|endswith|title|center|partition""",
    re.VERBOSE,
)
_SIZE_FUNCTIONS = re.compile(
    r"_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|neg|pow|eq|ne|lt|le|gt|ge|and_|or_)"
    r"|torch\.sym_(not|int|float|ite|max|min|sqrt)|math\.(trunc|floor|ceil)"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_set_grad_enabled|wrap_with_autocast)"
)
_SIZE_NAMES = re.compile(
    r"Symbol|Integer|Float|Rational|Add|Mul|Pow|Mod|Max|Min|FloorDiv|CeilDiv|PythonMod|Equality"
    r"|Unequality|(Strict)?(Less|Greater)Than|And|Or|Not|true|false|[su]\d+"
    r"|L|min|max|\.(size|stride|storage_offset)"
)
_PLAIN_TEXT = re.compile(r"[\w.,+>-]*")
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")


def check_script(source: str, log: ProblemLog) -> None:
    """One file of a TorchScript archive's code, which is written in a subset of Python."""
    if "\r" in source:  # Python ends a comment there, and TorchScript does not
        raise ValueError("it has a carriage return")
    nodes = list(ast.walk(parse(source)))
    inner_nodes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        match node:
            case ast.Name() | ast.Attribute() if node not in inner_nodes:
                _check_chain(_chain(node), log)
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(attribute)), *_]):
                _check_chain(["", attribute], log)


def _chain(node: ast.expr) -> list[str]:
    """`a.b.c` as its parts. The first is empty if it is not a name."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id if isinstance(node, ast.Name) else "", *reversed(parts)]


def _check_chain(parts: list[str], log: ProblemLog) -> None:
    match parts:
        case ["torch", name]:
            _check_operator("aten", name, log)
        case ["ops", namespace, name]:
            _check_operator(namespace, name, log)
        case ["torch" | "ops", *_] | ["__torch__"] | ["__torch__", "torch"]:
            log.inconclusive(f"uses {'.'.join(parts)} in a way that hides which operator it calls")
        case ["__torch__", "torch", "classes", *_]:
            if not is_packed_weights(".".join(parts)):
                log.inconclusive(f"uses {'.'.join(parts[1:])}, a class in native code")
        case [_, *methods]:  # a method of any value can be the operator of that name
            for name in methods:
                if _takes_string("aten", name) and not _SAFE_STRING_OPERATORS.fullmatch(name):
                    log.inconclusive(
                        f"uses a method {name}, which may be the operator aten::{name}"
                    )


def _check_operator(namespace: str, name: str, log: ProblemLog) -> None:
    operator = f"{namespace}::{name}"
    if namespace not in _NAMESPACES:
        log.finding(f"calls {operator}, an operator that is not part of PyTorch", operator)
    elif (takes_string := _takes_string(namespace, name)) is None:
        log.inconclusive(f"calls {operator}, which the installed PyTorch does not have")
    elif takes_string and not _SAFE_STRING_OPERATORS.fullmatch(name):
        log.finding(f"calls {operator}, which no network needs", operator)


@lru_cache(maxsize=4096)
def _takes_string(namespace: str, name: str) -> bool | None:
    """Whether any overload of the operator takes a string. None if there is no such operator."""
    import torch

    schemas = torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    types = (str(argument.type) for schema in schemas for argument in schema.arguments)
    return any(re.search(r"\bstr\b", text) for text in types) if schemas else None


def check_program(document: Any, log: ProblemLog) -> None:
    """A JSON entry of a `torch.export` archive. PyTorch turns its text into Python source."""
    for key, text in _texts(document):
        if key in ("target", "as_operator") and not _SIZE_FUNCTIONS.fullmatch(text):
            if operator := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.[^\W_]\w*", text):
                _check_operator(operator[1], operator[2], log)
            else:
                log.finding(f"calls {text}, which is not an operator", text)
        elif key in ("expr_str", "guards_code"):
            for name in disallowed_names(text, _SIZE_NAMES, text_pattern=r"(?!.*__)[\w.+-]*"):
                log.finding(f"evaluates an expression that refers to {name}", name)
        elif key in ("in_spec", "out_spec"):
            _check_containers(json.loads(text)[1], log)
        elif not _PLAIN_TEXT.fullmatch(text):
            log.inconclusive(f"has text under '{key}' that could become code: {text[:80]}")


def _check_containers(spec: dict[str, Any], log: ProblemLog) -> None:
    """For some containers, and for keys that are objects, PyTorch imports a module by its name."""
    keys = json.loads(spec["context"] or "null") or []
    plain = all(isinstance(key, int | str) and _PLAIN_TEXT.fullmatch(str(key)) for key in keys)
    if spec["type"] not in _CONTAINERS or not (isinstance(keys, list) and plain):
        log.inconclusive(f"takes or returns a {spec['type']} that PyTorch may import a module for")
    for child in spec["children_spec"]:
        _check_containers(child, log)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string and key, with the key above it. Metadata is left out: it is only displayed."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield "", inner
            if inner != "metadata" or not all(isinstance(text, str) for text in item.values()):
                yield from _texts(item, inner)


def pickled_payloads(config: Any) -> Iterator[str]:
    """The names of the weights and constants that a list of them says are pickles."""
    for payload in config["config"].values():
        name = payload["path_name"]
        if payload["use_pickle"] or not name.startswith(("weight_", "tensor_")):
            yield name
