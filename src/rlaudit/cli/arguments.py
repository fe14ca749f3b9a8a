"""Loading the policies, logs and JSON that a command line names."""

import csv
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from rlaudit.core.errors import InputError
from rlaudit.core.user_code import names_code
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.settings.declaration import Setting, flag_for, settings_of
from rlaudit.settings.evaluation import RANDOM_OPPONENT
from rlaudit.settings.tables import TableOptions
from rlaudit.storage.files import StrPath

if TYPE_CHECKING:
    from rlaudit.policies.policy import Policy
    from rlaudit.trajectories.trajectories import Trajectories

_Settings = TypeVar("_Settings")


def shared_settings(settings_class: type) -> list[type]:
    """The load options if an audit takes a policy, and the table options if it takes a log."""
    settings = settings_of(settings_class)
    shared: list[type] = []
    if any(setting.is_policy for setting in settings):
        shared.append(LoadOptions)
    if any(setting.is_log for setting in settings):
        shared.append(TableOptions)
    return shared


def load_option_flags(settings_class: type) -> dict[Setting, str]:
    """For each policy but the audit's first, the name of the JSON flag with its load options."""
    policies = [setting for setting in settings_of(settings_class) if setting.is_policy]
    policies.sort(key=lambda setting: not setting.is_argument)
    return {x: f"{x.flag.removeprefix('--').replace('-', '_')}_reading" for x in policies[1:]}


class Arguments:
    """What was typed for one audit. `load` gives the keywords of its Python function."""

    def __init__(self, settings_class: type, typed: Mapping[str, Any]) -> None:
        self._settings_class = settings_class
        self._typed = typed
        for setting in settings_of(settings_class):  # before anything slow is loaded
            if setting.option.kind == "value" and not setting.option.repeatable:
                setting.check(typed[setting.name])

    def __getitem__(self, name: str) -> Any:
        return self._typed[name]

    def instance(self, settings_class: type[_Settings]) -> _Settings:
        return settings_class(**self._keywords(settings_class))

    def load(self) -> dict[str, Any]:
        return self._keywords(self._settings_class)

    def _keywords(self, settings_class: type) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for setting in settings_of(settings_class):
            value = self._typed.get(setting.name)
            if value is None or value == [] or setting.option.kind == "python_only":
                continue
            if setting.option.kind == "categories":
                keywords[setting.name] = _parse_categories(value)
            elif setting.option.repeatable:
                keywords[setting.name] = [self._load(setting, item) for item in value]
            else:
                keywords[setting.name] = self._load(setting, value)
        return keywords

    def _load(self, setting: Setting, value: Any) -> object:
        match setting.option.kind:
            case "json":
                return _parse_object(value, setting.flag)
            case "states":
                return load_log(value, self.instance(TableOptions), observations_only=True)
            case "episodes":
                from rlaudit.privacy.splits import labels_for

                group, labels = labels_for(self._typed.get("split"), self._typed.get("group"))
                return load_log(value, self.instance(TableOptions), group=group, labels=labels)
            case "policy_or_log":
                from rlaudit.policies.loading import holds_log

                if holds_log(value):
                    return load_log(value, self.instance(TableOptions), observations_only=True)
                return self._load_policy(setting, value)
            case "policy" | "weights":
                return self._load_policy(setting, value)
        return value

    def _load_policy(self, setting: Setting, name: str) -> object:
        if setting.name == "opponent" and name == RANDOM_OPPONENT:
            return name
        json_name = load_option_flags(self._settings_class).get(setting)
        if json_name is None:
            return _policy_or_name(setting, name, self.instance(LoadOptions))
        flag = flag_for(json_name)
        options = _parse_load_options(self._typed[json_name] or "{}", flag)
        try:
            return _policy_or_name(setting, name, options)
        except LoadOptionError as error:
            hint = f"For this policy, such flags go into {flag} as JSON."
            raise LoadOptionError(f"{error} {hint}") from error


def _policy_or_name(setting: Setting, name: str, options: LoadOptions) -> object:
    """An audit that may need only tensors gets the name, since the policy might not run here."""
    takes_weights = setting.option.kind in ("weights", "policy_or_log")
    if takes_weights and not (options.given or names_code(name)):
        return name
    return load_policy(name, options)


def load_policy(name: str, options: LoadOptions) -> "Policy":
    from rlaudit.policies.loading import named_policy

    return named_policy(name, **vars(options))


def load_log(path: StrPath, table: TableOptions, **more: Any) -> "Trajectories":
    from rlaudit.trajectories.loading import load_trajectories

    return load_trajectories(path, **vars(table), **more)


def _parse_object(text: str, flag: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(f"""{flag} is not a JSON object. Write it like '{{"name": "value"}}'.""")
    return parsed


def _parse_load_options(text: str, flag: str) -> LoadOptions:
    from pydantic import TypeAdapter, ValidationError

    known = {setting.name: setting.types[0] for setting in settings_of(LoadOptions)}
    options = {}
    for key, value in _parse_object(text, flag).items():
        name = key.replace("-", "_")
        if name not in known:
            raise InputError(f"{flag} has no '{name}'. Choose from {', '.join(known)}.")
        try:
            if value is not None:
                options[name] = TypeAdapter(known[name]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"'{name}' in {flag} is wrong. {error.errors()[0]['msg']}.") from error
    return LoadOptions(**options)


def _parse_categories(flags: list[str]) -> dict[str, list[str]]:
    """From `sex=F,M`. A value that holds a comma goes in double quotes."""
    found = {}
    for flag in flags:
        column, _, listed = (part.strip() for part in flag.partition("="))
        if not listed or column in found:
            raise InputError(f"'{flag}' does not list a new column's values. Write it as sex=F,M.")
        values = next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
        found[column] = [value.strip() for value in values]
    return found
