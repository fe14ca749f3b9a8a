"""Following a pickle one operation at a time, to see what it would import and call.

Nothing is imported, called or hashed: objects are records, and a dictionary is a list of its keys
and values. Each call is judged when it is made, since a pickle can discard or change it later.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from rlaudit.safety import bytecode
from rlaudit.safety.notes import Notes
from rlaudit.storage.allowed_names import HARMLESS
from rlaudit.storage.allowed_names import _names_in as names_in

# These are harmless with some arguments only. A pickle may call them itself, where the arguments
# can be seen, but may not hand them to anything else.
_GUARDED = names_in(
    {
        "cloudpickle.cloudpickle cloudpickle.cloudpickle_fast": """_builtin_type subimport
            _make_function _make_skel_func _fill_function _function_setstate _make_cell
            _make_empty_cell""",
        "torch.storage": "_load_from_bytes",
        "_codecs": "encode",
        "builtins": "bytes bytearray getattr",
        "numpy": "ndarray",
    }
)
_SCRIPT_HELPERS = names_in(
    {
        "torch.jit._pickle": """restore_type_tag build_tensorlist build_intlist build_doublelist
            build_boollist"""
    }
)
_FUNCTION_TYPES = ("CodeType", "LambdaType", "FunctionType", "CellType")
_STATIC_METHODS = ("BasePolicy._dummy_schedule", "RandomNumberGenerator._generator_ctor")
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_FILLING = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")
_CONTAINERS = ("EMPTY_LIST", "LIST", "EMPTY_SET", "FROZENSET")


@dataclass(frozen=True, eq=False)
class Name:
    """A class or function that the pickle imports."""

    module: str
    name: str
    status: Literal["harmless", "guarded", "foreign"]

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Made:
    """Something that the pickle builds. `items` has a dictionary's keys and values in turn."""

    kind: Literal["object", "dict", "function", "shared", "foreign"]
    """What is "shared" may have been there before the pickle, which must not change it."""
    items: list[Any] = field(default_factory=list)


class _EmptyArray(tuple[Any, ...]):
    """The arguments of NumPy's `_reconstruct`.

    The array class may go nowhere else, since it can turn any bytes into pointers to objects.
    """


