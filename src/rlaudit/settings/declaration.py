"""How a dataclass of settings becomes a function's keywords, a command's flags and a TOML table.

A setting is a dataclass field with a docstring. The docstring's first paragraph is the flag's help,
and any further paragraph is for Python alone. An `Option` in the field's annotation says how the
value is written as text, where its type does not.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, update_wrapper
from itertools import pairwise
from types import UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from rlaudit.core.errors import InputError

Kind = Literal[
    "value",  # The text is the value.
    "path",  # A file or a folder, which the audit opens itself.
    "policy",  # A policy, which is loaded with its load options.
    "weights",  # A policy that the audit opens itself, unless it has load options or is code.
    "policy_or_log",  # A policy or a log, as the file's content decides.
    "states",  # A log that needs only observations, which is loaded with the table options.
    "episodes",  # A log with actions and labels, which is loaded likewise.
    "json",  # A JSON object on the command line, and a table in TOML.
    "categories",  # COLUMN=A,B on the command line, and a table of lists in TOML.
    "python_only",  # It has no flag and no TOML key.
]


@dataclass(frozen=True)
class Option:
    """How a setting is written as text. Of several on one field, the later refines the earlier."""

    metavar: str | None = None
    kind: Kind = "value"
    flag: str | None = None
    """By default the field's name, or no flag at all for a required positional field."""
    repeatable: bool = False
    required_as_flag: bool = False
    """Whether the command needs it although Python does not, as with an output file."""
    minimum: int | None = None
    maximum: int | None = None
    names_code: Callable[[str], bool] | None = None
    """Whether a value would import code, which an audit.toml may do only if it is trusted."""


@dataclass(frozen=True)
class Setting:
    """One field of a dataclass of settings."""

    name: str
    option: Option
    types: tuple[Any, ...]
    """The members of its annotation that text can express: scalars, and sequences of them."""
    default: Any
    is_argument: bool
    """Whether the command line takes it by position."""
    owner: type
    """The class that declares it."""

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def flag(self) -> str:
        return self.option.flag or flag_for(self.name)

    @property
    def doc(self) -> str:
        return _field_docstrings(self.owner.__module__)[self.owner.__name__, self.name]

    @property
    def is_policy(self) -> bool:
        return self.option.kind in ("policy", "weights", "policy_or_log")

    @property
    def is_log(self) -> bool:
        return self.option.kind in ("states", "episodes", "policy_or_log")

    def check(self, value: Any) -> None:
        """Refuse a value that is not among the declared choices, or outside the declared range."""
        if value is self.default:
            return
        choices = get_args(self.types[0]) if get_origin(self.types[0]) is Literal else ()
        if choices and value not in choices:
            listed = " or ".join(f"'{choice}'" for choice in choices)
            raise InputError(f"{self.flag} is '{value}'. Choose {listed}.")
        low, high = self.option.minimum, self.option.maximum
        if low is not None and not low <= value <= (value if high is None else high):
            allowed = f"{low:,} or more" if high is None else f"{low:,} to {high:,}"
            raise InputError(f"{self.flag} is {value}. Give {allowed}.")


_Part = TypeVar("_Part")


@dataclass(frozen=True, eq=False)
class Settings:
    """The base class of all settings. A subclass's `help_section` groups its flags in the help."""

    def __post_init__(self) -> None:
        for setting in settings_of(type(self)):
            setting.check(getattr(self, setting.name))

    def part(self, base: type[_Part]) -> _Part:
        """An instance of one of the base classes, with the values that this one has."""
        return base(**{setting.name: getattr(self, setting.name) for setting in settings_of(base)})


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(settings_class: Any) -> Sequence[Setting]:
    """The fields of a dataclass: first its own, and then those of its base classes."""
    return _settings_of(settings_class)


@cache
def _settings_of(settings_class: Any) -> tuple[Setting, ...]:
    found = []
    for field in fields(settings_class):
        members, option = _parse_annotation(field.type, Option())
        owner = next(x for x in settings_class.__mro__ if field.name in inspect.get_annotations(x))
        is_argument = field.default is MISSING and not field.kw_only and option.flag is None
        types = tuple(filter(_has_text_form, members)) or (str,)
        found.append(Setting(field.name, option, types, field.default, is_argument, owner))
    return tuple(sorted(found, key=lambda setting: settings_class.__mro__.index(setting.owner)))


def _parse_annotation(annotation: Any, option: Option) -> tuple[list[Any], Option]:
    """The members of a union, and `option` as refined by every `Option` in the annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        members, option = _parse_annotation(arguments[0], option)
        for refinement in arguments[1:]:
            changed = {k: v for k, v in vars(refinement).items() if v != getattr(Option, k)}
            option = replace(option, **changed)
        return members, option
    if origin in (Union, UnionType):
        members = []
        for argument in arguments:
            inner, option = _parse_annotation(argument, option)
            members += inner
        return members, option
    return [annotation], option


def _has_text_form(member: Any) -> bool:
    if get_origin(member) in (Sequence, Iterable):
        return get_args(member)[0] in (str, int)
    return member in (bool, int, float, str) or get_origin(member) is Literal


@cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Python discards these docstrings, so they are read from the source."""
    docstrings = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for statements in pairwise(node.body):
                match statements:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[node.name, name] = inspect.cleandoc(text)
    return docstrings


_Arguments = ParamSpec("_Arguments")
_Settings = TypeVar("_Settings")
_Result = TypeVar("_Result")


def with_settings(
    settings_class: Callable[_Arguments, _Settings],
) -> Callable[[Callable[[_Settings], _Result]], Callable[_Arguments, _Result]]:
    """Turn a function of one settings object into a function of that class's fields.

    The new function shows those fields in its signature and its docstring.
    """

    def decorate(function: Callable[[_Settings], _Result]) -> Callable[_Arguments, _Result]:
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            return function(settings_class(*args, **kwargs))

        update_wrapper(call, function, assigned=("__module__", "__name__", "__qualname__"))
        declared = inspect.signature(settings_class).parameters
        settings = sorted(settings_of(settings_class), key=lambda x: declared[x.name].kind)
        call.__signature__ = inspect.signature(function).replace(  # type: ignore[attr-defined]
            parameters=[
                declared[setting.name].replace(annotation=inspect.Parameter.empty)
                for setting in settings
            ]
        )
        described = "\n".join(map(_argument_docstring, settings))
        call.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{described}"
        return call

    return decorate


def _argument_docstring(setting: Setting) -> str:
    text = " ".join(f"{setting.name}: {setting.doc}".split())
    return textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
