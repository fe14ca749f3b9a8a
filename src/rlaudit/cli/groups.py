"""Flags that travel together: a command takes one dataclass, and Typer sees its fields."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, with each dataclass parameter replaced by that dataclass's own parameters."""
    groups: dict[str, type] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{key: values.pop(key) for key in inspect.signature(group).parameters}
            )
        command(**values)

    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    expanded.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded
