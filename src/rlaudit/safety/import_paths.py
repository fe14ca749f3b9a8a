"""Strings in settings that a loader could import or evaluate.

Any program can import what its settings name, under a key of its own choosing. So every string that
has the shape of an import path needs a reason to pass: it is on the list of allowed names, or it is
recognisably something else, such as a file name or the name of a feature.
"""

import ast
import re
import sys
from functools import cache

from rlaudit.safety.problems import ProblemLog
from rlaudit.storage.allowed_names import HARMLESS, name_status

_IMPORT_KEYS = re.compile(
    r"_target_|_instantiator|_?class_path|\w*entry_point|auto_map|auto_mapping|loader_module|\(\)"
)
"""Keys whose value is always imported, as by Hydra, Lightning, Gymnasium and Transformers."""
_MODULE_KEYS = re.compile(
    r"(\w+_)?(imports?|packages(_path)?|package_name|plugins)|import_\w+|module(_name|_path)?"
)
"""Keys under which a single word may name a module."""
_CALLABLE_WORDS = {"callable", "class", "classes", "cls", "factory", "fn", "func", "function"}
_CODE_WORDS = re.compile(
    r"""builder|callbacks?|constructor|entrypoint|env|hooks?|import|loader|module|plugin|policy
    |target|type|wrappers?""",
    re.VERBOSE,
)
"""A key with one of these words, or of the callable words, suggests code."""
_DATA_WORDS = re.compile(
    r"""columns?|dir|features?|fields?|files?|filename|folder|host|joints?|keys?|labels?|map
    |metrics?|monitor|names|tags?|topics?|uri|url|version""",
    re.VERBOSE,
)
"""A key that ends with one of these words suggests data."""
_TAGGED_NAME_KEYS = re.compile(r"(\w+_)?(artifact|docker|image|tags?)")
"""Keys whose values have the form name:tag."""

_DOTTED_PATH = re.compile(r"[^\W\d][\w-]*(\.[\w-]+)*\.[^\W\d][\w-]*")
_MODULE_PART = r"(?=[\d./-]*+[^\W\d])[\w./-]{2,}+"
_COLON_PATH = re.compile(rf"{_MODULE_PART}:[^\W\d][\w./-]*")
_LOOSE_COLON_PATH = re.compile(rf"(?!(cuda|cpu|gpu|mps|xla):\d+$){_MODULE_PART}:(?!//).*")
"""An importer needs only the part before the colon to be valid."""
_FILE_NAME = re.compile(
    r""".*\.(bin|ckpt|csv|d3|dae|gif|gz|h5|hdf5|html|ini|ipynb|jpe?g|json|jsonl|keras|log|md|mp4
        |msgpack|np[yz]|obj|onnx|parquet|pb|pdf|pickle|pkl|png|pt|pth|py|safetensors|sh|stl|svg|tar
        |tflite|toml|txt|urdf|usd[acz]?|xml|ya?ml|zip|arrow|avi|bag|bvh|db3|feather|glb|joblib|mat
        |mcap|mjcf|ply|pt2|sdf|sqlite3|tfrecord|tsv|wandb|webm|xlsx|zarr)""",
    re.VERBOSE | re.IGNORECASE,
)
_DATA_NAME = re.compile(
    r"""(observations?|obs|actions?|next|reward|episode|info|train|eval|val)\..*
    |.*\.(pos|vel|weight|bias|running_mean|running_var|num_batches_tracked|com|org|net|io|ai|co)
    |[A-Z]\w*\.[A-Z][A-Z\d_]*""",
    re.VERBOSE,
)
"""Features, metrics, tensors, host names and members of enums."""
_PACKAGES = sys.stdlib_module_names | {module.partition(".")[0] for module, _ in HARMLESS}
_PACKAGES |= {"np", "hydra", "keras", "lerobot", "pip", "setuptools", "transformers", "yaml"}