class PickleReader:
    """Reads pickles from one stream, and notes their problems.

    `judge_inner` is given the bytes inside a pickle, and whether they are certain to be loaded.
    """

    def __init__(
        self, notes: Notes, judge_inner: Callable[[bytes, bool], None], *, script: bool = False
    ) -> None:
        self.notes, self.judge_inner, self.script = notes, judge_inner, script
        self.names: list[Name] = []
        self.acted = False
        """Whether a pickle got as far as a call, or its end."""

    def read(self, stream: Any) -> Any:
        """The value of the next pickle. `stream.read(n)` must not allocate more than it returns."""
        stack: list[Any] = []
        below_marks: list[list[Any]] = []
        memo: dict[int, Any] = {}
        frame_end = 0
        for operation, argument, start in pickletools.genops(stream):
            op = operation.name
            self.notes.spend("pickle operations", 1)
            # Python's unpicklers disagree on what follows an operation that leaves its frame.
            if (start or 0) < frame_end and (op == "FRAME" or stream.tell() > frame_end):
                raise ValueError("an operation crosses the end of its frame")
            if op == "FRAME":
                frame_end = stream.tell() + argument
            elif op == "MARK":
                below_marks.append(stack)
                stack = []
            elif op.endswith("PUT") or op == "MEMOIZE":
                memo[len(memo) if op == "MEMOIZE" else _slot(argument)] = stack[-1]
            elif op.endswith("GET") or op == "DUP":
                stack.append(stack[-1] if op == "DUP" else memo[_slot(argument)])
            elif op == "POP" and not stack:
                stack = below_marks.pop()
            elif op != "PROTO":
                count, marked = len(operation.stack_before), []
                if pickletools.markobject in operation.stack_before:
                    count = operation.stack_before.index(pickletools.markobject)
                    marked, stack = stack, below_marks.pop()
                taken = [stack.pop() for _ in range(count)][::-1] + marked
                value = self._apply(op, argument, taken)
                stack += [value] * len(operation.stack_after)
        if stream.tell() < frame_end:
            raise ValueError("it ends inside a frame")
        return value

    def _apply(self, op: str, argument: Any, taken: list[Any]) -> Any:
        if op in ("GLOBAL", "INST"):
            name = self._import(*argument.split(" ", 1))
            return name if op == "GLOBAL" else self._call(name, self._tuple(taken))
        if op == "STACK_GLOBAL":
            return self._import(*taken)
        if op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ"):
            if op == "NEWOBJ_EX":  # its keywords are not followed, so no guarded name may have any
                self._hand_over(taken)
            return self._call(taken[0], self._tuple(taken[1:]) if op == "OBJ" else taken[1])
        if "TUPLE" in op:
            return self._tuple(taken)
        if op.startswith("POP"):
            return None
        self._hand_over(taken)
        if op == "STOP":
            self.acted = True
            return taken[0]
        if op == "BUILD" or op in _FILLING:
            return self._change(taken[0], taken[1:] if op in _FILLING else [])
        if op.endswith("DICT"):
            return Made("dict", taken)
        if op in _CONTAINERS or op.endswith("PERSID"):
            return Made("object")
        if op.startswith("EXT") or op.endswith("BUFFER"):
            raise ValueError(f"it takes an object from outside the file, with {op}")
        if isinstance(argument, bytes | bytearray):
            self.judge_inner(bytes(argument), False)
        return _CONSTANTS.get(op, argument)

    def _import(self, module: object, name: object) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)):
            self.notes.finding("works out a name to import while it loads")
            return Name("", "", "foreign")
        module, name = _PYTHON_2.get(module, module)[:200], name[:200]
        own_class = module.partition(".")[0] == "__torch__" and ".torch.classes" not in module
        if (module, name) in HARMLESS or (
            self.script and (own_class or (module, name) in _SCRIPT_HELPERS)
        ):
            found = Name(module, name, "harmless")
        elif (module, name) in _GUARDED:
            found = Name(module, name, "guarded")
        else:
            found = Name(module, name, "foreign")
            self.notes.finding(f"imports {found}, which its format does not need", str(found))
        self.names.append(found)
        return found

    def _tuple(self, items: list[Any]) -> tuple[Any, ...]:
        """NumPy writes its array class in a tuple, which is judged wherever that tuple goes."""
        match items:
            case [Name("numpy", "ndarray"), (0,), _]:
                return _EmptyArray(items)
        self._hand_over(items)
        return tuple(items)

    def _hand_over(self, values: Iterable[Any]) -> None:
        for value in values:
            value = value[0] if isinstance(value, _EmptyArray) else value
            if isinstance(value, Name) and value.status == "guarded":
                self.notes.finding(f"hands on {value}, to be called out of sight", str(value))

    def _change(self, target: Any, items: list[Any]) -> Any:
        if isinstance(target, Made) and target.kind in ("object", "dict", "foreign"):
            target.items += items
        else:
            self.notes.finding("changes a class, a function or a module while it loads")
        return target

    def _call(self, function: Any, arguments: Any) -> Any:
        self.acted = True
        rebuilds_array = isinstance(function, Name) and function.name == "_reconstruct"
        if not rebuilds_array:
            self._hand_over([arguments])
        match function:
            case Name(status="foreign") | Made(kind="foreign"):
                return Made("foreign")
            case Name(status="harmless"):
                return Made("object" if _makes_new_object(function, arguments) else "shared")
            case Name() if isinstance(arguments, tuple):
                return self._guarded_call(function, arguments)
        self.notes.finding("calls something that it has itself put together while it loads")
        return Made("foreign")

    def _guarded_call(self, function: Name, arguments: tuple[Any, ...]) -> Any:
        match function.name, arguments:
            case "_builtin_type", (str(name),) if name in _FUNCTION_TYPES:
                return Name("types", name, "guarded")
            case "CodeType", _:
                bytecode.judge_code(arguments, self.notes)
                return Made("function")
            case "LambdaType" | "FunctionType" | "_make_function", (_, Made(kind="dict"), *_):
                return Made("function")
            case "_make_skel_func", (_, _, Made(kind="dict") | None):
                return Made("function")
            case "_fill_function" | "_function_setstate", (Made(kind="function") as made, *_):
                return made
            case "_make_cell" | "_make_empty_cell" | "CellType", _:
                return Made("object")
            case "subimport", (str(module),):
                if module not in bytecode.MODULES:
                    self.notes.finding(f"imports {module}, which no schedule needs", module)
                return Made("shared")
            case "_load_from_bytes", (bytes(content),):
                self.notes.spend("unpacked bytes", len(content))
                self.judge_inner(content, True)
                return Made("object")
            case "encode", (str(text), "latin1" | "latin-1"):  # how protocol 2 spells bytes
                self.notes.spend("unpacked bytes", len(text))
                self.judge_inner(content := text.encode("latin1"), False)
                return content
            case "getattr", (Name(status="harmless") as owner, str(method)) if (
                f"{owner.name}.{method}" in _STATIC_METHODS
            ):
                return Name(owner.module, f"{owner.name}.{method}", "harmless")
            case "bytes" | "bytearray", () | (bytes(),):
                return arguments[0] if arguments else b""
        self.notes.finding(f"calls {function} as its format never does", str(function))
        return Made("foreign")


def _slot(number: Any) -> int:
    """Larger numbers could be chosen to collide in the memo."""
    if not 0 <= number < 2**32:
        raise ValueError("it uses a memo number that no pickler writes")
    return int(number)


def _makes_new_object(function: Name, arguments: Any) -> bool:
    """Two of the harmless functions can return what they are given, which may be a module."""
    if function.name == "_reconstructor":
        return isinstance(arguments, tuple) and all(isinstance(x, Name) for x in arguments[:2])
    return function.name != "scalar"
