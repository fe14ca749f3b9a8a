"""Turning a command's dataclasses of settings into Typer's arguments and flags."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from rlaudit.cli.arguments import Arguments, load_option_flags, shared_settings
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.settings.declaration import Setting, flag_for, settings_of


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with a signature that Typer understands.

    A parameter whose type is a dataclass becomes that dataclass's flags, and receives an instance.
    One of type `Annotated[Arguments, SomeSettings]` becomes the flags of that audit, and receives
    their `Arguments`. Any other parameter is left to Typer.
    """
    parameters: list[inspect.Parameter] = []
    builders: dict[str, Callable[[dict[str, Any]], Any]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        annotation = parameter.annotation
        if is_dataclass(annotation):
            parameters += _parameters(settings_of(annotation))
            builders[name] = partial(_instance, annotation)
        elif get_args(annotation)[:1] == (Arguments,):
            settings_class = get_args(annotation)[1]
            parameters += _audit_parameters(settings_class)
            builders[name] = partial(Arguments, settings_class)
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**values: Any) -> None:
        command(
            **{
                name: builders[name](values) if name in builders else values[name]
                for name in inspect.signature(command).parameters
            }
        )

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _instance(settings_class: Any, values: dict[str, Any]) -> Any:
    return Arguments(settings_class, values).instance(settings_class)


def _audit_parameters(settings_class: type) -> Iterator[inspect.Parameter]:
    yield from _parameters(settings_of(settings_class))
    for shared in shared_settings(settings_class):
        yield from _parameters(settings_of(shared))
    for setting, name in load_option_flags(settings_class).items():
        whose = f"the {setting.name}" if setting.is_argument else setting.flag
        text = f'The options above, but for {whose}, such as {{"activation": "relu"}}.'
        flag = typer.Option(
            flag_for(name), metavar="JSON", help=text, rich_help_panel=LoadOptions.help_section
        )
        yield _parameter(name, Annotated[str | None, flag], None)


def _parameters(settings: Sequence[Setting]) -> Iterator[inspect.Parameter]:
    flags = {x.name: x.flag for x in settings if not x.is_argument}
    for setting in settings:
        option = setting.option
        if option.kind == "python_only":
            continue
        text = " ".join(setting.doc.split("\n\n")[0].split())
        text = re.sub(r"`(\w+)`", lambda name: flags.get(name[1], name[1]), text)
        if option.repeatable:
            text += " Repeatable."
        declaration: Any
        if setting.is_argument:
            declaration = typer.Argument(metavar=option.metavar, help=text)
        else:
            declaration = typer.Option(
                setting.flag,
                metavar=option.metavar,
                help=text,
                rich_help_panel=vars(setting.owner).get("help_section"),
            )
        default = None if option.repeatable else setting.default
        if setting.required or option.required_as_flag:
            default = inspect.Parameter.empty
        yield _parameter(setting.name, Annotated[_text_type(setting), declaration], default)


def _text_type(setting: Setting) -> Any:
    """The type that Typer parses the text into."""
    parsed = Path if setting.option.kind in ("path", "states", "episodes") else setting.types[0]
    if setting.option.repeatable:
        return list[Path] if parsed is Path else list[str]
    return parsed


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
