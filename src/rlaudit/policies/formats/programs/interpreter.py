"""An interpreter for the source in a TorchScript archive. Python parses it, but never runs it.

Its values are numbers, strings, tensors, lists, dictionaries and `ScriptObject`s. A name in the
source never resolves to a Python object: it is looked up in the archive, or among the allowed
operators.
"""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlaudit.core.errors import one_line
from rlaudit.policies.formats.programs.operators import as_text, unknown
from rlaudit.policies.formats.programs.running import Run
from rlaudit.policies.formats.tensors import ScriptObject
from rlaudit.policies.graph.budget import TooCostlyError
from rlaudit.policies.graph.translation import UnsupportedError

MAX_CALL_DEPTH = 50
_MAX_NAME_LENGTH = 1000
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"bool": bool, "float": float, "int": int}
_TYPES: dict[str, type] = {"Tensor": Tensor, "bool": bool, "float": float, "int": int, "str": str}
_TYPES |= {"List": list, "Tuple": tuple, "Dict": dict}

Definition = ast.ClassDef | ast.FunctionDef
Scope = dict[str, Any]


@dataclass(frozen=True)
class _Name:
    """A dotted name that no variable has, such as "torch.relu"."""

    path: str


@dataclass(frozen=True)
class _Method:
    owner: ScriptObject
    definition: ast.FunctionDef