_SETTINGS_CLASSES = re.compile(
    r"""sb3_contrib\.common\.wrappers\.TimeFeatureWrapper
    |stable_baselines3\.common\.(atari_wrappers\.AtariWrapper|vec_env\.VecFrameStack)
    |(rl_zoo3|utils)\.wrappers\.(History|TimeFeature|ActionRepeat|ActionSmoothing|ActionNoise
        |DelayedReward|DoneOnSuccess|TruncatedOnSuccess|MaskVelocity|HistoryWrapperObsDict)
        (Wrapper)?
    |(rl_zoo3|utils)\.wrappers\.(FrameSkip|YAMLCompatResizeObservation)
    |(gym|gymnasium)\.wrappers\.(\w+\.)?(Flatten|Resize|Gray[Ss]cale)Observation
    |gymnasium\.wrappers(\.[a-z_]+)?[.:](ClipAction|FlattenObservation|FrameStackObservation
        |Normalize(Observation|Reward)|RecordEpisodeStatistics|RescaleAction|TimeLimit)
    |(gym_)?minigrid\.wrappers\.FlatObsWrapper
    |(gym|gymnasium)\.envs\.(box2d|classic_control|mujoco|toy_text)(\.[a-z]\w*)?
        :(\w+Env|LunarLander|BipedalWalker|CarRacing)
    |gymnasium_robotics\.envs(\.[a-z]\w*)+:\w+Env|ale_py(\.env)?:AtariEnv
    |rsl_rl(\.(algorithms|extensions|models|modules|networks|runners)(\.[a-z_]+)?)[.:][A-Z]\w+
    |(isaaclab(_tasks)?|omni\.isaac\.lab(_tasks)?)(\.[a-z]\w*)*
        \.(actuators|assets|mdp|sensors|spawners|terrains|noise|ui)(\.[a-z]\w*)*:[A-Za-z]\w*
    |hydra\._internal\.core_plugins\.basic_(launcher\.BasicLauncher|sweeper\.BasicSweeper)
    |orbax\.checkpoint(\.\w+)*\.\w+CheckpointHandler|jax\.Array|np\.ndarray
    |logging\.StreamHandler|colorlog\.ColoredFormatter|megatron\.core
    |setuptools\.build_meta|poetry\.(core\.)?masonry\.api|hatchling\.build|flit_core\.buildapi
    |keras(\.src|\.legacy)?(\.(activations|constraints|dtype_policies|engine|initializers|layers
        |losses|metrics|models|ops|optimizers|regularizers|backend\.[a-z]+\.optimizers?)
        (\.[a-z]\w*)*)?""",
    re.VERBOSE,
)
"""Libraries' own classes, functions and modules that appear in settings, but not in pickles."""
_ENVIRONMENT_PACKAGES = ("ale_py", "gymnasium_robotics", "highway_env", "minigrid", "panda_gym")
_RISKY_BUILTINS = ("__import__", "compile", "eval", "exec", "getattr", "open", "print")
_MAX_EXPRESSION_CHARACTERS = 100_000
_MAX_PATH_CHARACTERS = 300
"""Only the start of a longer string is matched, which bounds the time of each pattern."""


def is_allowed_path(path: str) -> bool:
    """Whether `path` names something on the list, by its own module or by a package above it."""
    if len(path) > _MAX_PATH_CHARACTERS:
        return False
    module, _, name = path.replace(":", ".").rpartition(".")
    return (
        (module, name) in _public_names()
        or name_status(module, name) == "configurable"
        or _SETTINGS_CLASSES.fullmatch(path) is not None
    )


