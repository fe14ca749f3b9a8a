"""An abstract interpreter for pickles, which finds what a pickle would import and call.

Nothing is imported, called or hashed: objects are records, and a dictionary is a list of its keys
and values. Each call is checked when it is made, since a pickle can discard or change it later.

The loader's `InertUnpickler` cannot do this job. It shows only a pickle's final value, stops at the
first damage, and cannot skip the raw arrays that joblib writes between opcodes.
"""

import math
import pickletools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rlaudit.safety import bytecode
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.stored_strings import stored_text
from rlaudit.storage.allowed_names import HARMLESS, Status, current_module_name, name_status

_FUNCTION_TYPES = ("CodeType", "LambdaType", "FunctionType", "CellType")
_ARRAY_CLASSES = ("ndarray", "matrix", "recarray")
_ARRAY_WRAPPERS = ("_reconstruct_array", "reconstruct_device_array", "_create_array")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_ADDING_ITEMS = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")
_CONTAINERS = ("EMPTY_LIST", "LIST", "EMPTY_SET", "FROZENSET")
_TEXT_ARGUMENTS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE")
_HOOK_ATTRIBUTES = re.compile(r"__(array\w*|class|deepcopy|dict|getattr\w*|reduce\w*|setstate)__")
"""Setting one of these on an object changes what the pickle, or a listed function, does with it."""


class _Opcode(NamedTuple):
    name: str
    read_argument: Callable[[Any], Any] | None
    takes_mark: bool
    operands: int
    """How many values it takes from the stack, besides those above the mark."""
    results: int


def _describe(info: pickletools.OpcodeInfo) -> _Opcode:
    before = info.stack_before
    takes_mark = pickletools.markobject in before
    operands = before.index(pickletools.markobject) if takes_mark else len(before)
    reader = info.arg.reader if info.arg else None
    return _Opcode(info.name, reader, takes_mark, operands, len(info.stack_after))


_OPCODES = {info.code.encode("latin1"): _describe(info) for info in pickletools.opcodes}


@dataclass(frozen=True, eq=False)
class Name:
    """A class or function that the pickle imports."""

    module: str
    name: str
    status: Status

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """A stand-in for an object that the pickle builds."""

    kind: Literal["object", "dict", "dtype", "joblib array", "function", "shared", "foreign"]
    """A "shared" object may have existed before the pickle, which therefore must not change it."""
    items: list[Any] = field(default_factory=list)
    """A dictionary's keys and values in turn, or a dtype's arguments and then its state."""
    escaped: bool = False
    """Whether other code may hold a reference to it, as in escape analysis."""
    guarded: Name | None = None
    """A guarded name that it holds, and that must not escape with it."""


class _ArrayArguments(tuple[Any, ...]):
    """Arguments that include NumPy's array class, which only `receivers` may be given.

    Called with other arguments, that class can turn any bytes into pointers to objects.
    """

    guarded: Name
    receivers: tuple[str, ...]


