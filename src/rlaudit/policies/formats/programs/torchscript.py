"""A TorchScript archive, scripted or traced: its modules, its source and its constants."""

import ast
import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlaudit.core.errors import one_line
from rlaudit.policies.formats.programs.interpreter import Definition, Interpreter, NamedValues
from rlaudit.policies.formats.programs.running import Run, SavedProgram
from rlaudit.policies.formats.signature import looks_like_memory
from rlaudit.policies.formats.tensors import ScriptObject, load_pickle, read_entry
from rlaudit.policies.graph.translation import UnsupportedError
from rlaudit.storage.pickles import LimitExceededError

MAX_SOURCE = 2**20
_MAX_INPUTS = 64
_ENTRY_POINTS = ("forward", "act_inference", "act")


class _Source:
    """The archive's classes and functions by dotted name. A file is parsed when first needed."""

    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self._archive = archive
        self._folder = folder
        self._size = 0
        self.files: dict[str, dict[str, Definition]] = {}

    def __call__(self, path: str) -> Definition:
        module, _, name = path.rpartition(".")
        if module not in self.files:
            entry = f"{self._folder}/code/{module.replace('.', '/')}.py"
            self._size += self._archive.getinfo(entry).file_size
            if self._size > MAX_SOURCE:
                raise LimitExceededError(
                    f"its source is over the limit of {MAX_SOURCE // 2**20} MB"
                )
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(read_entry(self._archive, entry).decode()).body
            self.files[module] = {x.name: x for x in body if isinstance(x, Definition)}
        return self.files[module][name]


def script_program(archive: zipfile.ZipFile, folder: str, name: str) -> SavedProgram:
    root = load_pickle(archive, "data", name, "float32")
    listed = load_pickle(archive, "constants", name, "float32")
    constants = ScriptObject("CONSTANTS", {f"c{i}": value for i, value in enumerate(listed)})
    source = _Source(archive, folder)
    tensors = list(_checked_tensors([root, constants], source))
    methods = {x.name: x for x in source(root.path).body if isinstance(x, ast.FunctionDef)}
    if (method := next((methods[x] for x in _ENTRY_POINTS if x in methods), None)) is None:
        raise UnsupportedError("has no forward method")
    examples = []
    if f"{folder}/traced_inputs.pkl" in archive.namelist():
        examples = load_pickle(archive, "traced_inputs", name, "shapes").get(method.name, [])
    arguments = _arguments(method, examples)
    inputs = {x.name: x.example for x in Run().meter.leaves(arguments) if isinstance(x, _Input)}
    if len(inputs) > _MAX_INPUTS:
        raise LimitExceededError(f"it is over the limit of {_MAX_INPUTS} inputs")

    def forward(run: Run, given: dict[str, Tensor]) -> dict[str, Tensor]:
        filled = tree_map_only(_Input, lambda x: given[x.name], arguments)
        result = Interpreter(run, source, constants).call_method(root, method.name, **filled)
        return _outputs(result, run)

    return SavedProgram(inputs, forward, [*_sizes(tensors, source)])


def _outputs(result: Any, run: Run) -> dict[str, Tensor]:
    """The output tensors, named by their keys or fields if they have any, and else by position."""

    def tensors(value: Any) -> list[Tensor]:
        return [x for x in run.meter.leaves(value) if isinstance(x, Tensor)]

    if isinstance(result, NamedValues):
        result = dict(zip(result.names, result, strict=True))
    if not isinstance(result, dict):
        return {str(i): tensor for i, tensor in enumerate(tensors(result))}
    outputs: dict[str, Tensor] = {}
    for key, value in result.items():
        found = tensors(value)
        outputs |= {f"{key}_{i}" if len(found) > 1 else str(key): x for i, x in enumerate(found)}
    return outputs


def _checked_tensors(values: list[Any], source: _Source) -> Iterator[Tensor]:
    """Every tensor of every module. A module that loading or calling would alter is refused."""
    seen: set[ScriptObject] = set()
    while values:
        value = values.pop()
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, ScriptObject) and value not in seen:
            seen.add(value)
            values.append(value.attributes)
    for path in {value.path for value in seen} - {"CONSTANTS"}:
        if path.startswith("__torch__.torch.classes."):
            raise UnsupportedError(f"holds a {one_line(path[10:], 80)}, which rlaudit does not run")
        for member in source(path).body:
            match member:
                case ast.FunctionDef("__setstate__" as hook) | ast.Assign(
                    [ast.Name("__forward_hooks__" | "__forward_pre_hooks__" as hook)]
                ):
                    raise UnsupportedError(f"has a module with {hook}, which rlaudit does not run")


def _sizes(tensors: list[Tensor], source: _Source) -> Iterator[int]:
    """Candidate input sizes: tensor dimensions, integers in the source, and products of shapes."""
    for tensor in tensors:
        yield from tensor.shape
        if not tensor.is_floating_point() and 0 < tensor.numel() <= 2**16:
            yield int(tensor.max()) + 1
    for definitions in source.files.values():
        for node in (node for x in definitions.values() for node in ast.walk(x)):
            if isinstance(node, ast.Constant) and isinstance(node.value, int):
                yield from (node.value, node.value + 1)
            elif isinstance(node, ast.List) and len(node.elts) <= 8:
                numbers = (x.value for x in node.elts if isinstance(x, ast.Constant))
                yield math.prod(n for n in numbers if isinstance(n, int) and n < 2**31)


class _Input:
    """A placeholder for a tensor among the arguments."""

    def __init__(self, name: str, example: Any) -> None:
        self.name = name
        self.example = example if isinstance(example, Tensor) else None


def _arguments(method: ast.FunctionDef, examples: list[Any]) -> dict[str, Any]:
    """The method's arguments by name. Defaults are kept, except for memory and `deterministic`."""
    declared = method.args.args[1:]
    arguments: dict[str, Any] = {}
    for i, argument in enumerate(declared):
        name = argument.arg
        example = examples[i] if i < len(examples) else None
        optional = len(declared) - i <= len(method.args.defaults)
        if re.fullmatch(r"(is_)?deterministic", name) and example is None:
            arguments[name] = True
        elif not optional or not i or looks_like_memory(name):
            arguments[name] = _argument(name, argument.annotation, example, method)
    return arguments


def _argument(name: str, kind: ast.expr | None, example: Any, method: ast.FunctionDef) -> Any:
    match kind:
        case ast.Name("Tensor"):
            return _Input(name, example)
        case ast.Subscript(ast.Name("Optional"), inner):
            return _argument(name, inner, example, method)
        case ast.Subscript(ast.Name("Tuple"), ast.Tuple(parts)):
            return tuple(
                _argument(f"{name}_{i}", part, example and example[i], method)
                for i, part in enumerate(parts)
            )
        case ast.Subscript(ast.Name("List")) if example:
            return [_Input(f"{name}_{i}", part) for i, part in enumerate(example)]
        case ast.Subscript(ast.Name("Dict")):
            keys = example or {
                node.slice.value: None
                for node in ast.walk(method)
                if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
                if isinstance(node.value, ast.Name) and node.value.id == name
            }
            return {key: _Input(str(key), part) for key, part in keys.items()}
    raise UnsupportedError(f"takes '{one_line(name, 60)}', which is not a tensor")