def check_value(key: str, text: str, log: ProblemLog) -> None:
    """Check a string, given the nearest key above it."""
    text = text.strip()
    if not text or is_allowed_path(text):
        return
    location = f" under '{key}'" if key else ""
    path = text[:_MAX_PATH_CHARACTERS]
    if is_import_key(key) or _is_import_path(key, path):
        log.finding(f"names {path}{location}, which a loader would import", path)
    elif _may_be_import_path(key, path):
        log.inconclusive(f"has the string {path}{location}, which a loader could import", path)
    elif name := _risky_call(text):
        log.finding(f"has Python code{location} that calls {name}", name)
    elif re.match(r"lambda\b[^:]*:", text) or re.search(r"\$\{\s*eval\s*:", text):
        log.inconclusive(f"has an expression{location} that a loader could evaluate: {text[:80]}")


def check_key(parent_key: str, key: str, log: ProblemLog) -> None:
    """Check a mapping's key. Some loaders read `{package.Class: arguments}` as a call."""
    if _is_import_path("", key[:_MAX_PATH_CHARACTERS]) and not is_allowed_path(key):
        log.finding(f"has the key {key}, which a loader could import", key)
    elif suggests_code(parent_key) and _DOTTED_PATH.fullmatch(key):
        check_value("", key, log)


def is_import_key(key: str) -> bool:
    return _IMPORT_KEYS.fullmatch(key) is not None


def _is_import_path(key: str, text: str) -> bool:
    """Whether the key or the form of the string shows clearly that it is an import path."""
    is_code_key = suggests_code(key)
    if _COLON_PATH.fullmatch(text) or (is_code_key and _LOOSE_COLON_PATH.fullmatch(text)):
        return is_code_key or _package(text) in _PACKAGES
    if not _DOTTED_PATH.fullmatch(text):
        return False
    if is_code_key and _CALLABLE_WORDS.intersection(_words(key)):
        return True
    if _FILE_NAME.fullmatch(text):
        return False
    is_class = re.fullmatch(r"[a-z_].*\.[A-Z]\w*[a-z]\w*", text) and not _DATA_NAME.fullmatch(text)
    return is_code_key or bool(is_class) or _package(text) in _PACKAGES


def _may_be_import_path(key: str, text: str) -> bool:
    if _MODULE_KEYS.fullmatch(key) and text.isidentifier():
        return text not in (*_ENVIRONMENT_PACKAGES, "builtins")
    if suggests_code(key) and "${" in text:  # a path that is put together by interpolation
        outside = re.sub(r"\$\{[^{}]*\}", "x", text)
        return _is_import_path(key, outside)
    if _COLON_PATH.fullmatch(text):
        is_location = "/" in text.partition(":")[0] and ".py:" not in text
        return not (is_location or _TAGGED_NAME_KEYS.fullmatch(key))
    if not _DOTTED_PATH.fullmatch(text) or _FILE_NAME.fullmatch(text) or _DATA_NAME.fullmatch(text):
        return False
    return not (_suggests_data(key) or key.endswith(("_name", "_path")))


def _risky_call(text: str) -> str | None:
    """If `text` is Python code that calls a risky builtin or into a package, the name it calls."""
    if "(" not in text or len(text) > _MAX_EXPRESSION_CHARACTERS:
        return None
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            is_external = "." in name and _package(name) in sys.stdlib_module_names
            if name in _RISKY_BUILTINS or (is_external and not is_allowed_path(name)):
                return name
    return None


def suggests_code(key: str) -> bool:
    words = _words(key)
    has_code_word = any(word in _CALLABLE_WORDS or _CODE_WORDS.fullmatch(word) for word in words)
    return has_code_word and not _suggests_data(key)


def _suggests_data(key: str) -> bool:
    return any(map(_DATA_WORDS.fullmatch, _words(key)[-1:]))


def _words(key: str) -> list[str]:
    """The words of a key in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key[:200])]


def _package(path: str) -> str:
    return re.split(r"[.:]", path, maxsplit=1)[0]


@cache
def _public_names() -> frozenset[tuple[str, str]]:
    """The allowed names under each package above their own module, as in `torch.nn.ReLU`."""
    return frozenset(
        (".".join(module.split(".")[:depth]), name)
        for module, name in HARMLESS
        for depth in range(1, module.count(".") + 2)
    )