class Interpreter:
    """Runs an archive's methods. `define` looks up its class or function for a dotted name."""

    def __init__(
        self, run: Run, define: Callable[[str], Definition], constants: ScriptObject
    ) -> None:
        self._run = run
        self._define = define
        self._constants = constants
        self._meter = run.meter
        self._depth = 0

    def call_method(self, owner: ScriptObject, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._attribute(owner, name), list(args), kwargs)

    def _invoke(self, function: ast.FunctionDef, args: list[Any], kwargs: Scope) -> Any:
        self._depth += 1
        if self._depth > MAX_CALL_DEPTH:
            raise TooCostlyError(f"its calls nest past the limit of {MAX_CALL_DEPTH} levels")
        self._meter.step(len(function.args.args))
        names = [arg.arg for arg in function.args.args]
        defaults = zip(reversed(names), reversed(function.args.defaults), strict=False)
        scope = {name: self._value(default, {}) for name, default in defaults}
        scope |= dict(zip(names[: len(args)], args, strict=True)) | kwargs
        self._block(function.body, scope)
        self._depth -= 1
        return scope.get("return")

    def _block(self, statements: list[ast.stmt], scope: Scope) -> None:
        """Run statements. The return value is stored under "return", which no variable can use."""
        for statement in statements:
            if "return" in scope:
                return
            self._meter.step()
            self._statement(statement, scope)

    def _statement(self, statement: ast.stmt, scope: Scope) -> None:
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value, scope), scope)
            case ast.Expr(value):
                self._value(value, scope)
            case ast.Return(value):
                scope["return"] = value and self._value(value, scope)
            case ast.If(test, body, otherwise):
                self._block(body if self._value(test, scope) else otherwise, scope)
            case ast.While(test, body):
                while "return" not in scope and self._value(test, scope):
                    self._block(body, scope)
            case ast.For(target, ast.Call(ast.Name("range"), [count]), body):
                for index in range(self._value(count, scope)):
                    self._meter.step()
                    self._assign(target, index, scope)
                    self._block(body, scope)
            case ast.With([ast.withitem(manager, target)], body):
                owner = self._value(manager, scope)
                entered = self.call_method(owner, "__enter__")
                if target:
                    self._assign(target, entered, scope)
                self._block(body, scope)
                self.call_method(owner, "__exit__", None, None, None)
            case ast.Pass():
                pass
            case _:
                raise UnsupportedError(f"has a statement of the kind {type(statement).__name__}")

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        self._meter.step()
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(parts) | ast.List(parts) if isinstance(value, list | tuple):
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item, scope)
            case ast.Attribute(owner, name):
                self._run.write(self._value(owner, scope), name, value)
            case _:
                raise ValueError("an assignment has an unsupported target")

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        self._meter.step()
        match node:
            case ast.Name(name):
                return scope[name] if name in scope else _NUMBERS.get(name, _Name(name))
            case ast.Constant(None | int() | float() | str() as value):
                return value
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, scope), name)
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [kind, value]):
                return _annotated(kind, self._value(value, scope))
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(ast.Name("isinstance"), [value, kinds]):
                return self._is_instance(self._value(value, scope), kinds)
            case ast.Call(function, args, keywords):
                named = {str(x.arg): self._value(x.value, scope) for x in keywords}
                given = [self._value(arg, scope) for arg in args]
                return self._call(self._value(function, scope), given, named)
            case ast.List(items):
                return [self._value(item, scope) for item in items]
            case ast.Tuple(items):
                return tuple(self._value(item, scope) for item in items)
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return {self._key(key, scope): self._value(value, scope) for key, value in pairs}
            case ast.Subscript(owner, index):
                items, key = self._value(owner, scope), self._key(index, scope)
                if isinstance(items, list | tuple | dict):
                    return items[key]
            case ast.UnaryOp(ast.USub(), operand):
                return self._run.operators.call("neg", [self._value(operand, scope)], {})
        raise UnsupportedError(f"has an expression of the kind {type(node).__name__}")

    def _key(self, node: ast.expr | None, scope: Scope) -> Any:
        key = node and self._value(node, scope)
        if not isinstance(key, int | str):
            raise ValueError("a key is neither a number nor text")
        return key

    def _is_instance(self, value: Any, kinds: ast.expr) -> bool:
        for kind in kinds.elts if isinstance(kinds, ast.Tuple) else [kinds]:
            path = self._value(kind.value if isinstance(kind, ast.Subscript) else kind, {}).path
            if path == getattr(value, "path", None) or isinstance(value, _TYPES.get(path, ())):
                return True
        return False

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, _Name):
            if owner.path == "CONSTANTS":
                return self._run.read(self._constants, name)
            return _Name(f"{owner.path}.{name}"[:_MAX_NAME_LENGTH])
        if isinstance(owner, NamedValues):
            return owner[owner.names.index(name)]
        if self._run.has(owner, name):
            return self._run.read(owner, name)
        members = self._define(owner.path).body
        self._meter.step(len(members) // 16)
        for member in members:
            match member:
                case ast.FunctionDef(found) if found == name:
                    return _Method(owner, member)
                case ast.AnnAssign(ast.Name(found), _, ast.expr() as value) if found == name:
                    return self._value(value, {})
        raise ValueError(f"{owner.path} has no attribute {name}")

    def _call(self, function: Any, args: list[Any], kwargs: Scope) -> Any:
        if isinstance(function, _Method):
            return self._invoke(function.definition, [function.owner, *args], kwargs)
        if not isinstance(function, _Name):
            raise ValueError("a value that is not a function is called")
        namespace, _, name = function.path.rpartition(".")
        if namespace.startswith("__torch__"):
            return self._call_defined(function.path, args, kwargs)
        if function.path == "ops.prim.RaiseException":
            raise ValueError(one_line(args[0] if isinstance(args[0], str) else "it raises", 120))
        if namespace in ("torch", "ops.prim", "ops.aten"):
            return self._run.operators.call(name, args, kwargs)
        if function.path in _CONVERSIONS:
            return _CONVERSIONS[name](*args)
        if function.path == "getattr":
            return self._attribute(args[0], args[1] if isinstance(args[1], str) else "")
        if function.path == "str":
            return as_text(args[0])
        if function.path == "print":
            return None
        raise unknown(function.path)

    def _call_defined(self, path: str, args: list[Any], kwargs: Scope) -> Any:
        if path.endswith(".__new__"):
            return ScriptObject(path.removesuffix(".__new__"), {})
        definition = self._define(path)
        if isinstance(definition, ast.FunctionDef):
            return self._invoke(definition, args, kwargs)
        self._meter.step(len(definition.body))
        values = NamedValues(args)
        fields = (x.target for x in definition.body if isinstance(x, ast.AnnAssign))
        values.names = [field.id for field in fields if isinstance(field, ast.Name)]
        return values


class NamedValues(tuple[Any, ...]):
    """An instance of one of the archive's named tuples."""

    names: list[str]


def _annotated(kind: ast.expr, value: Any) -> Any:
    """A tensor that is annotated as a number becomes one."""
    if isinstance(value, Tensor) and isinstance(kind, ast.Name) and kind.id != "Tensor":
        return _CONVERSIONS.get(kind.id, lambda x: x.item())(value)
    return value