class PickleReader:
    """Reads pickles from one stream, and logs their problems.

    Args:
        log: Receives the problems.
        check_bytes: Is given each byte string in a pickle, and whether it is certain to be loaded.
        torchscript: Whether the pickle belongs to a TorchScript archive.
        trial: Whether the bytes may not be a pickle at all. They are then read as leniently as
            any unpickler would read them, and without joblib's extension.
    """

    def __init__(
        self,
        log: ProblemLog,
        check_bytes: Callable[[bytes, bool], None],
        *,
        torchscript: bool = False,
        trial: bool = False,
    ) -> None:
        self.log = log
        self.check_bytes = check_bytes
        self.torchscript = torchscript
        self.trial = trial
        self.names: list[Name] = []
        self.strings: set[tuple[str, str]] = set()
        """A pair (dictionary key or "", string) for each string that is stored or escapes."""
        self.reached_call = False
        """Whether a pickle got as far as a call, or its end."""
        self.has_joblib_arrays = False

    def read(self, stream: Any) -> Any:
        """The value of the next pickle. `stream.read(n)` must not allocate more than it returns."""
        stack: list[Any] = []
        below_marks: list[list[Any]] = []
        memo: dict[int, Any] = {}
        frame_end = 0
        while True:
            self.log.spend("pickle operations", 1)
            start = stream.tell()
            opcode, argument = self._next_opcode(stream)
            op = opcode.name
            # Python's two unpicklers disagree on what follows an opcode that leaves its frame.
            if start < frame_end and (op == "FRAME" or stream.tell() > frame_end):
                raise ValueError("an opcode crosses the end of its frame")
            if op == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif op.endswith("PUT"):
                memo[_memo_index(argument)] = stack[-1]
            elif op.endswith("GET"):
                stack.append(memo[_memo_index(argument)])
            elif op == "DUP":
                stack.append(stack[-1])
            elif op == "MARK":
                below_marks.append(stack)
                stack = []
            elif op == "POP" and not stack:
                stack = below_marks.pop()
            elif op == "FRAME":
                frame_end = 0 if self.trial else stream.tell() + argument
            elif op != "PROTO":
                marked = []
                if opcode.takes_mark:
                    marked, stack = stack, below_marks.pop()
                operands = [stack.pop() for _ in range(opcode.operands)][::-1] + marked
                is_array = op == "BUILD" and _is_record(operands[0], "joblib array")
                if (is_array or op == "STOP") and stream.tell() < frame_end:
                    raise ValueError("it ends inside a frame")
                if is_array:
                    value = self._read_joblib_array(stream, *operands)
                else:
                    value = self._apply(op, argument, operands)
                if op == "STOP":
                    return value
                stack += [value] * opcode.results

    def _next_opcode(self, stream: Any) -> tuple[_Opcode, Any]:
        if (opcode := _OPCODES.get(code := stream.read(1))) is None:
            raise ValueError(f"it has the unknown opcode {code!r}" if code else "it is cut short")
        try:
            return opcode, opcode.read_argument(stream) if opcode.read_argument else None
        except ValueError:
            # The C unpickler accepts spellings, such as 0x1, that pickletools rejects.
            if self.trial and opcode.name in _TEXT_ARGUMENTS:
                return opcode, None
            raise

    def _apply(self, op: str, argument: Any, operands: list[Any]) -> Any:
        if op in ("GLOBAL", "INST"):
            name = self._import(*argument.split(" ", 1))
            return name if op == "GLOBAL" else self._call(name, self._tuple(operands))
        if op == "STACK_GLOBAL":
            return self._import(*operands)
        if op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            if op == "NEWOBJ_EX":  # its keywords are not followed, so a guarded name may have none
                self._escape(operands)
            return self._call(operands[0], operands[1])
        if op == "OBJ":
            return self._call(operands[0], self._tuple(operands[1:]))
        if "TUPLE" in op:
            return self._tuple(operands)
        if op.startswith("POP"):
            return None
        if op.startswith("SETITEM") or op.endswith("DICT"):
            target = operands.pop(0) if op.startswith("SETITEM") else Record("dict")
            return self._set_items(target, operands)
        self._escape(operands)
        if op == "STOP":
            self.reached_call = True
            return operands[0]
        if op == "BUILD" or op in _ADDING_ITEMS:
            keeps_items = op != "BUILD" or _is_record(operands[0], "dtype")
            return self._change(operands[0], operands[1:] if keeps_items else [])
        if op.endswith("PERSID"):
            match operands:
                case [("module", Name() as layer_class, *_)]:  # in PyTorch's older format
                    return layer_class
            return Record("object")
        if op in _CONTAINERS:
            return Record("object")
        if op.startswith("EXT") or op.endswith("BUFFER"):
            raise ValueError(f"it takes an object from outside the file, with {op}")
        if isinstance(argument, bytes | bytearray):
            self.check_bytes(bytes(argument), False)
        return _CONSTANTS.get(op, argument)

    def _import(self, module: object, name: object) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)):
            self.log.finding("computes a name to import while it loads")
            return Name("", "", "foreign")
        module, name = current_module_name(module)[:200], name[:200]
        found = Name(module, name, name_status(module, name, torchscript=self.torchscript))
        if found.status == "foreign":
            self.log.finding(f"imports {found}, which its format does not need", str(found))
        self.names.append(found)
        return found

    def _tuple(self, items: list[Any]) -> tuple[Any, ...]:
        """A tuple that holds the array class is checked wherever it goes later."""
        receivers: tuple[str, ...]
        match items:
            case [array_class, (0,), _] if _is_array_class(array_class):
                receivers, others = ("_reconstruct",), items[2:]
            case [Name(name="MaskedArray"), array_class, (0,), _] if _is_array_class(array_class):
                receivers, others = ("_mareconstruct",), items[3:]
            case [Name(name="_reconstruct"), _ArrayArguments() as inner, *others]:
                receivers, array_class = _ARRAY_WRAPPERS, inner.guarded
            case _:
                self._escape(items)
                return tuple(items)
        self._escape(others)
        arguments = _ArrayArguments(items)
        arguments.guarded = array_class
        arguments.receivers = receivers
        return arguments

    def _escape(self, values: Iterable[Any]) -> None:
        """Check values that escape, which means that their later use cannot be tracked."""
        for value in values:
            if isinstance(value, str):
                self.strings.add(("", value))
            elif isinstance(value, Record):
                value.escaped = True
                value = value.guarded
            elif isinstance(value, _ArrayArguments):
                value = value.guarded
            if isinstance(value, Name) and value.status == "guarded":
                reason = f"passes {value} as an argument, so other code could call it"
                self.log.finding(reason, str(value))

    def _set_items(self, target: Any, items: list[Any]) -> Any:
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key, str):
                self._escape([key, value])
            elif _HOOK_ATTRIBUTES.fullmatch(key):
                self.log.finding(f"sets {key}, which changes how an object is loaded", key)
            elif isinstance(value, str):
                self.strings.add((key, value))
            elif key == "subclass" and _is_array_class(value) and _is_private_dict(target):
                target.guarded = value  # the state of a joblib array
            else:
                self.strings.add((key, stored_text(value)))
                self._escape([value])
        return self._change(target, items)

    def _change(self, target: Any, items: list[Any]) -> Any:
        if isinstance(target, Record) and target.kind not in ("function", "shared"):
            target.items += items
        else:
            self.log.finding("changes a class, a function or a module while it loads")
        return target

    def _call(self, function: Any, arguments: Any) -> Any:
        self.reached_call = True
        receivers = arguments.receivers if isinstance(arguments, _ArrayArguments) else ()
        if isinstance(function, Name) and function.name in receivers:
            return Record("object")
        self._escape([arguments])
        match function:
            case Name(status="foreign") | Record(kind="foreign"):
                return Record("foreign")
            case Name("builtins", "str" | "unicode") if arguments != ():
                self.log.inconclusive("computes a string while it loads")
                return Record("object")
            case Name("numpy", "dtype"):
                return Record("dtype", [arguments])
            case Name(status="harmless"):
                return Record("object" if _makes_new_object(function, arguments) else "shared")
            case Name() if isinstance(arguments, tuple):
                return self._restricted_call(function, arguments)
        self.log.finding("calls an object that it has built while it loads")
        return Record("foreign")

    def _restricted_call(self, function: Name, arguments: tuple[Any, ...]) -> Any:
        """Allow a guarded or configurable name to be called only as its own library calls it."""
        match function.name, arguments:
            case name, () if function.status == "configurable" or name == "_WrappedHook":
                return Record("object")
            case "NumpyArrayWrapper", ():
                return Record("joblib array", guarded=function)
            case "_builtin_type", (str(name),) if name in _FUNCTION_TYPES:
                return Name("types", name, "guarded")
            case "_load_type", (str(name),) if ("builtins", name) in HARMLESS:
                return Name("builtins", name, "harmless")
            case "CodeType", _:
                bytecode.check_code(arguments, self.log)
                return Record("function")
            case "LambdaType" | "FunctionType" | "_make_function", (_, Record(kind="dict"), *_):
                return Record("function")
            case "_make_skel_func", (_, _, Record(kind="dict") | None):
                return Record("function")
            case "_fill_function" | "_function_setstate", (
                Record(kind="function") as function_record,
                *_,
            ):
                return function_record
            case "_make_cell" | "_make_empty_cell" | "CellType", _:
                return Record("object")
            case "subimport", (str(module),):
                if module not in bytecode.MODULES:
                    self.log.finding(f"imports {module}, which no schedule needs", module)
                return Record("shared")
            case "_load_from_bytes", (bytes(content),):
                self.log.spend("unpacked bytes", len(content))
                self.check_bytes(content, True)
                return Record("object")
            case "encode", (str(text), "latin1" | "latin-1"):  # protocol 2 stores bytes as text
                self.log.spend("unpacked bytes", len(text))
                self.check_bytes(content := text.encode("latin1"), False)
                return content
            case "getattr", (Name(status="harmless" | "configurable") as owner, str(attribute)):
                if (owner.module, f"{owner.name}.{attribute}") in HARMLESS:
                    return Name(owner.module, f"{owner.name}.{attribute}", "harmless")
                if attribute.isupper():  # Python 3.11 pickles a member of an enum by its name
                    return Record("shared")
            case "getattr", (Record(kind="object"), "_infer_parameters" | "_lazy_load_hook"):
                return Record("shared")  # the methods that a lazy layer registers as its hooks
            case "bytes" | "bytearray", () | (bytes(),):
                return arguments[0] if arguments else b""
        self.log.finding(f"calls {function} in a way that its format never does", str(function))
        return Record("foreign")

    def _read_joblib_array(self, stream: Any, _: Record, state: Any) -> Record:
        """joblib writes an array's bytes into the stream, after the opcode that describes it."""
        if self.trial:
            return Record("object")
        if not _is_record(state, "dict") or not all(type(key) is str for key in state.items[::2]):
            raise ValueError("a joblib array is not described as joblib does")
        fields = dict(zip(state.items[::2], state.items[1::2], strict=True))
        self.has_joblib_arrays = True
        shape, item_size = fields["shape"], _item_size(fields["dtype"])
        if type(shape) is not tuple or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
            raise ValueError("a joblib array has an invalid shape")
        if item_size is None:
            self.read(stream)
            return Record("object")
        match fields.get("numpy_array_alignment_bytes"):
            case int():
                stream.read(stream.read(1)[0])
            case object() as alignment if alignment is not None:
                raise ValueError("a joblib array has an invalid alignment")
        stream.seek(item_size * math.prod(shape[:64]), 1)
        return Record("object")


def _item_size(dtype: Any) -> int | None:
    """The bytes in one element of a joblib array, or None if its elements are pickled objects."""
    match dtype.items if _is_record(dtype, "dtype") else None:
        case [("O4" | "O8", 0, 1), (_, _, None, None, None, -1, -1, 63)]:
            return None
        case [(str(code), 0, 1), (_, _, None, None, None, -1, -1, 0, *_)] if code[0] in "biufcmM":
            return int(code[1:].removeprefix("-"))
        case [(str(code), 0, 1), (*_, int(size), _, int(flags))] if code[0] in "SUV" and size > 0:
            return None if flags & 1 else size  # the lowest flag says that it holds objects
    raise ValueError("a joblib array has an unsupported dtype")


def _is_record(value: Any, kind: str) -> bool:
    return isinstance(value, Record) and value.kind == kind


def _is_private_dict(value: Any) -> bool:
    return _is_record(value, "dict") and not value.escaped


def _is_array_class(value: Any) -> bool:
    return isinstance(value, Name) and value.status == "guarded" and value.name in _ARRAY_CLASSES


def _memo_index(number: Any) -> int:
    """Larger numbers could be chosen to collide in the memo, and make it slow."""
    if not 0 <= number < 2**32:
        raise ValueError("it uses a memo index that no pickler writes")
    return int(number)


def _makes_new_object(function: Name, arguments: Any) -> bool:
    """A few harmless functions can return what they are given, which may be a module."""
    if function.name == "_reconstructor":
        return isinstance(arguments, tuple) and all(isinstance(x, Name) for x in arguments[:2])
    return function.name not in ("scalar", "_rebuild_from_type_v2", "_make_td")
